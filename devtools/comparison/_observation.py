"""What was seen in one cell of the table."""

from dataclasses import dataclass

import jobguard


@dataclass(frozen=True)
class Observation:
    """Times are seconds from the fault."""

    statuses: tuple[str, ...]
    """Each final status that the queue gave in turn, then its last status if that wasn't final."""
    error: str
    record: jobguard.JobRecord | None
    seen_stopping: bool
    runs: int
    next_job_runs: int | None
    """Of the job that was sent behind it, in the rows that send one."""
    told: bool
    checkpointed: bool
    still_running: bool
    ran_on_for: float
    """How long the job was seen running while the queue called it ended."""
    subprocesses: int
    survivors: int
    stack_stored: bool
    stack_logged: bool
    channel_closed: bool
    worker_lives: bool
    settled_after: float | None
    watched_for: float
