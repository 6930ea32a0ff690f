"""Importing this puts a tensor on a real GPU."""

import torch

from tests.apps.training_state import was_spawned

WEIGHTS = torch.ones(4, device="cuda")


def add():
    return {"sum": (WEIGHTS + 1).sum().item(), "spawned": was_spawned()}
