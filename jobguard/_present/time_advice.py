"""What to do about a job that has run out of time, or is about to."""

from __future__ import annotations

from jobguard._model.records import Attempt, JobRecord
from jobguard._model.units import format_duration, parse_duration
from jobguard._present import forecasts
from jobguard._present.circumstances import Circumstances
from jobguard._present.remedies import Remedy, already_raised, typed_duration


def after_timeout(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy:
    took, share = forecasts.runtime(attempt) or 0, forecasts.share_done(attempt)
    rest, proven = forecasts.time_to_go(attempt, record, took), forecasts.longest_run(known.successes)
    said, needs = [], []
    if share and rest is not None:
        said.append(f"It had done {share:.0%} of its steps, and the rest would take about {format_duration(rest)}.")
        needs.append(took + rest)
    if proven and proven > took:
        said.append(f"This task has taken up to {format_duration(proven)} to succeed.")
        needs.append(proven)
    elif proven and proven < took / 2:
        said.append(f"This task's latest successes took at most {format_duration(proven)}.")
    limit = typed_duration(1.5 * max(needs) if needs else 2 * took)
    unless = "" if needs else ", unless the stack or the last output shows that the job was stuck"
    return _more_time(attempt, record, known, limit, " ".join(said), unless)


def while_running(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy | None:
    """None unless the attempt's pace says that it will run out of time."""
    seen, share = attempt.evidence, forecasts.share_done(attempt)
    # A limit that has just been changed is in the evidence only some seconds later.
    own = known.overrides.get("max_runtime", seen.runtime_limit)
    limit = min(filter(None, (own, seen.queue_runtime_limit)), default=None)
    if not (limit and share and known.now and attempt.started_at):
        return None
    took = (known.now - attempt.started_at).total_seconds()
    rest = forecasts.time_to_go(attempt, record, took)
    # The pace of a job's first moments says little, since they include its start.
    if rest is None or took < limit / 10 or took + rest <= limit:
        return None
    why = (
        f"It has done {share:.0%} of its steps. The rest would take about {format_duration(rest)}, and it has "
        f"{format_duration(max(0, limit - took))} left."
    )
    return _more_time(attempt, record, known, typed_duration(took + 1.5 * rest), why)


def _more_time(
    attempt: Attempt, record: JobRecord, known: Circumstances, limit: str, why: str, unless: str = ""
) -> Remedy:
    """The queue's own limit travels with the job, so neither a resume nor a new limit gets past it."""
    of_queue = attempt.evidence.queue_runtime_limit
    if of_queue and of_queue < parse_duration(limit):
        text = (
            f"The queue's own time limit is {format_duration(of_queue)}, and jobguard can't extend that. Send the job "
            f"again without it, and with a max_runtime (try {limit}){unless}."
        )
        return Remedy(f"{why} {text}".lstrip(), resumes=False)
    if raised := already_raised("max_runtime", parse_duration(limit), record, known):
        return Remedy(f"{why} {raised}".lstrip())
    return Remedy(f"{why} Raise max_runtime (try {limit}){unless}.".lstrip(), {"max_runtime": limit})
