"""Hearing of Celery's revokes and shutdowns. The worker's bootstep fits these into its main process, once."""

from __future__ import annotations

import functools
from typing import Any

from celery import signals
from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from jobguard._process.plan import ShutdownFlag
from jobguard._queues.celery.attempt import SHUTDOWN
from jobguard._queues.celery.claims import Claims, revoke_request


def hear_revokes(claims: Claims) -> None:
    """Have Celery's `revoke` command cancel the guarded jobs that it names."""
    stock = getattr(Panel.data["revoke"], "__wrapped__", Panel.data["revoke"])

    @functools.wraps(stock)
    def revoke(state: Any, task_id: Any, terminate: bool = False, signal: Any = None, **kwargs: Any) -> Any:
        request = revoke_request(terminate=terminate, signal=signal)
        for job_id in maybe_list(task_id) or ():
            # As in Celery, a task that is running is stopped only with `terminate`.
            claims.cancel(str(job_id), request, only_waiting=not terminate)
        return stock(state, task_id, terminate, signal, **kwargs)

    Panel.data["revoke"] = revoke


def hear_shutdowns(controller: Any) -> None:
    """Raise the flag that guardians watch, however the worker comes to shut down."""
    signals.worker_shutting_down.connect(_on_shutting_down, weak=False, dispatch_uid="jobguard")
    if wait := getattr(controller, "wait_for_soft_shutdown", None):
        # Celery sends its signal only after a cold shutdown's wait, and after stopping the pool.
        def wait_for_soft_shutdown() -> None:
            SHUTDOWN.raise_to(ShutdownFlag.WARM)
            wait()
            SHUTDOWN.raise_to(ShutdownFlag.COLD)

        controller.wait_for_soft_shutdown = wait_for_soft_shutdown
    close = controller.signal_consumer_close

    def signal_consumer_close() -> None:
        # The `shutdown` command comes by no signal. A worker that is going down because of an error
        # waits for its jobs, and that is no reason to stop them.
        if not controller.exitcode:
            SHUTDOWN.raise_to(ShutdownFlag.WARM)
        close()

    controller.signal_consumer_close = signal_consumer_close


def _on_shutting_down(how: str = "Warm", **_: Any) -> None:
    SHUTDOWN.raise_to(ShutdownFlag.COLD if how == "Cold" else ShutdownFlag.WARM)
