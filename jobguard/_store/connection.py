"""Connections of our own to a Redis, made from a URL or modelled on an application's client.

Any process and thread may call it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel

from jobguard._model.errors import ConfigError
from jobguard._model.units import unquote
from jobguard._store import internals, transfers, urls

log = logging.getLogger("jobguard")

_IDENTITY = ("host", "port", "path", "db", "username", "password", "credential_provider", "connection_class")


def _timeouts() -> dict[str, object]:
    # A caller hears of an outage within seconds. One more try covers a connection that has gone stale.
    retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
    return {
        "socket_timeout": 3,
        "socket_connect_timeout": 1.5,
        "retry": retry,
        "retry_on_error": [redis.ConnectionError],
    }


def connect(source: str | redis.Redis) -> redis.Redis:
    """A client with our timeouts. The application's own is never used, since its may be minutes or none."""
    client = recipe(from_url(source) if isinstance(source, str) else source, **_timeouts())()
    internals.set_connection_class(client, transfers.patient(internals.connection_class_of(client)))
    return client


def connect_with_resp2(source: redis.Redis) -> redis.Redis:
    """The same, for a caller that reads raw answers. Before version 5, redis-py has no other protocol to choose."""
    protocol = {"protocol": 2} if int(redis.__version__.partition(".")[0]) >= 5 else {}
    return recipe(source, **_timeouts(), **protocol)()


def recipe(source: redis.Redis, **changes: object) -> Callable[[], redis.Redis]:
    """A picklable way to make another client for the same Redis."""
    pool = getattr(source, "connection_pool", None)
    if not isinstance(pool, redis.ConnectionPool):
        raise ConfigError(
            f"jobguard needs a Redis URL or a redis.Redis client, not a {type(source).__name__}. "
            f"Redis Cluster and asyncio clients are not supported. {urls.EXAMPLE}"
        )
    kwargs = _identity(internals.settings_of(source))
    kwargs.update(changes, connection_class=transfers.plain(internals.connection_class_of(source)))
    if sentinels := internals.sentinels_of(source):
        return partial(through_sentinel, sentinels.places, sentinels.master, sentinels.kwargs, kwargs)
    return partial(_directly, **kwargs)


def _directly(**kwargs: Any) -> redis.Redis:
    return redis.Redis(connection_pool=redis.ConnectionPool(**kwargs))


class _OnlyMaster(Sentinel):
    """Sentinels whose master has not been named. It is learned at the first use, since they may be away until then."""

    _name: str | None = None

    def discover_master(self, service_name: str) -> Any:
        self._name = self._name or self._only_name()
        return super().discover_master(self._name)

    def _only_name(self) -> str:
        faults = []
        for sentinel in self.sentinels:
            try:
                names = sorted(map(str, sentinel.sentinel_masters()))
            except (redis.ConnectionError, redis.TimeoutError, redis.ResponseError) as error:
                faults.append(str(error))
                continue
            if len(names) > 1:
                raise ConfigError(
                    f"The sentinels watch several masters ({', '.join(names)}), and a sentinel:// URL names none. "
                    f'A valid example is "redis+sentinel://:password@host1:26379,host2:26379/{names[0]}/0".'
                )
            if names:
                return names[0]
        raise MasterNotFoundError(" ".join(["No sentinel names a master.", *faults]))


def through_sentinel(
    places: list[tuple[str, int]], master: str, sentinel_kwargs: Mapping[str, object], kwargs: Mapping[str, Any]
) -> redis.Redis:
    """With an empty `master`, it is the only one that the sentinels watch."""
    quick = {**sentinel_kwargs, **_timeouts(), "socket_timeout": 1, "socket_connect_timeout": 1}
    kind = Sentinel if master else _OnlyMaster
    client: redis.Redis = kind(places, sentinel_kwargs=quick).master_for(master, **kwargs)
    return client


def from_url(url: str) -> redis.Redis:
    """A client to model ours on. It has none of our timeouts."""
    found = urls.parse(unquote(url))
    if found.sentinels:
        return through_sentinel(found.sentinels, found.master, {}, _identity(found.settings))
    return _directly(**_identity(found.settings))


def _identity(settings: Mapping[str, object]) -> dict[str, object]:
    """The settings that say where to connect and as whom."""
    return {name: value for name, value in settings.items() if name in _IDENTITY or name.startswith("ssl_")}


def disown(client: redis.Redis) -> None:
    """In a forked child, close our copies of the client's sockets, which stay as they are for the parent.

    A copy would keep a dead worker's blocking pop alive, and Redis would hand the next job to nobody. The client also
    gets new locks: each command takes some, so another thread may have held one at the fork.
    """
    internals.renew_locks(client)
    for inherited in internals.connections_of(client):
        try:
            inherited.disconnect()  # in another process than its maker's, this closes and doesn't shut down
        except Exception as error:
            log.debug("Could not close an inherited connection to Redis: %r", error)


def endpoint(client: redis.Redis) -> int | str:
    """The port that the client connects to, or its socket's path. Behind Sentinel it is the usual port."""
    kwargs = internals.settings_of(client)
    return str(kwargs["path"]) if kwargs.get("path") else int(str(kwargs.get("port") or 6379))


def address(client: redis.Redis) -> str:
    """Where the client connects, without its credentials."""
    kwargs = internals.settings_of(client)
    db = kwargs.get("db") or 0
    if sentinels := internals.sentinels_of(client):
        host, port = min(sentinels.places)  # not the first, since redis-py moves one that answers to the front
        return f"sentinel {host}:{port}/{sentinels.master or '*'}/{db}"
    if kwargs.get("path"):
        return f"{kwargs['path']} (db {db})"
    return f"{kwargs.get('host', 'localhost')}:{kwargs.get('port', 6379)}/{db}"
