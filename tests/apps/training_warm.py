"""Importing this runs a parallel operation, as loading a model does. It doesn't import jobguard."""

import numpy.random  # noqa: F401
import torch


def add_in_parallel():
    torch.set_num_threads(2)
    return (torch.ones(1 << 20) + 1).sum().item()


add_in_parallel()
