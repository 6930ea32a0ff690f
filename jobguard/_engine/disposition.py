"""The one place that decides what follows an ending: whether the job runs again, and what its queue is told.

Everything here is a pure function. Redis's scripts apply its answers, and decide only where no Python is at hand.
For a lost worker, or a pool process that died before the job, they read the table that `policy_for` made. They drop a
retry that a cancel overtakes, and the delay of a lost job that has remembered something.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from jobguard._model.dispositions import MAY_BE_SHUTDOWN, Asked, Disposition, Rerun, Tell
from jobguard._model.options import Options
from jobguard._model.settings import Settings
from jobguard._model.states import NOT_RAM, Ending, State
from jobguard._store.requests import Policy
from jobguard._store.stored import Stored

REFUSAL = "refusal"
"""The note that tells a settler why an attempt could not write the queue's record."""
HOOKS_FOLLOW = "hooks_follow"
"""The note that the attempt calls all of the queue's hooks in spite of that."""

_LONGEST_BACKOFF = 600.0
_MOST_DOUBLINGS = 20

# A job that was told to stop may have saved its work and asked for a retry. Its other requests went unfinished.
_HOLD_AFTER_A_STOP = (Asked.SENT, Asked.RETRY, Asked.SPENT_RETRY, Asked.NO_RETRY)


def policy_for(
    options: Options, settings: Settings, *, queue_retries: int = 0, lineage: str | None = None, is_placed: bool = False
) -> Policy:
    """What is to follow each ending of a job with these options. With `is_placed`, RAM can be set aside for it."""
    first, most = settings.retry_backoff, max(options.retry_on.values(), default=0)
    delays = [min(first * 2**used, max(first, _LONGEST_BACKOFF)) for used in range(min(most, _MOST_DOUBLINGS + 1))]
    policy = Policy(options.retry_on, first, queue_retries, lineage, options.on_end is not None, delays or None)
    if options.on_shutdown == "requeue" or options.grow_memory_to:
        return replace(policy, requeues=options.on_shutdown == "requeue", grown=_grown(options, is_placed) or None)
    return policy


def _grown(options: Options, is_placed: bool) -> dict[str, int]:
    most, limit, need = options.grow_memory_to or 0, options.max_memory, options.needs_memory
    grown = {}
    if limit and limit < most:
        grown["max_memory"] = min(2 * limit, most)
        if is_placed and not need:  # a higher limit is of no use on a host that doesn't have that much
            grown["needs_memory"] = grown["max_memory"]
    if need and need < most:
        grown["needs_memory"] = min(2 * need, most)
    name, before = ("max_memory", limit) if limit else ("needs_memory", need)
    if (soft := options.soft_max_memory) and before and name in grown:
        grown["soft_max_memory"] = min(soft * grown[name] // before, max(most, soft))
    return grown


def dispose(
    ending: Ending,
    policy: Policy,
    retried: Mapping[str, int],
    *,
    own: bool = False,
    asked: Asked = Asked.NOTHING,
    cancelled: bool = False,
    shutting_down: bool = False,
) -> Disposition:
    """Decide what follows an attempt.

    `retried` counts the retries that the job has had, by the state that each followed. `own` says that the ending is
    the job's own result or exception. `cancelled` says that a cancel has come, even if too late to stop the attempt.
    `shutting_down` says that the worker is, which a service manager may have told the job a moment sooner.
    """
    if ending.state == State.KILLED_BY_USER:
        return Disposition(ending, Tell.STOPPED)
    if not own and asked not in _HOLD_AFTER_A_STOP:
        asked = Asked.NOTHING
    is_shutdown = ending.reason == "worker-shutdown" or (shutting_down and ending.reason in MAY_BE_SHUTDOWN)
    if policy.requeues and is_shutdown and not cancelled and asked not in (Asked.SENT, Asked.NO_RETRY):
        return Disposition(ending, Tell.SCHEDULED, Rerun.RESEND, 0, ahead=True)
    rerun, delay = (Rerun.NONE, None) if cancelled else _rerun(ending.state, policy, retried, asked)
    if asked in (Asked.RETRY, Asked.SPENT_RETRY):
        as_is = not cancelled  # or RQ would run it again
    elif asked == Asked.SILENCE:
        as_is = rerun == Rerun.NONE  # Celery takes a rejection for the task's end, and calls its errbacks
    else:
        as_is = own and (ending.state == State.SUCCEEDED or asked in (Asked.SENT, Asked.RESEND))
    grows = rerun != Rerun.NONE and ending.state == State.OOM and ending.reason not in NOT_RAM
    tell = Tell.AS_IS if as_is else _bad_news(rerun)
    return Disposition(ending, tell, rerun, delay, own, grown=policy.grown if grows else None)


def _rerun(state: State, policy: Policy, retried: Mapping[str, int], asked: Asked) -> tuple[Rerun, float | None]:
    if asked in (Asked.SENT, Asked.RETRY):
        return Rerun.QUEUE, None
    if asked == Asked.RESEND:
        return Rerun.RESEND, 0
    if state == State.SUCCEEDED or asked in (Asked.SPENT_RETRY, Asked.NO_RETRY):
        return Rerun.NONE, None
    if policy.delays and (used := retried.get(state, 0)) < policy.retry_on.get(state, 0):
        return Rerun.RETRY, policy.delays[min(used, len(policy.delays) - 1)]
    return (Rerun.QUEUE if policy.queue_retries > 0 else Rerun.NONE), None


def _bad_news(rerun: Rerun) -> Tell:
    return {Rerun.NONE: Tell.FAILED, Rerun.QUEUE: Tell.FAILED_FOR_NOW}.get(rerun, Tell.SCHEDULED)


def without_result(stored: Stored) -> Disposition:
    """For a job that has succeeded, if its result is gone: the queue must not hand callers a wrong one."""
    if refusal := stored.settler_notes.get(REFUSAL):
        message = f"The job succeeded, but its result is lost. {refusal}"
        return Disposition(Ending(State.FAILED, "bad-result", message), Tell.FAILED)
    message = "The job succeeded, but its worker was lost before the queue had stored the result."
    return Disposition(Ending(State.ABORTED, "worker-lost", message), Tell.FAILED)


def as_recorded(stored: Stored) -> Disposition:
    """The disposition that a record shows to have been made, for a settler that has only the record."""
    ending, retry_in = stored.ending, None if stored.retry_at is None else stored.retry_at - stored.now
    if stored.state == State.KILLED_BY_USER or ending.reason == "expired":  # which Celery has always called revoked
        return Disposition(ending, Tell.STOPPED)
    if stored.state == State.SUCCEEDED:
        return Disposition(ending, Tell.AS_IS)
    rerun = Rerun.NONE if stored.state.terminal else Rerun.QUEUE if retry_in is None else Rerun.RETRY
    return Disposition(ending, _bad_news(rerun), rerun, retry_in)
