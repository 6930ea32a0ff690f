"""A guarded task as the worker's main process sees it.

Where Celery would kill the pool's process and guess at the ending, this leaves the ending to the attempt.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from celery.exceptions import Reject, Retry, Terminated, WorkerLostError
from celery.worker.request import Request

from jobguard._model.states import Ending, State
from jobguard._model.text import sentence
from jobguard._process.ending.outcome import describe
from jobguard._queues.celery import envelope, events, internals, tracing
from jobguard._queues.celery.attempt import SHUTDOWN, LeftToLease
from jobguard._queues.celery.claims import Claim, revoke_request

log = logging.getLogger("jobguard")

if TYPE_CHECKING:
    _Base: Any = Request
else:
    _Base = object

_A_DAY = 86400


class GuardedRequest(_Base):  # type: ignore[misc]
    _claim: Claim | None = None
    time_limits: Any

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(message, *args, **kwargs)
        self._claim = getattr(message, "jobguard_claim", None)
        if self._claim is None:
            return
        # The guardian enforces the time limits. The pool's own are put off, or it would kill the pool's
        # process while that waits for Redis, say.
        hard, soft = self.time_limits
        pool_hard, pool_soft = message.jobguard_pool_limits
        limits = hard or self.task.time_limit or pool_hard, soft or self.task.soft_time_limit or pool_soft
        self.time_limits = tuple(limit and limit + _A_DAY for limit in limits)
        header = {**self._claim.header(), "time_limits": limits}
        (self.request_dict.get("headers") or self.request_dict)[envelope.CLAIM] = header
        self.on_success = self._freeing(self.on_success)  # type: ignore[has-type]

    def _freeing(self, on_success: Callable[..., Any]) -> Callable[..., Any]:
        # Celery's own subclass of this class replaces on_success, and doesn't call super.
        def call(result: Any, **kwargs: Any) -> Any:
            try:
                return on_success(result, **kwargs)
            finally:
                # Only with this setting can a task succeed that no attempt has run.
                if not result[0] and self.task.app.conf.worker_deduplicate_successful_tasks:
                    self._end(tracing.FOUND_STORED_RESULT, written=True)
                elif not result[0] and self._claim:
                    self._claim.free()

        return call

    def _end(self, if_unstarted: Ending | None, *, written: bool) -> None:
        if self._claim:
            self._claim.abandon(if_unstarted, written=written)
            self._claim.free()

    def on_accepted(self, *args: Any, **kwargs: Any) -> Any:
        if self._claim:
            self._claim.accepted = True
        return super().on_accepted(*args, **kwargs)

    def on_failure(self, exc_info: Any, *args: Any, **kwargs: Any) -> Any:
        if self._claim is None:
            return super().on_failure(exc_info, *args, **kwargs)
        error = exc_info.exception
        error = error.exc if type(error).__name__ == "ExceptionWithTraceback" else error
        if isinstance(error, WorkerLostError | Terminated | SystemExit):
            internals.unreserve(self)
            log.error(
                "The pool's process died under %s[%s]: %r. jobguard settles the job.",
                self.name,
                self.id,
                error,
            )
            message = f"The worker's process died before it could start the job: {sentence(describe(error))}"
            if SHUTDOWN.level:  # a service manager signals the pool's processes too
                self._claim.hand_back()
            else:
                self._claim.abandon(Ending(State.ABORTED, "worker-lost", message), written=False)
            return self._claim.free_when_ended(functools.partial(events.send_for_orphan, self.task, self.hostname))
        try:
            return super().on_failure(exc_info, *args, **kwargs)
        finally:  # all of this matters only if no attempt has started, as when a signal's handler raised the error
            is_requeued = isinstance(error, Reject) and error.requeue and self.task.acks_late
            if is_requeued or isinstance(error, LeftToLease):
                self._claim.hand_back()
                self._claim.free()
            else:
                self._end(None if isinstance(error, Retry) else tracing.set_up_failure(error), written=True)

    def on_timeout(self, soft: bool, timeout: float) -> Any:
        try:
            return super().on_timeout(soft, timeout)
        finally:
            if self._claim and not soft:
                self._end(Ending(State.TIMEOUT, "runtime", "The task's set-up never ended."), written=True)

    def terminate(self, pool: Any, signal: Any = None) -> None:
        if self._claim is None:
            super().terminate(pool, signal)
        else:
            self._claim.cancel(revoke_request(terminate=True, signal=signal))

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        """A lost broker connection is no reason to stop, and a cold shutdown reaches the job by its flag."""
        if self._claim is None:
            super().cancel(*args, **kwargs)

    def _announce_revoked(self, reason: str, terminated: bool, signum: Any, expired: bool) -> None:
        if self._claim is None:
            super()._announce_revoked(reason, terminated, signum, expired)
            return
        internals.unreserve(self)
        self._already_revoked = True
        if expired:
            when = "as it waited to run again" if self._claim.lease.stored.attempts else "before any worker started it"
            self._claim.abandon(Ending(State.TIMEOUT, "expired", f"The job expired {when}."), written=False)
        else:
            self._claim.cancel(revoke_request(terminate=False))
        self._claim.free()
