"""Taking the steps that follow an ending: the queue's own record, the retry, and the `on_end` hook.

Each step runs application code, which may hang or crash, so a thread of the settler runs it in a supervised process. A
settler that dies loses its loans, and another takes the steps: so a step may run twice.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from jobguard._engine.faults import describe_fault
from jobguard._job import calls
from jobguard._model.errors import StoreUnavailable
from jobguard._model.log_fields import mention
from jobguard._model.records import HookStatus, JobRecord
from jobguard._model.states import State
from jobguard._process.messages import Report
from jobguard._process.plan import Limits, Plan, Terms, Work
from jobguard._process.starting.runtimes import ALWAYS_FORK
from jobguard._process.supervisor import supervise
from jobguard._store.outages import through_outage
from jobguard._store.store import Step, Store
from jobguard._store.stored import StepKind

log = logging.getLogger("jobguard")

LOAN = 10.0
"""Seconds after which a step that wasn't renewed is offered to another settler."""
HOOK_TRIES = 4
_STEP_TIMEOUT = 600.0
_GIVE_UP_WRITING_AFTER = 86400.0  # how long after the ending a write that fails is still tried again


class _LoanLost(Exception):
    pass


def confirm_loan(store: Store, step: Step) -> None:
    """Just before writing the queue's record. Ends the step if another settler has had it, or the id has a new run.

    This host may have been paused for so long that the job's retry has run, whose record the old ending would replace.
    """
    if not store.renew(step, LOAN):
        raise _LoanLost


class Settling(Protocol):
    """A queue's part in settling. The methods that take a step run in a process of their own, and may run twice."""

    def scopes(self) -> list[str]:
        """The scopes that this process can settle."""

    def patrol(self) -> None:
        """Called about once a second by a settler on duty, for whatever else the queue may have dropped."""

    def is_light(self, step: Step) -> bool:
        """Whether it runs no errback, callback or `on_end`, and so may share a process. The settler's thread asks."""

    def write(self, step: Step) -> None:
        """Bring the queue's own record into line with ours, after `confirm_loan`."""

    def publish(self, step: Step) -> None:
        """Send the job to the queue again."""

    def hook(self, step: Step) -> Callable[[JobRecord], object] | None:
        """The job's `on_end`, if it has one."""


@dataclass(frozen=True)
class _Review:
    """What the store is told of a step that was taken. With no `again_in`, the step is closed."""

    again_in: float | None = None
    hook: HookStatus | None = None


class _StepWork(Work):
    """Steps, as the work of a supervised process."""

    def __init__(self, settling: Settling, steps: Sequence[Step]) -> None:
        self.settling, self.steps = settling, steps

    def run(self) -> list[bool]:
        calls.enter(None)
        return [self._take(step) for step in self.steps]

    def _take(self, step: Step) -> bool:
        """False if there turned out to be no hook."""
        if step.kind is StepKind.HOOK:
            hook = self.settling.hook(step)
            if hook:
                hook(step.stored.record)
            return hook is not None
        if step.current:  # otherwise the id has been run again, and the queue's record is the new run's
            take = self.settling.write if step.kind is StepKind.WRITE else self.settling.publish
            try:
                take(step)
            except _LoanLost:
                log.info(
                    "Job %s: the queue's record is left alone, since others have taken it over.", step.stored.mention
                )
        return True


class Steps:
    def __init__(self, store: Store, settling: Settling) -> None:
        self._store, self._settling = store, settling

    def _run(self, steps: Sequence[Step], timeout: float, on_tick: Callable[[], None] = lambda: None) -> Report | None:
        terms = Terms(Limits(max_runtime=timeout, grace=2), cgroups=False)
        plan, job_id = Plan(_StepWork(self._settling, steps), terms, ALWAYS_FORK), steps[0].stored.id
        try:
            with supervise(plan, job_id) as supervised:
                return supervised.wait(on_tick=on_tick)
        except OSError as error:  # the loan runs out, and the step is offered again
            log.warning("Could not start a process to settle job %s: %s", mention(job_id), error)
            return None

    def take_together(self, steps: Sequence[Step]) -> bool:
        """Take light steps in one process, well within their loans. If any fails, all are offered again."""
        steps = sorted(steps, key=lambda step: step.stored.parking.place if step.stored.parking else 0)
        if (report := self._run(steps, LOAN / 2)) is None:
            return False
        is_done = report.ending.state == State.SUCCEEDED
        log.debug("%d steps that were taken together ended as %s.", len(steps), report.ending)
        for step in steps:
            through_outage(functools.partial(self._store.report, step, again_in=None if is_done else 0))
        return is_done

    def take(self, step: Step) -> None:
        """Run the step in a process of its own, renewing the loan meanwhile, and tell the store how it went."""
        timeout = self._store.settings.hook_timeout if step.kind is StepKind.HOOK else _STEP_TIMEOUT
        renewed = time.monotonic()

        def renew() -> None:
            nonlocal renewed
            if time.monotonic() - renewed > LOAN / 4:
                renewed = time.monotonic()
                try:
                    self._store.renew(step, LOAN)
                except StoreUnavailable as error:  # at worst another settler takes the step too
                    log.debug("Could not renew the loan of a step of job %s: %s", step.stored.mention, error)

        if (report := self._run([step], timeout, renew)) is None:
            return
        review = (self._review_hook if step.kind is StepKind.HOOK else self._review_step)(step, report, timeout)
        log.debug("Job %s: its %s step ended as %s.", step.stored.mention, step.kind.value, report.ending.state)
        through_outage(lambda: self._store.report(step, again_in=review.again_in, hook=review.hook))

    def _review_hook(self, step: Step, report: Report, timeout: float) -> _Review:
        before = step.stored.hook
        tries = (before.tries if before else 0) + 1
        if report.ending.state == State.SUCCEEDED:
            has_hook = report.outcome.value == [True] or before
            return _Review(hook=HookStatus("done", tries) if has_hook else None)
        error = describe_fault("The hook", report, timeout)
        log.error(
            "on_end of job %s failed (try %d of %d). %s\n%s",
            *(step.stored.id, tries, HOOK_TRIES, error, report.evidence.get("stack") or ""),
        )
        if tries >= HOOK_TRIES:
            return _Review(hook=HookStatus("failed", tries, error))
        return _Review(again_in=2 ** (tries - 1), hook=HookStatus("pending", tries, error))

    def _review_step(self, step: Step, report: Report, timeout: float) -> _Review:
        stored = step.stored
        if report.ending.state == State.SUCCEEDED:
            if step.kind is StepKind.WRITE and stored.attempts and not stored.is_resuming:
                log.info("Job %s: the queue's record now says what happened. %s", stored.mention, stored.ending)
            return _Review()
        what = "Writing the queue's record" if step.kind is StepKind.WRITE else "Sending the job again"
        error = describe_fault(what, report, timeout)
        log.error("Job %s: %s\n%s", stored.mention, error, report.evidence.get("stack") or "")
        hung_or_died = report.ending.state in (State.CRASHED, State.TIMEOUT) or report.ending.reason == "signal"
        if step.kind is StepKind.WRITE and hung_or_died and not stored.settler_notes.get("hooks_ran"):
            # RQ calls its hooks before it writes, so one that always does this would keep the record from ever ending.
            through_outage(lambda: self._store.warn(stored.run, f"{error} The job's hooks may not all have run."))
            through_outage(lambda: self._store.note_hooks_ran(stored.run))
            return _Review(again_in=0)
        waited = stored.now - (stored.ended_at or stored.beat_at or stored.created_at)
        if step.kind is StepKind.WRITE and (waited > _GIVE_UP_WRITING_AFTER or report.ending.state == State.TIMEOUT):
            through_outage(lambda: self._store.warn(stored.run, error))
            return _Review()
        return _Review(again_in=min(60, max(1, waited / 4)))
