"""What the client needs from RQ: its Redis, and the jobs that wait there with no record yet.

An RQ job gets its record only when a guarded worker takes it, and RQ can cancel or delete one without telling us. So
the client asks here about every job that no worker holds. It runs in the reader's thread, and a settler's thread calls
`note_rqs_own_cancels`. A reader imports this module, so nothing that it imports may patch RQ.
"""

from __future__ import annotations

import itertools
import logging
import math
import time
from dataclasses import replace

from redis import Redis
from rq.job import Job
from rq.registry import CanceledJobRegistry

from jobguard._engine.lookup import Resumable
from jobguard._model.errors import ConfigError
from jobguard._model.log_fields import mention
from jobguard._model.records import JobRecord
from jobguard._model.states import Ending, State
from jobguard._queues.rq import backlog, connections, internals, jobs, prefixes, resending, withdrawing
from jobguard._queues.rq.glances import Glance
from jobguard._queues.rq.jobs import ENDED, WAITING
from jobguard._store import connection, listing, outages
from jobguard._store.listing import Selection
from jobguard._store.requests import Cancel, Cancelling
from jobguard._store.store import Step, Store, store_for
from jobguard._store.stored import StepKind, Stored

log = logging.getLogger("jobguard")

_THROUGH_RQ = Cancel("cancel", "Cancelled through RQ's own job.cancel(), which doesn't say by whom.")
_DELETED = Ending(State.KILLED_BY_USER, "cancel", "The job was deleted from RQ.")
_EXPIRED = Ending(State.TIMEOUT, "expired", "The job passed its ttl in RQ as it waited.")


def configured_redis() -> None:
    return None


def every_redis() -> list[Redis]:
    return connections.in_use()


def own_redis() -> Redis | None:
    clients = connections.in_use()
    if len(clients) > 1:
        addresses = ", ".join(map(connection.address, clients))
        raise ConfigError(
            f"This process uses RQ on several Redis servers ({addresses}), so jobguard can't tell "
            "which holds the job. Use jobguard.Client(queue.connection), or set JOBGUARD_REDIS_URL."
        )
    return clients[0] if clients else None


def is_out_of_reach(store: Store) -> bool:
    """Whether RQ's jobs have records here, and RQ itself is in a Redis that this process doesn't know."""
    if not any(scope.startswith("rq:") for scope in store.scopes()):
        return False
    return not any(listing.has_rq_queues(store_for(client)) for client in connections.holding_jobs(store))


def _glance(store: Store, job_id: str) -> Glance | None:
    for job_class in prefixes.job_classes(store):
        for client in connections.holding_jobs(store):
            with outages.reaching(client):
                for glance in Glance.many(client, [job_id], job_class=job_class):
                    return glance
    return None


def _unrecorded(glance: Glance) -> JobRecord | None:
    """A record made up from RQ's own, for a job that no guarded worker has met. It is not stored."""
    job = glance.job
    record = JobRecord(job.id, job.name, job.queue, State.QUEUED, created_at=glance.created, tags=tuple(job.tags or ()))
    if glance.status == "canceled":
        return replace(record, state=State.KILLED_BY_USER, reason="cancel", message=_THROUGH_RQ.text)
    if glance.status == "started":
        return replace(record, message="An RQ worker has taken the job, but jobguard is not supervising it yet.")
    waiting = "Waiting for a worker." if glance.status == "queued" else f"Waiting: RQ has it as {glance.status}."
    return replace(record, message=waiting) if glance.status in WAITING else None


def get(store: Store, job_id: str, stored: Stored | None) -> JobRecord | None:
    """The record of a job that no worker holds, if RQ knows better than `stored` does."""
    glance = _glance(store, job_id)
    if glance is None:
        return _if_deleted(store, stored) if stored else None
    if stored is None or glance.is_rerun_of(stored):
        # It may have run and ended since `stored` was read.
        now = store.read(job_id, review=False) if glance.status in ENDED else None
        return now.record if now else _unrecorded(glance)
    if stored.state.terminal or stored.next_step is StepKind.WRITE or _is_left_over(glance, stored):
        return None  # it is RQ's record that is behind
    # No attempt holds the job, so RQ may have disposed of it without us.
    if stored.state == State.QUEUED and glance.status == "canceled":
        settled = _note_rqs_cancel(store, glance, stored)
    elif glance.status in (*ENDED, "canceled") and not _is_to_be_sent(glance, stored):
        ending = Ending(
            ENDED.get(glance.status, State.KILLED_BY_USER),
            "unsupervised",
            f"The job ended outside jobguard's supervision. RQ has it as {glance.status}.",
        )
        settled = store.abandon(job_id, ending, key=glance.key, written=True)
    else:
        return None
    return settled.record if settled else None


def _is_to_be_sent(glance: Glance, stored: Stored) -> bool:
    """Whether jobguard has yet to put the job back on its queue, which gives it a new key."""
    return stored.retry_at is not None and (stored.next_step is not None or glance.key == stored.delivery_key)


def _is_left_over(glance: Glance, stored: Stored) -> bool:
    """Whether RQ still shows how a job had ended before it was resumed."""
    return stored.is_resuming and glance.key == stored.delivery_key


def _if_deleted(store: Store, stored: Stored) -> JobRecord | None:
    if stored.state.terminal or not stored.scope or stored.queue is None:
        return None
    with outages.reaching(store.redis):
        # Only a Redis that has the job's queue can say that the job is gone.
        if not any(internals.has_queue(client, stored.queue) for client in connections.holding_jobs(store)):
            return None
    now = store.read_run(stored.run) or stored  # the ttl may have passed since `stored` was read
    expiry = now.json("may_expire")
    has_expired = expiry and expiry["attempt"] == now.attempts and expiry["at"] <= now.now
    ended = store.abandon(stored.id, _EXPIRED if has_expired else _DELETED)
    return ended.record if ended else None


def note_rqs_own_cancels(
    store: Store, client: Redis, queues: list[str], noted: set[tuple[bytes, float]], job_class: type[Job] = Job
) -> set[tuple[bytes, float]]:
    """Give a record, and so an `on_end`, to the jobs lately cancelled through RQ. Returns the new `noted`."""
    client = store_for(client).redis
    with outages.reaching(client):
        pipeline = client.pipeline(transaction=False)
        for name in queues:
            key = internals.registry_key(CanceledJobRegistry, name)
            pipeline.zrevrangebyscore(key, "+inf", time.time() - 3600, start=0, num=200, withscores=True)
        recent = {(job_id, at) for entries in pipeline.execute() for job_id, at in entries}
        job_ids = [job_id.decode() for job_id, _ in recent - noted]
        known = store.read_together(job_ids)
        for glance in Glance.many(client, job_ids, job_class=job_class):
            stored = known.get(glance.id)
            is_news = stored is None or (stored.state == State.QUEUED and not _is_left_over(glance, stored))
            if glance.status == "canceled" and is_news:
                _note_rqs_cancel(store, glance, stored)
    return recent


def _note_rqs_cancel(store: Store, glance: Glance, stored: Stored | None) -> Stored | None:
    """It doesn't touch RQ, which may have the id anew by now. `stored` has to be older than the glance."""
    how = _cancelling(store, glance, stored)
    if isinstance(how, Stored):
        return how
    left = int(glance.retries_left or 0)
    return store.cancelled_by_queue(how, _THROUGH_RQ, glance.key, was=stored, queue_retries=left)


def cancel(store: Store, job_id: str, stored: Stored | None, request: Cancel) -> Stored | None:
    """Cancel a job in the store, and then take it out of RQ. None if RQ doesn't have it.

    In that order, a worker that takes the job in between finds the cancel and turns it away.
    """
    glance = _glance(store, job_id)
    if glance is None:
        return None
    how = _cancelling(store, glance, stored)
    cancelled = store.cancel_together([how], request)[0] if isinstance(how, Cancelling) else how
    if isinstance(how, Cancelling) and cancelled.awaits_message and glance.status != "started":
        with outages.reaching(glance.connection):
            _withdraw(store, glance, cancelled)
    return cancelled


def cancel_together(store: Store, job_ids: list[str], request: Cancel) -> dict[str, Stored]:
    """The same for many. The answer lacks those that RQ doesn't have."""
    known, answers = store.read_together(list(store.knows(job_ids))), dict[str, Stored]()
    for job_class, client in itertools.product(prefixes.job_classes(store), connections.holding_jobs(store)):
        with outages.reaching(client):
            glances = Glance.many(client, [job_id for job_id in job_ids if job_id not in answers], job_class=job_class)
            plans = [(glance, _cancelling(store, glance, known.get(glance.id))) for glance in glances]
            answers.update({glance.id: how for glance, how in plans if isinstance(how, Stored)})
            for one in store.cancel_together([how for _, how in plans if isinstance(how, Cancelling)], request):
                answers[one.id] = one
            waiting = [(one, answers[one.id]) for one in glances if one.status != "started"]
            to_withdraw = [(glance, stored) for glance, stored in waiting if stored.awaits_message]
            for glance, stored in withdrawing.withdraw_queued(store, client, to_withdraw):
                _withdraw(store, glance, stored)
    return answers


def _has_followed(glance: Glance, stored: Stored) -> bool:
    """Whether the id has been enqueued again since the ending of a run that is not quite over."""
    return stored.is_ending and glance.key != stored.delivery_key and glance.status in (*WAITING, "started")


def _cancelling(store: Store, glance: Glance, stored: Stored | None) -> Cancelling | Stored:
    """What to ask of the store, or the answer if the job has ended."""
    has_followed = stored is not None and _has_followed(glance, stored)
    if has_followed:
        store.enqueued(glance.job, glance.key)  # the last run is still in its hooks, and the cancel is for this one
    is_rerun = stored is not None and glance.is_rerun_of(stored)
    if stored is not None and stored.state.terminal and not is_rerun and not stored.awaits_message:
        return stored
    if glance.status in ENDED and (stored is None or is_rerun):
        # It may have run and ended since `stored` was read.
        return store.read(glance.id) or _ended_unsupervised(glance)
    # Such a job keeps the key that was noted above, so a later enqueue of the id need not be taken for it.
    has_final_key = has_followed and glance.status in ("queued", "started")
    return Cancelling(
        glance.job if stored is None or is_rerun or not stored.scope else replace(glance.job, name=None),
        # A stock worker doesn't supervise an undecorated job, so it can't be said yet that it won't run.
        just_taken=glance.status == "started" and (stored is None or is_rerun or not stored.attempts),
        queue_holds_it=not has_final_key,
        supersedes=stored.run if stored and is_rerun else None,
    )


def _fetch(glance: Glance) -> tuple[Job | None, bool]:
    """The job, and whether this process can read its meta."""
    try:
        return jobs.fetch_guessing(glance.connection, glance.id, glance.job_class), True
    except LookupError as error:
        log.debug("The job's meta is left alone: %s.", error)
        return jobs.fetch(glance.connection, glance.id, None, glance.job_class), False


def adopt(store: Store, job_id: str, stored: Stored | None) -> None:
    glance = _glance(store, job_id)
    if glance is None or (stored is not None and not glance.is_rerun_of(stored)):
        return
    if glance.status == "canceled":
        _note_rqs_cancel(store, glance, stored)
    elif glance.status in WAITING:
        with outages.reaching(glance.connection):
            expires_in = jobs.expires_in(glance.connection, internals.job_key(job_id, glance.job_class))
        # RQ starts the ttl anew as a job that was held back reaches its queue, so that deadline ends nothing.
        is_queued = glance.status == "queued"
        store.enqueued(glance.job, glance.key, expires_in=expires_in if is_queued else None)
        if expires_in is not None and not is_queued and (adopted := store.read(job_id, review=False)):
            store.may_expire(adopted.run, expires_in)


def resumable(store: Store, stored: Stored) -> Resumable | None:
    if (glance := _glance(store, stored.id)) is None:
        return None
    with outages.reaching(glance.connection):
        job, _ = _fetch(glance)
        if job is None:
            return None
        if not stored.attempts and not job.dependencies_are_met():
            raise ConfigError(f"Job {stored.id} depends on jobs that have not finished. Resume or run those first.")

    def send(step: Step) -> None:
        with outages.reaching(glance.connection):
            resending.send(store, step, job, prefixes.queue_of(job))

    return Resumable(glance.key, send)


def _withdraw(store: Store, glance: Glance, cancelled: Stored) -> None:
    job, readable = _fetch(glance)
    if job is None:
        log.debug("Job %s was deleted from RQ as it was being cancelled.", mention(glance.id))
        return
    if job.get_status(refresh=False) != "started":  # a worker may have taken it since the glance
        withdrawing.withdraw(store, job, cancelled, readable=readable)


def _ended_unsupervised(glance: Glance) -> Stored:
    """The answer to a cancel that changes nothing. It is not stored."""
    message = f"The job had already ended, outside jobguard's supervision. RQ has it as {glance.status}."
    ending = Ending(ENDED[glance.status], "unsupervised", message)
    return Stored.unsaved(glance.job, ending, created_at=glance.created.timestamp(), now=time.time())


def waiting(store: Store, selection: Selection, limit: int, before: float = math.inf) -> list[JobRecord]:
    """The newest jobs that wait in RQ and that the store hasn't heard of."""
    return list(filter(None, map(_unrecorded, backlog.newest(store, selection, limit, before))))


def waiting_again(store: Store, selection: Selection, records: list[Stored]) -> set[str]:
    ended = [stored.id for stored in records if stored.state.terminal and stored.scope.partition(":")[0] in ("rq", "")]
    return backlog.among(store, selection, ended)


def unrecorded(store: Store, selection: Selection) -> list[str]:
    return backlog.every(store, selection)
