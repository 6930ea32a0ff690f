"""What becomes of an attempt when the worker's process ends before the job has.

If a guardian has the job, a thread of that carries on with the attempt: the successor. If none has it yet, the worker's
process puts the job back itself, as the last thing that it does.
"""

from __future__ import annotations

import logging

from jobguard._engine.attempt import Attempt
from jobguard._engine.settler import Settler
from jobguard._model.errors import StoreUnavailable
from jobguard._model.states import Ending, State
from jobguard._process.messages import Report
from jobguard._process.supervisor import Link
from jobguard._store.stored import Phase

log = logging.getLogger("jobguard")

_LEFT_UNSTARTED = Ending(State.ABORTED, "worker-lost", "The worker's process ended before the job had started.")


def take_over(attempt: Attempt, link: Link) -> None:
    """Carry on inside the guardian, once the worker has died: keep the lease until the tree is gone."""
    attempt.inherit(link)
    attempt.death = attempt.stops.unrecorded = attempt.adapter.explain_death()
    attempt.stops.try_to_record()
    while (report := link.listen(attempt.hear)) is None:
        attempt.relay.save_journal()
    is_unstarted = bool(report.no_process and attempt.job.scope)  # the worker would have waited, and tried again
    if attempt.finish(Report(_LEFT_UNSTARTED) if is_unstarted else report, requeues=is_unstarted):
        attempt.let_go(written=report.written)
        if settling := attempt.adapter.settling():
            Settler(attempt.store, settling, notifies=False).see_through(attempt.lease.run)


def leave_unstarted(attempt: Attempt) -> None:
    """For a process that a signal is ending. A job that no guardian has yet would have no successor either."""
    try:
        if not attempt.is_seen_to and _has_begun(attempt) and attempt.finish(Report(_LEFT_UNSTARTED), requeues=True):
            attempt.let_go(written=False)
    except StoreUnavailable as error:
        log.debug("Job %s is left to its lease. %s", attempt.label, error)


def _has_begun(attempt: Attempt) -> bool:
    """The store may have begun the attempt, and the signal have come before its answer."""
    lease = attempt.lease
    stored = None if lease.number else attempt.store.read_run(lease.run)
    if stored and stored.token == lease.token and stored.phase == Phase.RUNNING:
        lease.stored, lease.number = stored, stored.attempts
    return bool(lease.number)
