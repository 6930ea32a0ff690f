"""What follows the ending of an attempt at a command, with a record in Redis or without.

There is no queue to tell, and no settler could start the command again, so `jobguard run` does it all itself.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import replace

from jobguard._model import records
from jobguard._model.dispositions import Asked, Interpretation
from jobguard._model.records import JobRecord, attempt_from, plain
from jobguard._model.settings import Settings
from jobguard._model.states import Ending
from jobguard._present.complaints import complain
from jobguard._process.messages import Outcome, Report
from jobguard._queues.command.relay import Relay
from jobguard._store.requests import Job

NO_RETRY = Outcome(Interpretation(asked=Asked.NO_RETRY))


def reviewed(report: Report, relay: Relay) -> Report:
    """Whoever signalled us, or closed our output, wants the whole run over."""
    report = relay.conclude(report)
    return replace(report, outcome=NO_RETRY) if relay.signum or report.ending.reason == "closed-pipe" else report


def announce_retry(number: int, ending: Ending) -> None:
    complain(f"Attempt {number} ended as {ending} Running it again.")


def attempt_of(number: int, started: float, report: Report) -> records.Attempt:
    progress = report.progress and json.loads(report.progress, parse_constant=str)
    times = {"started_at": started, "ended_at": time.time()}
    seen = {"host": Settings.from_environment().host, "progress": progress, "evidence": plain(report.evidence)}
    return attempt_from({"number": number, **vars(report.ending), **times, **seen})


def record_of(job: Job, attempts: Sequence[records.Attempt], remembered: bytes | None) -> JobRecord:
    last, seen = attempts[-1], attempts[-1].evidence
    return JobRecord(
        id=job.id,
        name=job.name,
        queue=None,
        state=last.state,
        reason=last.reason,
        message=last.message,
        forced=seen.forced,
        peak_memory=seen.peak_memory,
        output=seen.output,
        stack=seen.stack,
        progress=last.progress,
        attempts=tuple(attempts),
        warnings=seen.warnings,
        created_at=attempts[0].started_at,
        tags=tuple(job.tags or ()),
        ended_at=last.ended_at,
        remembered=json.loads(remembered or "{}"),
    )
