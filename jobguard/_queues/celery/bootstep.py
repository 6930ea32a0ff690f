"""Fitting jobguard into a Celery worker's main process: the slots, the gate and the settler."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any

import redis
from celery import bootsteps, signals

from jobguard._engine.settler import Settler
from jobguard._model.errors import ConfigError
from jobguard._model.settings import check_environment
from jobguard._process.plan import ShutdownFlag
from jobguard._queues.celery import control, cutting, events, internals, lookup, publishing, taking, task_options
from jobguard._queues.celery.aliasing import Aliasing
from jobguard._queues.celery.attempt import SHUTDOWN
from jobguard._queues.celery.claims import Claims
from jobguard._queues.celery.gate import Gate
from jobguard._queues.celery.realms import settled_by
from jobguard._queues.celery.reconnecting import Reconnecting
from jobguard._queues.celery.settling import CelerySettling
from jobguard._store import fitness

log = logging.getLogger("jobguard")

_QUIET_TURN = 1.0


def check_worker(consumer: Any) -> None:
    """Raise `ConfigError` if guarded tasks can't be supervised in this worker."""
    if getattr(consumer.pool, "is_green", False):
        raise ConfigError(
            "Guarded tasks can't run on the gevent or eventlet pool: the other tasks' greenlets would run "
            "on in each job's forked process. Use --pool prefork, threads or solo."
        )
    internals.check(consumer)
    task_options.check_settings(consumer.app)


class SlotStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of the worker itself. Celery makes all of those before it makes the pool."""

    def __init__(self, worker: internals.Worker, **kwargs: object) -> None:
        SHUTDOWN.reset()
        try:
            internals.check_before_pool(worker)
            if worker.task_events:  # `-E` leaves the setting alone, and a new interpreter has only that to go by
                worker.app.conf.worker_send_task_events = True
            check_environment()
            self._cutter = None if lookup.runs_unguarded(worker.app) else cutting.install(worker, SHUTDOWN)
        except ConfigError as error:
            raise SystemExit(f"jobguard: {error}") from None
        if self._cutter:
            internals.after_own_commands(self._cutter.note_change)
            signals.celeryd_after_setup.connect(self._after_set_up, weak=False, dispatch_uid="jobguard")
            signals.worker_ready.connect(self._on_ready, weak=False, dispatch_uid="jobguard")
        super().__init__(worker, **kwargs)

    def create(self, worker: internals.Worker) -> None:
        """It has no service to start: the consumer's step, which never returns, may be started before it."""

    def _after_set_up(self, **_: object) -> None:
        assert self._cutter
        self._cutter.on_worker_start()

    def _on_ready(self, **_: object) -> None:
        assert self._cutter
        self._cutter.on_worker_ready()


class GuardStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """A step of the worker's consumer, which is started anew with each connection to the broker."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: Any) -> None:
        if lookup.runs_unguarded(consumer.app):
            log.warning("The broker is in memory and there is no Redis, so guarded tasks run with no limit or record.")
            self.enabled = False
            return
        try:
            check_worker(consumer)
            lookup.store_in_worker.cache_clear()  # a test may start several workers in one process
            store = lookup.store_in_worker(consumer.app)
            fitness.check(store)
            self._claims, settling = Claims(store, consumer.hostname), CelerySettling(consumer.app, store)
            self._settler = Settler(store, settling, realms=self._settled, placer=self._claims.placer)
            self._aliasing = Aliasing(consumer.app, store, self._claims.rooms.occupied_realms)
        except ConfigError as error:
            raise SystemExit(f"jobguard: {error}") from None
        self._consumer = consumer
        self._claims.on_change = self._wake
        self._gate: Gate | None = None
        self._timer: Any = None
        self._started = False
        self._turn_is_queued = False
        self._extra_turn: Any = None
        self._extra_turn_at = math.inf
        self._guarded: dict[str, internals.Strategy] = {}
        self._with_backlog: set[str] = set()
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        consumer.update_strategies = functools.partial(self._update_strategies, consumer.update_strategies)
        if consumer.conninfo.transport.driver_type == "redis":
            # Celery takes a Redis that is full, read-only or failing over for a fatal error. Now it reconnects.
            consumer.connection_errors = (*consumer.connection_errors, redis.ResponseError)
        consumer.on_unknown_task = functools.partial(self._on_unknown_task, consumer.on_unknown_task)
        control.hear_revokes(self._claims)
        control.hear_shutdowns(consumer.controller)
        super().__init__(consumer, **kwargs)

    def _settled(self) -> tuple[str, ...]:
        app = self._consumer.app
        return settled_by(app, list(app.amqp.queues.consume_from))

    def _update_strategies(self, update: Callable[[], None]) -> None:
        consumer = self._consumer
        # A strategy keeps the handler that it finds, and Celery's deferred paths look it up each time.
        to_pool = consumer.on_task_request = getattr(consumer.on_task_request, "to_pool", consumer.on_task_request)
        update()

        def hand_on(request: Any) -> None:
            if self._gate:
                self._gate.hand_on(request, to_pool)

        hand_on.to_pool = to_pool  # type: ignore[attr-defined]
        consumer.on_task_request = hand_on
        for name, strategy in consumer.strategies.items():
            guarded = name in publishing.apps_by_task and hasattr(
                type(consumer.app.tasks[name]).__call__, publishing.SUPERVISES
            )
            if guarded:
                self._guarded[name] = strategy
            consumer.strategies[name] = functools.partial(self._receive, consumer.app.tasks[name], guarded, strategy)

    def _on_unknown_task(self, stock: Callable[..., None], body: Any, message: Any, error: Exception) -> None:
        stock(body, message, error)
        self._claims.note_unknown(message)

    def _receive(self, *arguments: Any) -> None:
        assert self._gate
        events.follow(self._consumer)
        self._aliasing.hear(arguments[3])
        self._gate.receive(*arguments)
        self._plan_next_turn()

    def start(self, consumer: Any) -> None:
        # kombu 5.3 stops polling for good if a connection that it left over is collected once polling has begun.
        gc.collect()
        taking.take_safely(consumer.task_consumer)
        self._gate = Gate(consumer, self._claims, self._guarded)
        self._turn_is_queued, self._extra_turn_at = False, math.inf
        self._timer = consumer.timer.call_repeatedly(_QUIET_TURN, self._on_timer)
        if not self._started:
            self._started = True
            self._reconnecting = Reconnecting(consumer)
            self._claims.start()
            self._claims.placer.start()
            self._aliasing.start()
            self._settler.start()

    def register_with_event_loop(self, consumer: Any, hub: Any) -> None:
        hub.add_reader(self._wakeup, self._on_wakeup)
        self._reconnecting.read_on()

    def _wake(self) -> None:
        """Have the gate take a turn in the worker's loop. Any thread may call this."""
        if self._consumer.hub:
            with contextlib.suppress(BlockingIOError):
                os.write(self._waker, b".")
        elif not self._turn_is_queued:
            self._turn_is_queued = True
            self._consumer.call_soon(self._turn)

    def _on_wakeup(self) -> None:
        os.read(self._wakeup, 4096)
        self._turn()

    def _turn(self) -> None:
        self._turn_is_queued = False
        if self._gate:
            self._gate.turn()
            self._plan_next_turn()

    def _plan_next_turn(self) -> None:
        assert self._gate
        now = time.monotonic()
        moment = max(self._gate.next_turn(), now)
        if moment < min(self._extra_turn_at, now + _QUIET_TURN) and self._extra_turn_at > now:
            if self._extra_turn:
                self._extra_turn.cancel()
            self._extra_turn_at = moment
            self._extra_turn = self._consumer.timer.call_after(moment - now, self._on_extra_timer)

    def _on_extra_timer(self) -> None:
        self._extra_turn, self._extra_turn_at = None, math.inf
        self._on_timer()

    def _on_timer(self) -> None:
        events.follow(self._consumer)
        if self._consumer.hub:
            self._turn()
        else:  # the timer has a thread of its own
            self._wake()

    def stop(self, consumer: Any) -> None:
        for timer in filter(None, (self._timer, self._extra_turn)):
            timer.cancel()
        if self._gate:
            # The broker takes back by itself what can't be given back over a broken connection.
            try:
                self._gate.close()
                if SHUTDOWN.level:
                    self._claims.placer.leaving = self._with_backlog = self._gate.parking.rooms_with_backlog()
            except Exception as error:
                log.debug("Could not give the waiting messages back to the broker: %r", error)

    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)
        if self._started:
            if internals.pool_kind(consumer.controller) == internals.Pool.THREADS:
                # Celery 5.3's cold shutdown doesn't wait for threads, whose endings still have hooks to run.
                deadline = time.monotonic() + ShutdownFlag.COLD_GRACE + 5
                while self._claims.held and time.monotonic() < deadline:
                    time.sleep(0.05)
            if cutter := cutting.current():
                cutter.close()
            self._claims.flush(patience=3)
            self._settler.stop(rooms_with_backlog=self._with_backlog)
            self._aliasing.stop()
