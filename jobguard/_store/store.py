"""The store: runs the transitions in lua/ and turns their answers into types.

Workers, settlers and readers all call it, from any thread, and it stays usable across a fork. Each transition is one
Lua script, so two callers that race see each other's work whole or not at all.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from redis import Redis
from redis.exceptions import NoScriptError, ResponseError

from jobguard._model.errors import StoreUnavailable
from jobguard._model.records import HookStatus
from jobguard._model.settings import Settings
from jobguard._model.states import Ending
from jobguard._store import connection, internals, outages, urls
from jobguard._store.requests import Cancel, Cancelling, Follows, Job
from jobguard._store.scripts import script_for
from jobguard._store.stored import StepKind, Stored

log = logging.getLogger("jobguard")

PREFIX = "jobguard:v1:"
_SWEEP_PAGE = 50
_LARGE_CALL = 128 << 10
_LARGEST = 10**13  # cjson writes 14 digits
CONFIRMING = 4.0
"""A little more than the seconds that the store takes to confirm a loss."""


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def new_token() -> str:
    return os.urandom(12).hex()


def _for_lua(value: object) -> object:
    """cjson takes null for true, and refuses infinities and text that isn't UTF-8, such as some file names."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or value is True or value is False:
        return value
    if isinstance(value, (int, float)):
        return max(-_LARGEST, min(value, _LARGEST)) if value == value else 0
    if isinstance(value, (list, tuple)):
        return [_for_lua(item) for item in value]
    fields = vars(value) if hasattr(value, "__dataclass_fields__") else value
    if isinstance(fields, dict):
        return {_for_lua(key): _for_lua(item) for key, item in fields.items() if item is not None}
    return _for_lua(str(value))


@dataclass(frozen=True)
class Step:
    """A step that follows an ending, lent to one settler."""

    kind: StepKind
    stored: Stored
    ticket: str
    """Names this loan. A settler whose loan has run out and gone to another can no longer close the step."""
    current: bool
    """False if the id has been run again since, so that the queue's record is no longer this run's."""
    message: bytes | None
    """The job's message, as its adapter stored it."""
    result: bytes | None
    """The job's serialized result, if it was kept for a settler to write."""


@dataclass(frozen=True)
class Call:
    """What `Store.call` takes, for a transition that goes along with others."""

    op: str
    blobs: Sequence[bytes | None]
    args: Mapping[str, object]


@dataclass(frozen=True)
class _SweptPage:
    confirming: bool
    """The loss of some lease's holder is still being confirmed."""
    reviewed: int
    still_held: int
    """Those reviewed that stay in the list of overdue leases, so that the next page starts after them."""


class Store:
    """Each method makes one try, and raises `StoreUnavailable` if Redis is away, unless it says otherwise."""

    def __init__(self, source: str | Redis) -> None:
        self._clients = {os.getpid(): connection.connect(source)}
        self.address = connection.address(self.redis)
        self.events = f"{PREFIX}events:{internals.settings_of(self.redis).get('db') or 0}"
        """What the channels of its announcements start with. All the databases of a server share their channels."""
        self.contact = outages.Contact()
        self.settings = Settings.from_environment()

    @property
    def redis(self) -> Redis:
        """This process's client. A forked child makes its own: another thread may have held a lock in
        the parent's at the fork. That one is kept, so that no finalizer touches the parent's sockets."""
        pid = os.getpid()
        if pid not in self._clients:
            self._clients[pid] = connection.connect(next(iter(self._clients.values())))
        return self._clients[pid]

    def call(self, op: str, *blobs: bytes | None, **args: object) -> Any:
        """Run one transition. Large values go as `blobs`, which Lua stores without parsing.

        The reply is raw. Only the store's own modules call this, and each turns the reply into a type.
        """
        with self.contact, self.for_one_job():
            return self._run(Call(op, blobs, args))

    @contextlib.contextmanager
    def for_one_job(self) -> Iterator[None]:
        """Around commands that may fail on one job's data. That raises `StoreRejected`, which nobody waits out."""
        with outages.reaching(self.redis):
            try:
                yield
            except ResponseError as error:
                raise self._rejection(error) from None

    def call_together(self, calls: Sequence[Call]) -> list[Any]:
        """Run transitions that are safe to repeat, in one round trip. One that fails has a `StoreRejected` as reply."""
        with outages.reaching(self.redis):
            replies = self._run_together(calls)
            if any(isinstance(reply, NoScriptError) for reply in replies):
                replies = self._run_together(calls, loads=True)
            return [self._rejection(reply) if isinstance(reply, ResponseError) else reply for reply in replies]

    def _argv(self, call: Call) -> list[str | bytes]:
        args = {**call.args, "ttl": int(self.settings.record_ttl), "resume_within": int(self.settings.resume_within)}
        args["events"] = self.events
        return [call.op, _encode(_for_lua(args)), *(blob or b"" for blob in call.blobs)]

    def _rejection(self, error: ResponseError) -> outages.StoreRejected:
        """Raises instead if the fault is the server's."""
        if outages.is_outage(error) or isinstance(error, NoScriptError):
            raise error
        # A server that fails every call is no job's fault, and must not cost a whole backlog.
        self._run(Call("check", (), {}))
        detail = outages.detail_of(self.redis, error)
        return outages.StoreRejected(f"Redis at {self.address} can't take this job's record: {detail}.")

    def _run_together(self, calls: Sequence[Call], *, loads: bool = False) -> list[Any]:
        """With `loads`, the first call of each transition brings its script along."""
        unloaded = {call.op for call in calls if loads}
        with self.redis.pipeline(transaction=False) as pipeline:
            for call in calls:
                script = script_for(call.op)
                command = ("EVAL", script.source) if call.op in unloaded else ("EVALSHA", script.digest)
                pipeline.execute_command(*command, 0, *self._argv(call))
                unloaded.discard(call.op)
            return list(pipeline.execute(raise_on_error=False))

    def _run(self, call: Call) -> Any:
        script, argv = script_for(call.op), self._argv(call)
        # A large value would have to be sent twice if Redis lacked the script, which costs more than sending that.
        if sum(map(len, argv)) < _LARGE_CALL:
            with contextlib.suppress(NoScriptError):
                return self.redis.execute_command("EVALSHA", script.digest, 0, *argv)
        return self.redis.execute_command("EVAL", script.source, 0, *argv)

    def _stored(self, op: str, **args: object) -> Stored | None:
        reply = self.call(op, **args)
        return Stored.from_reply(reply) if reply else None

    def read(self, job_id: str, *, review: bool = True) -> Stored | None:
        """The id's current run. With `review`, a worker that is gone is declared lost on the way."""
        return self._stored("read", id=job_id, review=review)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuilt, (connection.recipe(self.redis),)

    def read_run(self, run: str) -> Stored | None:
        return self._stored("read", run=run)

    def enqueued(
        self,
        job: Job,
        key: str,
        *,
        fresh: bool = False,
        expires_in: float | None = None,
        sender: str | None = None,
        parent: str | None = None,
    ) -> None:
        """Note a job that was sent. `fresh` vouches that it is no duplicate, whatever its key.

        `sender` is the run whose ending has led to it, as that of a chain's step leads to the next. `parent` names
        the execution of the task that has sent it, guarded or not.
        """
        about = {"fresh": fresh, "expires_in": expires_in, "sender": sender, "parent": parent}
        self.call("enqueued", job=job, run=new_token(), delivery=key, **about)

    def keep_group_cancel(self, group_id: str, cancel: Cancel) -> None:
        """For the members that have no record yet."""
        self.call("keep_group_cancel", group_id=group_id, cancel=cancel)

    def sent_by_name(self, job: Job) -> None:
        """Note the send of a tagged task that may not be guarded, for a bulk cancel to find."""
        self.call("sent_by_name", job=job)

    def cancel(
        self, job: Job, cancel: Cancel, *, only_known: bool = False, only_waiting: bool = False
    ) -> Stored | None:
        """Ask a running job to stop, or end a waiting one."""
        return self._stored(
            "cancel", job=job, run=new_token(), cancel=cancel, only_known=only_known, only_waiting=only_waiting
        )

    def cancel_together(self, jobs: Sequence[Cancelling], cancel: Cancel) -> list[Stored]:
        """In one round trip. If one job's record is refused, this raises once the others have been cancelled."""
        calls = [Call("cancel", (), {**vars(one), "run": new_token(), "cancel": cancel}) for one in jobs]
        return self._stored_together(calls)

    def cancelled_by_queue(
        self, how: Cancelling, cancel: Cancel, key: str, *, was: Stored | None, queue_retries: int
    ) -> Stored | None:
        """Note that the queue has cancelled the message `key`. `was` is the record from before the caller saw that."""
        before = was and {"run": was.run, "delivery": was.delivery_key, "attempts": was.attempts}
        args = {**vars(how), "run": new_token(), "cancel": cancel, "delivery": key, "queue_retries": queue_retries}
        return self._stored("cancelled_by_queue", was=before, **args)

    def cancel_by_name(self, sends: Sequence[str], tag: str, cancel: Cancel) -> int:
        """For what `sent_by_name` has noted. It counts none that has got a record since."""
        calls = [Call("cancel_by_name", (), {"sent": sent, "tag": tag, "cancel": cancel}) for sent in sends]
        return self._all_together(calls).count(1)

    def read_together(self, job_ids: Sequence[str]) -> dict[str, Stored]:
        return {one.id: one for one in self._stored_together([Call("read", (), {"id": one}) for one in job_ids])}

    def _stored_together(self, calls: Sequence[Call]) -> list[Stored]:
        return [Stored.from_reply(reply) for reply in self._all_together(calls) if reply]

    def _all_together(self, calls: Sequence[Call]) -> list[Any]:
        replies = self.call_together(calls)
        for reply in replies:
            if isinstance(reply, outages.StoreRejected):
                raise reply
        return replies

    def abandon(
        self,
        job_id: str,
        ending: Ending | None,
        *,
        token: str | None = None,
        key: str | None = None,
        written: bool = False,
    ) -> Stored | None:
        """Note that the queue has disposed of a job before any attempt started. See `ops.abandon`."""
        return self._stored("abandon", id=job_id, ending=ending, token=token, delivery=key, written=written)

    def has_given_up(self, run: str, number: int) -> bool:
        """Whether this attempt's end has been recorded. While Redis is away, it is taken not to be."""
        try:
            with outages.reaching(self.redis):
                attempt = self.redis.execute_command("HGET", f"{PREFIX}run:{run}", f"attempt:{number}")
        except StoreUnavailable as error:
            log.debug("Could not learn whether attempt %d of run %s was given up: %s", number, run, error)
            return False
        return bool(attempt and "ended_at" in json.loads(attempt))

    def withdrawn(self, run: str, key: str, *, held: str | None = None, queue_retries: int | None = None) -> None:
        """Note that the queue no longer holds the ended job, so that a later message with its id is a new run."""
        self.call("withdrawn", run=run, delivery=key, held=held, queue_retries=queue_retries)

    def may_expire(self, run: str, seconds: float) -> None:
        """Note that the queue may drop the job's next delivery, no sooner than this. See `ops.may_expire`."""
        self.call("may_expire", run=run, seconds=seconds)

    def warn(self, run: str, text: str) -> None:
        self.call("warn", run=run, text=text)

    def retry_expires(self, attempt: Follows, key: str, seconds: float) -> None:
        """End the job if no worker has taken, within this time, the retry that the attempt has sent."""
        self.call("retry_expires", run=attempt.run, attempt=attempt.number, delivery=key, seconds=seconds)

    def remark(self, run: str, attempt: int | None, notes: Mapping[str, object]) -> None:
        """Add to the `settler_notes` of that attempt, or with None of the latest."""
        self.call("remark", run=run, attempt=attempt, remarks=notes)

    def note_hooks_ran(self, run: str) -> None:
        """A hook has hung or has killed its process, so whoever writes the queue's record next leaves the hooks out."""
        self.remark(run, None, {"hooks_ran": True})

    def check_writable(self) -> None:
        with outages.reaching(self.redis):
            try_a_write(self.redis)

    def knows(self, job_ids: list[str]) -> set[str]:
        """Those of the ids that have a record."""
        keys = [f"{PREFIX}id:{_for_lua(job_id)}" for job_id in job_ids]
        with outages.reaching(self.redis):
            runs: list[bytes | None] = self.redis.execute_command("MGET", *keys) if keys else []
        return {job_id for job_id, run in zip(job_ids, runs, strict=True) if run}

    def members_of(self, group_id: str) -> list[str]:
        """The guarded tasks of a Celery group."""
        with outages.reaching(self.redis):
            return sorted(one.decode() for one in self.redis.execute_command("SMEMBERS", f"{PREFIX}members:{group_id}"))

    def sweep(self, *, shared: bool = False) -> bool:
        """Review every overdue lease. True if a loss is still being confirmed.

        A `shared` sweep is skipped if another has just been made. After an outage every lease is overdue, and if each
        settler reviewed them all, Redis would have no time left for the heartbeats that end this.
        """
        confirming, offset, skip = False, 0, shared
        while True:
            reply = self.call("sweep", offset=offset, page=_SWEEP_PAGE, skip=skip, shared=shared)
            page = _SweptPage(bool(reply[0]), reply[1], reply[2])
            skip = False
            confirming = confirming or page.confirming
            offset += page.still_held
            if page.reviewed < _SWEEP_PAGE:
                return confirming

    def find_lost(self) -> None:
        """Sweep for as long as it takes to confirm a loss, for a reader that doesn't come back each second."""
        deadline = time.monotonic() + CONFIRMING
        try:
            while self.sweep() and time.monotonic() < deadline:
                time.sleep(0.2)
        except outages.StoreRefused as error:  # a Redis that is full or read-only can still be read
            log.debug("Reading on without looking for lost workers: %s", error)

    def scopes(self) -> list[str]:
        """Every scope that has had something to settle."""
        with outages.reaching(self.redis):
            return sorted(scope.decode() for scope in self.redis.execute_command("SMEMBERS", f"{PREFIX}scopes"))

    def note_job_prefix(self, prefix: str) -> None:
        with outages.reaching(self.redis):
            self.redis.sadd(f"{PREFIX}job-prefixes", prefix)

    def job_prefixes(self) -> list[str]:
        """The key prefixes, other than RQ's own, under which workers have found RQ jobs."""
        with outages.reaching(self.redis):
            return sorted(one.decode() for one in self.redis.execute_command("SMEMBERS", f"{PREFIX}job-prefixes"))

    def has_settler(self, scope: str) -> bool:
        """Whether one listens for the scope's steps."""
        with outages.reaching(self.redis):
            return bool(self.redis.pubsub_numsub(f"{PREFIX}todo:{scope}")[0][1])

    def borrow(
        self,
        scopes: list[str],
        loan: float,
        *,
        realms: Sequence[str] = (),
        only: str | None = None,
        no_hooks: bool = False,
    ) -> Step | None:
        """Take a step that is due. Unless it is reported within `loan` seconds, it is offered again.

        A run that has a realm is left to settlers that name it, or that name its broker and queue as `BROKER QUEUE`.
        """
        ticket = new_token()
        reply = self.call(
            "borrow", scopes=scopes, realms=realms, ticket=ticket, loan=loan, only=only, no_hooks=no_hooks
        )
        if not reply:
            return None
        snapshot, current, message, result = reply
        stored = Stored.from_reply(snapshot)
        assert stored.next_step is not None
        return Step(stored.next_step, stored, ticket, bool(current), message or None, result or None)

    def report(self, step: Step, *, again_in: float | None = None, hook: HookStatus | None = None) -> None:
        """Close a borrowed step or, with `again_in`, have it offered again after that many seconds."""
        self.call("report", run=step.stored.run, ticket=step.ticket, again_in=again_in, hook=hook)

    def renew(self, step: Step, loan: float) -> bool:
        """Keep a step that is still under way from the other settlers for so long. False if it is no longer ours."""
        return bool(self.call("report", run=step.stored.run, ticket=step.ticket, again_in=loan, renews=True))


def _rebuilt(recipe: Callable[[], Redis]) -> Store:
    return store_for(recipe())


def try_a_write(client: Redis) -> None:
    client.set(f"{PREFIX}probe", 1, ex=1)


_MOST_STORES = 100  # an application may make a new credential provider for each of its clients
_stores: dict[object, Store] = {}


def store_for(source: str | Redis) -> Store:
    """One store for each Redis that this process uses, so that connections are reused."""
    key: object = source
    if isinstance(source, Redis):
        kwargs = source.connection_pool.connection_kwargs
        provider = urls.identity_of(kwargs.get("credential_provider"))  # the store keeps it, so its id isn't reused
        key = (connection.address(source), kwargs.get("username"), kwargs.get("password"), provider)
    elif not isinstance(source, str):
        return Store(source)  # which says what is wrong with it
    if (store := _stores.get(key)) is None:
        store = _stores[key] = Store(source)
        for oldest in list(_stores)[:-_MOST_STORES]:
            _stores.pop(oldest, None)
    return store
