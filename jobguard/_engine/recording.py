"""Putting the end of an attempt on record, with what is to follow it.

The attempt does that twice: to `decide` while the job's process waits to tell the queue, and to `finish` once that
process is gone. Both wait out an outage of Redis, in the attempt's thread.
"""

from __future__ import annotations

import functools
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jobguard._engine import disposition
from jobguard._engine.adapter import Adapter
from jobguard._engine.closing import Decision
from jobguard._model.dispositions import MAY_BE_SHUTDOWN, Disposition, Rerun
from jobguard._model.states import Ending, State
from jobguard._process.ending.faults import is_gpu_fault
from jobguard._process.messages import Report
from jobguard._store.lease import Lease
from jobguard._store.requests import Policy

log = logging.getLogger("jobguard")

_LARGEST_KEPT_RESULT = 4 << 20
# Signals that reach a job and its worker within this many seconds are taken for one shutdown.
_SIGNAL_SPREAD = 5.0


@dataclass(frozen=True)
class Conclusion:
    """An attempt whose end is on record. Its worker holds the lease until the queue has been told."""

    report: Report
    decision: Decision


class Recording:
    def __init__(self, report: Report, adapter: Adapter, lease: Lease, policy: Policy, label: str) -> None:
        self._report, self._adapter, self._lease, self._policy, self._label = report, adapter, lease, policy, label
        self._retried = lease.stored.retried  # as it was before this ending has spent one
        lease.note(evidence=encoded_evidence(report.evidence))
        if report.progress:
            lease.note(progress=report.progress.encode())
        if report.remembered:
            lease.note(remembered=report.remembered)

    def decide(self) -> Disposition | None:
        """Fix the ending. None if the attempt has been given up."""
        lease, ending = self._lease, self._report.ending
        then, kept = self._dispose(ending), self._kept_for_settler()
        if not self._adapter.through_outage(lambda: lease.decide(ending, then, **kept)):
            return None
        decided = lease.stored.decided
        assert decided
        if then.rerun != Rerun.NONE and decided.standing.state.terminal:  # a cancel has ruled it out
            then = self._dispose(decided.standing, cancelled=True)
        log.debug("Job %s: decided as %s. Its process tells the queue %s.", self._label, ending, then.tell.name)
        return then

    def finish(self) -> Conclusion | None:
        """End the attempt. None if it has been given up."""
        report, lease = self._report, self._lease
        then, renewed_at = self._dispose(report.ending), time.monotonic()
        # A callback that had the process killed must not get to hold up the settler as well.
        kept = self._kept_for_settler(**({"hooks_ran": True} if report.told and not report.written else {}))
        peak, limit = report.evidence.get("peak_memory"), report.evidence.get("memory_limit")
        share = peak / limit if peak is not None and limit else None
        told = report.disposition
        written = (told.ending.state if told.rerun == Rerun.NONE else State.QUEUED) if told and report.written else None
        kept.update(memory_share=share, written=written, keeps=report.kept, gpu_fault=is_gpu_fault(report.error))
        kept.update(after_error=report.outcome.interpretation.after_error, over_gpu_limit=_is_over_gpu_limit(report))
        if not self._adapter.through_outage(functools.partial(lease.finish, report.ending, then, **kept)):
            log.warning("Job %s has ended, but had been given up for lost. Nothing was written.", self._label)
            return None
        is_asked_for = report.ending.state == State.SUCCEEDED or (report.own and report.ending.reason == "retry")
        again = "" if lease.stored.state.terminal else " It will run again."
        level = logging.INFO if is_asked_for else logging.WARNING
        log.log(level, "Job %s ended as %s%s", self._label, report.ending, again, extra={"jobguard_ending": True})
        if then.rerun != Rerun.NONE and lease.stored.state.terminal:
            then = self._dispose(lease.stored.ending, cancelled=True)
        return Conclusion(report, Decision(then, report.evidence.get("stack"), renewed_at))

    def _dispose(self, ending: Ending, *, cancelled: bool = False) -> Disposition:
        report = self._report
        told = report.disposition  # what the queue has been told has to stand
        return disposition.dispose(
            ending,
            policy=self._policy,
            retried=self._retried,
            own=report.own,
            asked=report.outcome.interpretation.asked,
            cancelled=cancelled,
            shutting_down=told.ahead if told else not cancelled and self._is_shutting_down(ending),
        )

    def _is_shutting_down(self, ending: Ending) -> bool:
        """Whether this ending is to be requeued as part of a shutdown, which the worker is given time to hear of.

        A service manager signals every process of the worker, one after another. A job that stops promptly can have
        ended before the worker's main process has had its signal, or has been scheduled to handle it.
        """
        if not (self._policy.requeues and ending.reason in MAY_BE_SHUTDOWN):
            return False
        deadline = time.monotonic() + _SIGNAL_SPREAD
        if (answer := self._adapter.is_shutting_down()) is False:
            log.info("Job %s was stopped from outside. It is requeued if its worker shuts down now.", self._label)
        while answer is False and time.monotonic() < deadline:
            time.sleep(0.05)
            answer = self._adapter.is_shutting_down()
        return bool(answer)

    def _kept_for_settler(self, **more: object) -> dict[str, Any]:
        report, meant = self._report, self._report.outcome.interpretation
        fits = report.own and meant.result and len(meant.result) <= _LARGEST_KEPT_RESULT
        settler_notes = {**meant.settler_notes, **more}
        return {
            "result": meant.result if fits and not report.written else None,
            "settler_notes": {**settler_notes, "attempt": self._lease.number} if settler_notes else None,
        }


def _is_over_gpu_limit(report: Report) -> bool:
    limit, use = report.evidence.get("gpu_memory_limit"), report.evidence.get("gpu_memory") or {}
    return bool(limit and max(use.values(), default=0) > limit)


def encoded_evidence(evidence: Mapping[str, Any]) -> bytes:
    return json.dumps(evidence, ensure_ascii=False, separators=(",", ":"), default=vars).encode(errors="replace")
