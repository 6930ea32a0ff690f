"""Reading, cancelling and changing jobs: the public `Client`.

It runs in the caller's thread, in any process: a web server, a script, or a job. It patches no library, and only
`events` starts a thread. What only a queue knows, it asks through `lookup`.
"""

from __future__ import annotations

import itertools
import logging
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from jobguard._engine import bulk_cancel, hub, limiting, lookup, paging, resuming
from jobguard._engine.arguments import (
    Duration,
    States,
    by_whom,
    cancel_request,
    checked_host,
    checked_id,
    checked_tag,
    checked_text,
    checked_timeout,
    selection_of,
    user,
)
from jobguard._engine.events import Events
from jobguard._engine.listener import Listener
from jobguard._engine.reader import Reader
from jobguard._engine.survey import Survey
from jobguard._model.errors import ConfigError, StoreUnavailable
from jobguard._model.log_fields import mention
from jobguard._model.options import parse_overrides
from jobguard._model.records import JobRecord, WorkerRecord
from jobguard._model.states import State
from jobguard._model.text import one_line
from jobguard._store import fleet, histories
from jobguard._store.changes import Request
from jobguard._store.outages import LONGEST_FOR_READERS
from jobguard._store.requests import Cancel, Job
from jobguard._store.store import store_for
from jobguard._store.stored import WRITING, Stored

if TYPE_CHECKING:
    import redis

log = logging.getLogger("jobguard")


class Client:
    """The module's functions for one Redis, given as a URL or a `redis.Redis`."""

    def __init__(self, url_or_redis: str | redis.Redis | None = None) -> None:
        self._store = store_for(lookup.find_redis() if url_or_redis is None else url_or_redis)
        self._reader = Reader(self._store)

    def __repr__(self) -> str:
        return f"<jobguard.Client {self._store.address}>"

    def cancel(
        self, job_id: str, *, reason: str | None = None, by: str | None = None, grace: Duration | None = None
    ) -> JobRecord:
        """Stop a running job, or keep a waiting one from starting. Returns at once.

        On an ended job it changes nothing. On an id not seen yet it is kept, so that the job never
        starts. `by` defaults to the user that runs this process, and `grace` replaces the job's own.

        The id of a Celery group cancels its guarded members. The answer is then the record of one that is
        still stopping, if there is any.
        """
        job_id = checked_id(job_id)
        request = cancel_request(reason, by, grace)
        stored = self._store.read(job_id)
        if not (stored and stored.name) and self._store.members_of(job_id):
            records = [one.record for one in bulk_cancel.cancel_group(self._store, job_id, request)]
            return min(records, key=lambda record: (record.state.terminal, record.state != State.KILLED_BY_USER))
        return self._cancel(job_id, stored, request)

    def _cancel(self, job_id: str, stored: Stored | None, request: Cancel) -> JobRecord:
        for queue in lookup.holders(stored):
            if cancelled := queue.cancel(self._store, job_id, stored, request):
                return cancelled.record
        cancelled = self._store.cancel(Job(job_id), request)
        assert cancelled is not None
        if not cancelled.name:  # the id may be that of a group whose members have no record yet
            bulk_cancel.cancel_group(self._store, job_id, request)
        return cancelled.record

    def cancel_all(
        self,
        *,
        tag: str | None = None,
        state: States | None = None,
        queue: str | None = None,
        name: str | None = None,
        host: str | None = None,
        reason: str | None = None,
        by: str | None = None,
        grace: Duration | None = None,
    ) -> int:
        """Cancel every live job that matches all the filters, of which there must be one. Returns how many.

        It returns once they have all been told. Those that were running may still be stopping.
        """
        selection = selection_of(state=state, queue=queue, name=name, tag=tag, host=host)
        if selection == selection_of():
            raise ConfigError(
                'cancel_all needs a filter: tag, state, queue, name or host. A valid example is tag="sweep-7".'
            )
        bulk_cancel.check_states(selection)
        return bulk_cancel.cancel_all(self._store, selection, cancel_request(reason, by, grace))

    def resume(self, job_id: str, **options: object) -> JobRecord:
        """Run a job again that has ended badly, with its arguments and what it has remembered. Returns at once.

        `options` are any that one job can have, and hold for all its later attempts. Its `retry_on` counts from
        zero again. A job that is live, has succeeded, or whose message is gone raises `ConfigError`.
        """
        return self._resume(job_id, options, None)

    def _resume(self, job_id: str, options: Mapping[str, object], by: str | None) -> JobRecord:
        request = Request(parse_overrides(options), checked_text("by", by) or user(), socket.gethostname())
        text = f"Resumed{by_whom(request.by, None)}."
        return resuming.resume(self._store, self._to_change(job_id), request, text).record

    def set_limits(self, job_id: str, **limits: object) -> JobRecord:
        """Change the limits of a live job, for this attempt and later ones. None lifts one.

        They are `max_memory`, `soft_max_memory`, `max_gpu_memory`, `max_runtime`, `stall_timeout` and `grace`.
        More memory than the job's host has free raises `ConfigError`, and so does a job that has ended.
        """
        return self._set_limits(job_id, limits, None)

    def _set_limits(self, job_id: str, limits: Mapping[str, object], by: str | None) -> JobRecord:
        request = Request(limiting.parse_limits(limits), checked_text("by", by) or user(), socket.gethostname())
        return limiting.set_limits(self._store, self._to_change(job_id), request).record

    def _to_change(self, job_id: str) -> Stored:
        """The job's record, once it is up to date with a lost worker and with the job's queue."""
        record = self.get(job_id)
        stored = self._store.read(record.id)
        if stored is None or stored.state.terminal:
            for queue in lookup.holders(stored):
                queue.adopt(self._store, record.id, stored)
            stored = self._store.read(record.id)
        if stored is None or (stored.state.terminal and record.state == State.QUEUED and not record.attempts):
            raise ConfigError(f"Job {record.id} can't be changed now. {record.message}")
        return stored

    def get(self, job_id: str) -> JobRecord:
        """The job's record. If its worker has just vanished, confirming that takes up to 3 seconds.

        If the job's function has just ended, this waits up to 5 seconds for its hooks and its process's exit.
        """
        return self._reader.get(job_id)

    def wait(self, job_id: str, timeout: Duration | None = None) -> JobRecord:
        """Wait until the job has ended, or raise `TimeoutError`. An unknown id is waited for too.

        Once Redis has answered, the wait rides out an outage of up to five minutes.
        """
        job_id = checked_id(job_id)
        seconds = checked_timeout(timeout)
        started = time.monotonic()
        answered = ended = None
        while True:
            now = time.monotonic()
            try:
                stored, record = self._reader.look(job_id)
            except StoreUnavailable as error:
                if answered is None or now - answered > LONGEST_FOR_READERS or now - started >= seconds:
                    raise
                log.debug("Still waiting for job %s, through an outage: %s", mention(job_id), error)
            else:
                answered = now
                if record and record.state.terminal:
                    # Callers often read the queue's own record next, so its worker gets a moment to write it.
                    ended = ended or now
                    late = now - ended > WRITING or now - started >= seconds
                    if late or not (stored and stored.being_written):
                        return record
                elif now - started >= seconds:
                    standing = f"is still {record.state}" if record else "is still unknown"
                    raise TimeoutError(f"Job {job_id} {standing} after {seconds:g} s.")
            waited = time.monotonic() - started
            time.sleep(max(0, min(0.005 if ended else 0.005 + waited / 20, 0.25, seconds - waited)))

    def list_jobs(
        self,
        *,
        state: States | None = None,
        queue: str | None = None,
        name: str | None = None,
        since: Duration | None = None,
        limit: int = 100,
        tag: str | None = None,
        host: str | None = None,
        after: JobRecord | None = None,
    ) -> list[JobRecord]:
        """Records, newest first: a live job by its creation, an ended one by its end. `since` is such as "2h".

        For the next page, give the last record of this one as `after`. Later pages keep the order of the first.
        """
        selection = selection_of(state=state, queue=queue, name=name, since=since, tag=tag, host=host)
        return self._reader.page(selection, limit, None if after is None else paging.place_of(self._store, after))

    def logs(self, job_id: str, *, attempt: int | None = None, follow: bool = False) -> Iterator[str]:
        """The lines of an attempt's output, by default the latest, without their line ends.

        With `follow` it goes on until the job has ended, through its retries, or else until the given attempt has.
        """
        return itertools.chain.from_iterable(one.lines for one in self._reader.passages(job_id, attempt, follow=follow))

    def history(self, job_id: str) -> dict[str, list[tuple[float, float]]]:
        """The steps and values of each number in the job's progress reports, over all its attempts.

        A long curve is thinned evenly to at most 500 points, and keeps its extremes.
        """
        return histories.read(self._store, [self.get(job_id).id])[0].plain()

    def events(self, *, job_id: str | None = None, tag: str | None = None) -> Events:
        """A record at each change of state or progress from now on: of one job, of a tag's jobs, or of all.

        For one job it begins with the record as it stands, and ends with the job. No ending is missed in an outage.
        """
        return Events(*self._listen(job_id, tag))

    def _listen(
        self, job_id: str | None, tag: str | None, *, only_ending: bool = False
    ) -> tuple[Listener, Callable[[], None]]:
        """With the way to stop listening."""
        if job_id is not None and tag is not None:
            raise ConfigError("events takes a job_id or a tag, and not both.")
        job_id = checked_id(job_id) if only_ending or job_id is not None else None
        listener = Listener(self._store, job_id, checked_tag(tag), only_ending=only_ending)
        return listener, hub.join(self._store, self._reader.look, listener)

    def list_workers(self) -> list[WorkerRecord]:
        """The guarded workers, by host and name. One that has vanished is `unresponsive` for a while."""
        self._store.find_lost()
        return Survey(self._store).workers()

    def drain(self, host: str, *, reason: str | None = None, now: bool = False) -> None:
        """Have the host's workers start no job, until `undrain`. With `now`, its running jobs are stopped too."""
        host, why = checked_host(host), checked_text("reason", reason)
        text = f"{one_line(host, 100)} was drained{by_whom(user(), why)}."
        fleet.drain(self._store, host, text, at_once=bool(now))

    def undrain(self, host: str) -> None:
        """End a drain or a cordon."""
        fleet.undrain(self._store, checked_host(host))
