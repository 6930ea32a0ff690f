"""Telling an outage of Redis from any other error, and waiting one out. Any process and thread may call it.

Redis gives its refusals no code but their first word, so this is the one place in the store that looks into an error's
text.
"""

from __future__ import annotations

import contextlib
import logging
import math
import re
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

import redis

from jobguard._model.errors import StoreUnavailable
from jobguard._model.text import one_line
from jobguard._store import internals
from jobguard._store.connection import address

log = logging.getLogger("jobguard")
T = TypeVar("T")

LONGEST_FOR_READERS = 300.0
"""The seconds of an outage that a caller who waits for a job rides out."""

_REFUSALS = re.compile(r"\b(OOM|READONLY|MISCONF|LOADING|BUSY|MASTERDOWN|NOREPLICAS|NOPERM|UNBLOCKED)\b|maxmemory")


class StoreRefused(StoreUnavailable):
    """Redis answered, and refused: it may be full or read-only."""


class StoreRejected(StoreRefused):
    """Redis works, and a script has failed on this one job's data. Waiting won't cure that."""


def is_outage(error: BaseException) -> bool:
    """True if the error says that Redis is away, full, read-only or failing over, so that waiting may cure it."""
    if isinstance(error, StoreRejected):
        return False
    if isinstance(error, redis.ConnectionError | redis.TimeoutError | StoreUnavailable):
        return True
    if not isinstance(error, redis.ResponseError):
        return False
    kind = type(error).__name__  # older versions of redis-py lack some of these classes
    known = ("ReadOnlyError", "OutOfMemoryError", "ExecAbortError", "MasterDownError", "NoPermissionError")
    return kind in known or bool(_REFUSALS.search(gist(error)))


def gist(error: BaseException) -> str:
    """Without the command that redis-py quotes for a pipeline, which has a job's id and may have all of its result."""
    return one_line(str(error).rpartition("of pipeline caused error: ")[2])


def is_from_another(error: BaseException, client: redis.Redis) -> bool:
    """Whether it was raised in a call to some other Redis, as an application's own code may make."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    called = {address(owner) for owner in owners if issubclass(type(owner), redis.Redis)}  # type: ignore[arg-type]
    return bool(called) and address(client) not in called


def _hang_up_if_demoted(client: redis.Redis, error: Exception) -> None:
    """After a failover with no Sentinel the address leads to the new master, and open connections to the old one."""
    if "read only replica" in str(error):
        try:
            client.connection_pool.disconnect(inuse_connections=False)
        except TypeError:  # an old BlockingConnectionPool can't spare those in use
            log.debug("The connections to the demoted Redis at %s stay open.", address(client))


def through_outage(
    action: Callable[[], T], give_up: Callable[[], bool] = lambda: False, client: redis.Redis | None = None
) -> T:
    """Repeat `action` through an outage, however long, unless `give_up` says otherwise.

    `client` is one that the action uses outside `reaching`.
    """
    warned = False
    while True:
        try:
            return action()
        except Exception as error:
            if not is_outage(error) or give_up():
                raise
            if client:
                _hang_up_if_demoted(client, error)
            if not warned:
                warned = True
                log.warning("Waiting for Redis: %s", gist(error))
        time.sleep(0.25)


@contextlib.contextmanager
def reaching(client: redis.Redis) -> Iterator[None]:
    """Turn a failure to use `client` into `StoreUnavailable`."""
    try:
        yield
    except (TimeoutError, redis.RedisError, socket.gaierror, ConnectionError) as error:
        _hang_up_if_demoted(client, error)
        kind = StoreRefused if isinstance(error, redis.ResponseError) else StoreUnavailable
        raise kind(f"Redis at {address(client)} is unavailable: {detail_of(client, error)}.") from None


def detail_of(client: redis.Redis, error: Exception) -> str:
    detail = str(error).split(" script: ")[0].rstrip(".")
    password = internals.settings_of(client).get("password")
    return detail.replace(str(password), "***") if password else detail


class Contact:
    """Put around each call, it tells when this process has been cut off for long enough to be taken for dead.

    So may its neighbours have been, and their bookings ended, while their jobs run on. They need a moment to return.
    """

    _LONG, _RETURNING = 5.0, 10.0

    def __init__(self) -> None:
        self._answered_at, self._returned_at = time.monotonic(), -math.inf
        self._is_away = False

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            if self._is_away_for_long:
                self._returned_at = time.monotonic()
            self._answered_at, self._is_away = time.monotonic(), False
        elif isinstance(error, StoreUnavailable) and not isinstance(error, StoreRejected):
            self._is_away = True

    @property
    def _is_away_for_long(self) -> bool:
        return self._is_away and time.monotonic() - self._answered_at > self._LONG

    @property
    def doubt(self) -> float:
        """For how many more seconds the host's ledger is not to be trusted."""
        since = 0 if self._is_away_for_long else time.monotonic() - self._returned_at
        return max(0, self._RETURNING - since)
