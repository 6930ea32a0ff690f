"""The demo's jobs, and what is done to each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from jobguard import State


class Interference(Enum):
    CANCEL = auto()
    KILL_WORKER = auto()


@dataclass(frozen=True)
class Scene:
    title: str
    queue: str
    arguments: Mapping[str, object]
    """For the example's `submit`."""
    expected: State
    """Only checked against the record, never shown in its place."""
    interference: Interference | None = None


INTERFERE_AT_EPOCH = 30

# The examples ask for retries. Most scenes turn those off, so that the first ending is the one shown.
_LONG = {"epochs": 3000, "hidden": 512, "retry_on": {}}
_TOO_LARGE = {"epochs": 4, "hidden": 16384, "batch_size": 1024, "max_memory": "120MiB"}

# Each queue has one worker, which takes its jobs in this order. So the scene that kills it comes last.
SCENES = (
    Scene("Healthy job", "Celery", {"epochs": 100}, State.SUCCEEDED),
    Scene("Batch too large", "RQ", {**_TOO_LARGE, "retry_on": {}}, State.OOM),
    Scene("Same, with retry_on", "RQ", _TOO_LARGE, State.SUCCEEDED),
    Scene("Runs too long", "Celery", {**_LONG, "max_runtime": "3s"}, State.TIMEOUT),
    Scene("User cancels it", "RQ", _LONG, State.KILLED_BY_USER, Interference.CANCEL),
    Scene("Worker is killed", "Celery", _LONG, State.ABORTED, Interference.KILL_WORKER),
)
