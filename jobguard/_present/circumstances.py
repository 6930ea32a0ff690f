"""What advice has to know beside the job's record. The front ends read it from the store, and hand it in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from jobguard._model.records import JobRecord
from jobguard._model.states import State

SUCCESSES = 10
"""How many of a task's latest successes a new limit is measured against."""


@dataclass(frozen=True)
class Circumstances:
    """The defaults claim nothing, so that advice made with them names no command."""

    is_command: bool = False
    """It is a job of `jobguard run`, which has no queue and no `on_shutdown`."""
    can_resume: bool = False
    can_limit: bool = False
    retry_on: Mapping[str, int] = field(default_factory=dict)
    requeues: bool = False
    grows: bool = False
    """It has a `grow_memory_to`."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """The options that it has been given since it was sent."""
    successes: Sequence[JobRecord] = ()
    """Of the same task, newest first."""
    host_memory: int | None = None
    """The RAM of the latest attempt's host."""
    gpu_share: float | None = None
    """The part of a device that the latest attempt was given, if it had no whole one."""
    most_memory: int | None = None
    """The most that it could be given: what its host has free while it runs, or else the largest host's RAM."""
    now: datetime | None = None
    """By Redis's clock, which the record's times are on."""


UNKNOWN = Circumstances()


def calls_for_successes(record: JobRecord) -> bool:
    """Whether its advice may name a new limit. Other jobs are spared the reading of ten more records."""
    return any(attempt.state in (State.OOM, State.TIMEOUT) for attempt in record.attempts)
