"""Importing this sets every seed, as the top of a training script does."""

from tests.apps.training_torch import seed_all

seed_all(7)
