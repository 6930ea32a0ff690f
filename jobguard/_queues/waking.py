"""Waking an idle worker when a job arrives on a list other than the one that it waits on.

Redis can wait and move on only one list. So a thread has Redis track the worker's other lists, as it would a client's
cached keys, and when one of them has a job it ends the worker's wait with CLIENT UNBLOCK. To the worker that is a
timeout, after which it looks at all its lists as usual. The thread never takes a job, so no fault of its can lose one.

Both adapters' `taking.py` call this, in the thread that takes jobs. They share no lock with the thread, since RQ's
signal handlers raise wherever the worker happens to be.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import re
import select
import socket
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import redis

from jobguard._process import channel
from jobguard._store import internals
from jobguard._store.connection import connect_with_resp2
from jobguard._store.outages import is_outage

log = logging.getLogger("jobguard")

# A wait lasts this long at most: with the thread, in case a wake-up is lost, and without it.
LONG_WAIT, SHORT_WAIT = 1, 0.1

_CHECK_EVERY = 30  # a connection may die in silence, and an idle one may be closed
_LINGER = 60  # after the last wait: a busy worker needs neither the thread nor its connections
_RECONNECT_AFTER = 1
_UNBLOCK_PAUSES = (0.001, 0.004, 0.015, 0.06, 0.25)
# Every idle worker hears of a job, and one gets it. After so many looks in vain, a worker looks at the pace of a poll.
_FREE_LOOKS, _PACE = 20, 0.1


def is_refused_for_good(error: Exception) -> bool:
    """Whether Redis lacks the command or an ACL forbids it. Only the store, which has no other way, waits that out."""
    return isinstance(error, redis.ResponseError) and (not is_outage(error) or "permission" in str(error))


@dataclass(frozen=True)
class _Client:
    """A connection, as Redis knows it."""

    id: int
    address: bytes

    @classmethod
    def described_in(cls, text: bytes) -> _Client | None:
        found = re.search(rb"\bid=(\d+) addr=(\S+)", text)
        return cls(int(found[1]), found[2]) if found else None


@dataclass(frozen=True)
class _Wait:
    client: _Client
    lists: frozenset[str]


class Waker:
    """Serves one worker, on the Redis that `source` connects to."""

    def __init__(self, source: redis.Redis) -> None:
        self._redis = connect_with_resp2(source)
        self._random = random.Random()  # the module's own may have been seeded for the jobs
        self._is_refused = False
        self._reset()
        _wakers.add(self)

    def _reset(self) -> None:
        self._thread: threading.Thread | None = None
        self._bell: tuple[socket.socket, ...] = ()
        self._connections: list[internals.Connection] = []
        self._socket: socket.socket | None = None
        self._client: _Client | None = None
        """What Redis calls `_socket`, on which the worker has last waited."""
        self._wait: _Wait | None = None
        """The one under way."""
        self._tracked: _Wait | None = None
        """One whose lists were empty when the thread last looked, and of whose next change Redis will tell it."""
        self._is_ready = False
        self._needed_until = self._next_look = -math.inf

    def watch(self, waiting: redis.Redis, lists: Iterable[str]) -> float:
        """End the wait that `waiting` is about to begin, once any of `lists` has a job. Returns how long to wait for.

        `waiting` holds a single connection, which has no answer outstanding.
        """
        if self._is_refused or not (client := self._identify(waiting)):
            return SHORT_WAIT
        self._needed_until = time.monotonic() + _LINGER
        # The thread clears `_tracked` and then reads `_wait`. With the opposite order here, one of us sees the other.
        wait = self._wait = _Wait(client, frozenset(lists))
        if not (self._thread and self._thread.is_alive()):
            self._start()
        elif wait != self._tracked:
            self._ring()
        return LONG_WAIT if self._is_ready else SHORT_WAIT

    def end_wait(self) -> None:
        self._wait = None

    def note_job(self) -> None:
        """The worker has got one, so its looks were not in vain."""
        self._next_look = -math.inf

    def stop(self) -> None:
        """Have the thread end and close its connections. Another `watch` would start it again."""
        self._wait, self._needed_until = None, -math.inf
        self._ring()

    def _identify(self, waiting: redis.Redis) -> _Client | None:
        if (sock := internals.socket_of(waiting)) is None or sock is not self._socket:
            try:
                self._client = _Client.described_in(internals.ask(waiting.connection, "CLIENT", "INFO"))
            except redis.ResponseError as error:
                self._note_fault(error)
                return None
            self._socket = internals.socket_of(waiting)
        return self._client

    def _start(self) -> None:
        try:
            self._bell = self._bell or socket.socketpair()
            for end in self._bell:
                end.setblocking(False)
                channel.ours.add(end)
            self._thread = threading.Thread(target=self._run, name="jobguard-waker", daemon=True)
            self._thread.start()
        except (OSError, RuntimeError) as error:  # the host has no descriptor or thread to spare just now
            log.debug("Could not start the thread that wakes this worker: %r", error)

    def _ring(self) -> None:
        if self._bell:
            with contextlib.suppress(BlockingIOError):  # it is ringing already
                self._bell[1].send(b".")

    def _note_fault(self, error: Exception) -> None:
        if is_refused_for_good(error):
            self._is_refused = True
            log.info(
                "Redis won't tell this worker of new jobs (%s), so one with a priority or on a second queue may start "
                "0.2 s late. Allow CLIENT INFO, ID, LIST, TRACKING and UNBLOCK, and the channel __redis__:invalidate.",
                error,
            )
        else:
            log.debug("This worker polls its lists until Redis can tell it of new jobs again: %r", error)

    def _leave_to_parent(self) -> None:
        """In a forked child, where closing a connection doesn't shut it down for the parent."""
        self._disconnect()
        for end in self._bell:
            end.close()
        self._reset()

    def _disconnect(self) -> None:
        self._is_ready, self._tracked = False, None
        for connection in self._connections:
            connection.disconnect()
        self._connections = []

    # The rest runs in the thread.

    @property
    def _is_needed(self) -> bool:
        return not self._is_refused and time.monotonic() < self._needed_until

    def _run(self) -> None:
        while self._is_needed:
            try:
                self._serve()
            except Exception as error:
                self._disconnect()
                self._note_fault(error)
                time.sleep(_RECONNECT_AFTER)
        self._disconnect()

    def _connect(self) -> internals.Connection:
        connection = internals.new_connection(self._redis)
        self._connections.append(connection)
        connection.connect()
        channel.ours.add(_socket_in(connection))  # behind Sentinel, its port doesn't say so
        return connection

    def _serve(self) -> None:
        # RESP3 would do with one connection, but the oldest redis-py speaks only RESP2.
        news, commands = self._connect(), self._connect()
        news_id = internals.ask(news, "CLIENT", "ID")
        internals.ask(news, "SUBSCRIBE", "__redis__:invalidate")
        internals.ask(commands, "CLIENT", "TRACKING", "ON", "REDIRECT", news_id)
        internals.ask(commands, "CLIENT", "UNBLOCK", news_id)  # it isn't blocked: this is to learn of a refusal now
        found = None
        self._silence_bell()  # of the waits that began while there was no connection
        while self._is_needed:
            if (wait := self._wait) and wait != self._tracked:
                if wait.client != found:
                    found = _find(commands, wait.client)
                self._is_ready = True
                self._look(commands, wait)
            self._listen(news, commands)

    def _look(self, commands: internals.Connection, wait: _Wait) -> None:
        self._tracked = None
        self._next_look = max(self._next_look, time.monotonic() - _FREE_LOOKS * _PACE)
        self._next_look += _PACE * self._random.uniform(0.5, 1.5)  # so that the idle workers take turns
        if (pause := self._next_look - time.monotonic()) > 0:
            time.sleep(pause)
        # Reading the lists is also what has Redis tell of their next change, so no job slips in between.
        if not wait.lists or not internals.ask(commands, "EXISTS", *wait.lists):
            self._tracked = wait
            return
        # The worker's command may still be on its way. Or it has been answered, and the worker is too busy to read.
        for pause in _UNBLOCK_PAUSES:
            if self._wait is not wait or internals.ask(commands, "CLIENT", "UNBLOCK", wait.client.id):
                return
            _readable([self._bell[0]], pause)  # a pause that the worker's next wait cuts short

    def _listen(self, news: internals.Connection, commands: internals.Connection) -> None:
        """Until a list changes or the worker rings. Raises if either connection is lost, since tracking then is."""
        sockets = [self._bell[0], *map(_socket_in, (news, commands))]
        if not news.can_read(0) and not _readable(sockets, _CHECK_EVERY):
            internals.ask(commands, "PING")
            internals.ask(news, "PING")
            self._tracked = None  # what was read in the place of the answer may have been news
        self._silence_bell()
        if commands.can_read(0):
            raise redis.ConnectionError("Redis has sent something that was not asked for.")
        while news.can_read(0):
            news.read_response()
            self._tracked = None

    def _silence_bell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell[0].recv(4096)


def _find(commands: internals.Connection, client: _Client) -> _Client:
    """After a failover the worker and the thread may be on two servers, where one id means two clients."""
    if _Client.described_in(internals.ask(commands, "CLIENT", "LIST", "ID", client.id)) != client:
        raise redis.ConnectionError("The worker's connection is not on this server.")
    return client


def _socket_in(connection: internals.Connection) -> socket.socket:
    if (sock := internals.socket_in(connection)) is None:
        raise redis.ConnectionError("The connection was closed.")
    return sock


def _readable(sockets: Iterable[socket.socket], timeout: float) -> bool:
    poller = select.poll()
    for sock in sockets:
        poller.register(sock, select.POLLIN)
    return bool(poller.poll(timeout * 1000))


_wakers: weakref.WeakSet[Waker] = weakref.WeakSet()


def _after_fork() -> None:
    for waker in list(_wakers):
        waker._leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
