"""What an adapter tells its queue with, in the job's process or in the worker."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from redis import Redis

from jobguard._engine.disposition import HOOKS_FOLLOW, REFUSAL
from jobguard._model.dispositions import Disposition
from jobguard._model.log_fields import mention
from jobguard._process.starting.running import RunningJob
from jobguard._store import outages
from jobguard._store.requests import Follows
from jobguard._store.store import Store
from jobguard._store.suspicion import Suspicion

log = logging.getLogger("jobguard")
T = TypeVar("T")
Call = Callable[[], object]

_SURELY_HELD = 2.0  # seconds after a renewal in which no lease can have been given up


@dataclass(frozen=True)
class Grant:
    """One attempt's right to a job."""

    job_id: str
    run: str
    number: int
    token: str

    @property
    def follows(self) -> Follows:
        return Follows(self.run, self.number)


@dataclass(frozen=True)
class Decision:
    disposition: Disposition
    stack: str | None
    renewed_at: float
    """A moment of `time.monotonic`, which all of a host's processes share, at which the lease was surely held."""


class Closing:
    _goes_on_to_hooks = True
    """Whether the queue's code still calls them after a write that was left to a settler."""

    def __init__(self, store: Store, grant: Grant, decision: Decision, give_up: Callable[[], bool]) -> None:
        """`give_up` is asked after each try that an outage has made fail."""
        self.store, self.grant, self.disposition, self.stack = store, grant, decision.disposition, decision.stack
        self.written = False
        self._renewed_at, self._give_up = decision.renewed_at, give_up

    def through_outage(self, action: Callable[[], T], client: Redis | None = None) -> T:
        return outages.through_outage(action, self._give_up, client)

    def write(self, action: Call, client: Redis | None = None, probe: Call | None = None) -> bool:
        """Write to the queue's own record, which is in `client`'s Redis. Or else `probe` raises while that is away.

        False if it is left to a settler: the worker was given up for lost, or this one write keeps being refused.
        """
        suspicion = Suspicion(client, probe)

        def unless_taken() -> bool:
            suspicion.back_off(self._give_up)
            if suspicion.refusal or (time.monotonic() - self._renewed_at > _SURELY_HELD and self._was_taken()):
                return False
            with suspicion:
                action()
            return True

        is_written = outages.through_outage(unless_taken, lambda: self._give_up() or suspicion.is_foreign, client)
        if refusal := suspicion.refusal:
            self._note_refusal(refusal)
        return is_written

    def _note_refusal(self, refusal: str) -> None:
        log.error("Job %s: %s", mention(self.grant.job_id), refusal)
        self.warn(refusal)
        notes = {REFUSAL: refusal, HOOKS_FOLLOW: self._goes_on_to_hooks}
        self.through_outage(lambda: self.store.remark(self.grant.run, self.grant.number, notes))

    def _was_taken(self) -> bool:
        """As opposed to held, or forgotten by Redis."""
        stored = self.store.read_run(self.grant.run)
        return stored is not None and stored.token != self.grant.token

    def note_written(self) -> None:
        self.written = True

    def warn(self, text: str) -> None:
        self.through_outage(lambda: self.store.warn(self.grant.run, text))


class ClosingInJob(Closing):
    """In the job's process, which waits for Redis for as long as its guardian lets it."""

    _goes_on_to_hooks = False

    def __init__(self, store: Store, grant: Grant, decision: Decision, job: RunningJob) -> None:
        super().__init__(store, grant, decision, self._note_outage)
        self._job = job

    def _note_outage(self) -> bool:
        self._job.note_outage()
        return False

    def write(self, action: Call, client: Redis | None = None, probe: Call | None = None) -> bool:
        return super().write(action, client, probe) or self._job.abandon()  # the settler runs the hooks too

    def note_written(self) -> None:
        super().note_written()
        self._job.note_written()
