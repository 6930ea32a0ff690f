"""The states of a job, and the ending of an attempt."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from jobguard._model.errors import JobAborted, JobCrashed, JobOutOfMemory, JobTerminated, JobTimedOut


class State(str, Enum):
    """Where a job stands. Each member equals its text, so `record.state == "oom"` works."""

    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CRASHED = "crashed"
    OOM = "oom"
    TIMEOUT = "timeout"
    KILLED_BY_USER = "killed-by-user"
    ABORTED = "aborted"

    def __str__(self) -> str:
        return self.value

    @property
    def terminal(self) -> bool:
        """True for the states that never change."""
        return self not in LIVE


LIVE = (State.QUEUED, State.RUNNING, State.STOPPING)
NOT_RAM = ("gpu", "shared-memory")
"""The reasons of an `oom` that more RAM would not cure."""
RETRIABLE = (State.FAILED, State.CRASHED, State.OOM, State.TIMEOUT, State.ABORTED)

_ERRORS: dict[State, type[JobTerminated]] = {
    State.CRASHED: JobCrashed,
    State.OOM: JobOutOfMemory,
    State.TIMEOUT: JobTimedOut,
    State.ABORTED: JobAborted,
}


@dataclass(frozen=True)
class Ending:
    """How an attempt ended, or the cause for which it was told to stop."""

    state: State
    reason: str | None
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", State(self.state))  # it arrives as text from JSON

    def __str__(self) -> str:
        return f"{self.state}: {self.message}"

    def error(self) -> JobTerminated:
        """The exception that stands for this ending in the queue's own record."""
        return _ERRORS.get(self.state, JobTerminated)(str(self))
