"""`jobguard watch`: a settler that needs no worker."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable, Sequence

import click

from jobguard._cli.apps import import_from_current_folder, is_installed, load_app
from jobguard._cli.common import redis_option, rq_url_option
from jobguard._engine import lookup
from jobguard._engine.functions import configure
from jobguard._engine.settler import Settler
from jobguard._engine.steps import Settling
from jobguard._model.errors import ConfigError, StoreUnavailable
from jobguard._model.records import JobRecord
from jobguard._model.settings import check_environment
from jobguard._store import connection, fitness, outages
from jobguard._store.store import Step, Store, store_for

log = logging.getLogger("jobguard")

_CHECK_EVERY = 2.0


class _Everything:
    """All that can be settled in one store. With no queue at all, lost workers are still found and notified."""

    def __init__(self) -> None:
        self.parts: list[Settling] = []
        self.names: list[str] = []
        self._realms: list[Callable[[], Sequence[str]]] = []
        self.on_start: list[Callable[[], None]] = []

    def add(self, name: str, part: Settling, realms: Callable[[], Sequence[str]] = tuple) -> None:
        self._realms.append(realms)
        self.names.append(name)
        self.parts.append(part)

    def realms(self) -> list[str]:
        return [realm for realms in self._realms for realm in realms()]

    def scopes(self) -> list[str]:
        return sorted({scope for part in self.parts for scope in part.scopes()})

    def patrol(self) -> None:
        for part in self.parts:
            part.patrol()

    def _part(self, step: Step) -> Settling:
        realm = step.stored.realm
        parts = (part for part, realms in zip(self.parts, self._realms, strict=True) if not realm or realm in realms())
        return next(part for part in parts if step.stored.scope in part.scopes())

    def is_light(self, step: Step) -> bool:
        return self._part(step).is_light(step)

    def write(self, step: Step) -> None:
        self._part(step).write(step)

    def publish(self, step: Step) -> None:
        self._part(step).publish(step)

    def hook(self, step: Step) -> Callable[[JobRecord], object] | None:
        return self._part(step).hook(step)


@click.command()
@click.option("--app", "-A", "apps", metavar="APP", multiple=True, help="A Celery app to settle for. Repeatable.")
@click.option("--adopt", metavar="REALM", multiple=True, help="Settle this realm's jobs as the app's. Repeatable.")
@rq_url_option
@redis_option
def watch(apps: tuple[str, ...], adopt: tuple[str, ...], rq_url: str | None, redis_url: str | None) -> None:
    """Settle the jobs of lost workers, and run their hooks.

    It finds workers that are gone, writes their jobs' endings to Celery's or RQ's own record, sends
    retries, runs `on_end` and sends notifications. Guarded workers do all this too, so it is needed
    beside stock RQ workers, and where no worker may be left alive. Run it where the jobs' code can be
    imported. Any number may run at once. SIGTERM or Ctrl-C stops it.

    \b
    Example:
      jobguard watch                  every RQ queue
      jobguard watch -A myproject     and a Celery app
    """
    check_environment()
    if adopt and len(set(apps)) != 1:
        raise ConfigError("--adopt needs exactly one -A, for the app that is to settle those jobs.")
    configure(redis_url)  # so that hooks which call jobguard reach the same Redis
    import_from_current_folder()
    watched = _gather(apps, adopt, rq_url)
    for store in watched:
        _ping(store)

    received: list[int] = []
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda signum, frame: received.append(signum))
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)  # the app may have set logging up already
    for store in watched:
        fitness.check(store)
    settlers = [Settler(store, everything, realms=everything.realms) for store, everything in watched.items()]
    for settler, (store, everything) in zip(settlers, watched.items(), strict=True):
        log.info("Watching Redis at %s for %s.", store.address, " and ".join(everything.names) or "lost workers")
        for start in everything.on_start:
            start()
        settler.start()
    _report_outages(list(watched), until=lambda: bool(received))
    log.info("Stopping on %s.", signal.Signals(received[0]).name)
    for settler in settlers:
        settler.stop()


def _gather(apps: tuple[str, ...], adopt: tuple[str, ...], rq_url: str | None) -> dict[Store, _Everything]:
    watched: dict[Store, _Everything] = {}
    for name in dict.fromkeys(apps):
        app = load_app(name)
        from jobguard._queues.celery.aliasing import Aliasing
        from jobguard._queues.celery.lookup import store_of
        from jobguard._queues.celery.settling import CelerySettling

        store = store_of(app)
        settling = CelerySettling(app, store)
        if not settling.scopes():
            raise ConfigError(f"The Celery app {name!r} has no guarded task. Declare one with base=GuardedTask.")
        everything = watched.setdefault(store, _Everything())
        everything.add(f"the Celery app {name}", settling, _realms_of(app, adopt))
        everything.on_start.append(Aliasing(app, store).start)
    if not watched:
        watched[store_for(lookup.find_redis())] = _Everything()
    if is_installed("rq"):
        from jobguard._queues.rq.settling import RqSettling

        if rq_url:
            _ping(store_for(rq_url))
        for store, everything in watched.items():
            # A client of its own, which only the forked steps use, so that no lock of it is held at a fork.
            everything.add("every RQ queue", RqSettling(store, connection.connect(rq_url or store.redis)))
    elif rq_url:
        raise ConfigError("--rq-url was given, and RQ is not installed. Install jobguard's `rq` extra.")
    return watched


def _realms_of(app: object, adopted: Sequence[str]) -> Callable[[], Sequence[str]]:
    from jobguard._queues.celery.realms import settled_by

    return lambda: (*settled_by(app), *adopted)


def _ping(store: Store) -> None:
    with outages.reaching(store.redis):
        store.redis.ping()


def _report_outages(stores: list[Store], *, until: Callable[[], bool]) -> None:
    """A settler waits out an outage in silence, which here would look like health."""
    away: set[Store] = set()
    checked_at = time.monotonic()
    while not until():
        time.sleep(0.1)
        if time.monotonic() - checked_at < _CHECK_EVERY:
            continue
        for store in stores:
            try:
                _ping(store)
            except StoreUnavailable as error:
                if store not in away:
                    log.warning("%s Waiting for it.", error)
                away.add(store)
            else:
                if store in away:
                    log.info("Redis at %s is back.", store.address)
                away.discard(store)
        checked_at = time.monotonic()
