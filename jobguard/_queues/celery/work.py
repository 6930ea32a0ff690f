"""A Celery task's function as it runs in the job's process, and what its result means to Celery."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from types import FrameType

from celery import states
from celery.app.task import Context
from celery.canvas import Signature
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded
from celery.result import result_from_tuple
from kombu import serialization

from jobguard._engine.closing import Grant
from jobguard._model.dispositions import Asked, Interpretation
from jobguard._model.states import Ending, State
from jobguard._model.text import one_line
from jobguard._model.units import format_duration
from jobguard._process.ending.outcome import describe
from jobguard._process.messages import Outcome
from jobguard._process.plan import Work
from jobguard._process.starting import running
from jobguard._queues.celery import envelope, internals, publishing, realms, streams
from jobguard._queues.celery.internals import App, Keywords, Task
from jobguard._queues.celery.publishing import RunningHere
from jobguard._queues.celery.spawning import Origin
from jobguard._store.store import Store

SOFT_LIMIT_SIGNAL = signal.SIGUSR1
FOLLOWERS = ("chain", "callbacks", "errbacks", "chord")
RETURNED_AT = "returned_at"
"""The note by which a settler tells this attempt's stored result from an earlier run's."""


def result_serializer(task: Task) -> str:
    return str(getattr(task.backend, "serializer", None) or task.app.conf.result_serializer)


def ignores_result(task: Task, request: Context) -> bool:
    for_this_job = vars(request).get("ignore_result")
    return bool(task.ignore_result if for_this_job is None else for_this_job)


def stores_errors(task: Task, request: Context) -> bool:
    return not ignores_result(task, request) or bool(task.store_errors_even_if_ignored)


def _stores_result(task: Task, request: Context) -> bool:
    return not ignores_result(task, request) and type(task.app.backend).__name__ != "DisabledBackend"


def needs_result(task: Task, request: Context) -> bool:
    return bool(_stores_result(task, request) or request.callbacks or request.chain or request.chord)


def hide_our_headers(request: Context) -> None:
    vars(request).pop(envelope.CLAIM, None)
    headers = request.headers or {}
    for name in (envelope.CLAIM, envelope.KEY, envelope.FOLLOWS, envelope.SENT, realms.HEADER):
        headers.pop(name, None)
    request.headers = headers or None


class TaskWork(Work):
    instructions = (Retry, Reject, Ignore)

    def __init__(self, grant: Grant, soft_limit: float | None) -> None:
        self.grant, self.soft_limit = grant, soft_limit
        self.task: Task = None
        self.request: Context = None
        self.call: Callable[[], object] = lambda: None
        self.here: RunningHere | None = None
        self.refusal: Exception | None = None
        """Why Celery can't store the result."""
        self._soft_limit_struck = False
        self._followers: list[str] = []

    def enter(self, task: Task, request: Context, store: Store) -> None:
        self.task, self.request = task, request
        self.here = RunningHere(self.grant.job_id, store, self.grant.follows, request.retries)
        self._followers = [name for name in FOLLOWERS if getattr(request, name)]

    def install_handlers(self) -> None:
        signal.signal(SOFT_LIMIT_SIGNAL, self._on_soft_limit)

    def _on_soft_limit(self, signum: int, frame: FrameType | None) -> None:
        if (job := running.current()) and job.in_function:
            self._soft_limit_struck = True
            raise SoftTimeLimitExceeded

    def prepare(self, *, spawned: bool) -> None:
        publishing.running = self.here
        streams.install()
        _make_importable(type(self.task).__module__)

    def run(self) -> object:
        return self.call()

    def interpret(self, value: object, error: BaseException | None) -> Interpretation:
        if self.here is None:  # a spawned job that ended while it loaded
            return self._as_instruction(error, sent=None) or Interpretation()
        meaning = self._as_instruction(error, self.here.continued)
        meaning = meaning or (self._as_result(value) if error is None else Interpretation())
        notes: dict[str, object] = {RETURNED_AT: datetime.now(timezone.utc).isoformat()}
        # A task cuts its chain short by clearing these, and a settler must not resume it.
        if cleared := [name for name in self._followers if not getattr(self.request, name)]:
            notes["cleared"] = cleared
        return replace(meaning, settler_notes=notes)

    def _as_instruction(self, error: BaseException | None, sent: str | None) -> Interpretation | None:
        def ended(state: State, reason: str, message: str, asked: Asked = Asked.NOTHING) -> Interpretation:
            return Interpretation(Ending(state, reason, message), asked)

        if sent == "replacement" and isinstance(error, Ignore):
            return ended(State.SUCCEEDED, "replaced", "The task replaced itself with a guarded one.", Asked.SENT)
        if sent or isinstance(error, Retry):
            why = f" ({one_line(error, 300)})" if isinstance(error, Retry) else ""
            asked = Asked.SENT if sent else Asked.NOTHING
            meaning = ended(State.FAILED, "retry", f"The task asked for a retry{why}.", asked)
            return replace(meaning, after_error=isinstance(error, Retry) and bool(error.exc or error.excs))
        if isinstance(error, Reject):
            asked = Asked.RESEND if error.requeue and self.task.acks_late else Asked.SILENCE
            return ended(
                State.FAILED, "rejected", f"The task rejected its message ({one_line(error.reason, 300)}).", asked
            )
        if isinstance(error, Ignore):
            state = State.FAILED if self.here and self.here.last_state in states.PROPAGATE_STATES else State.SUCCEEDED
            message = "The task raised Ignore, so Celery's record is as the task left it."
            return ended(state, "ignored", message, Asked.SILENCE)
        if isinstance(error, SoftTimeLimitExceeded) and self._soft_limit_struck and self.soft_limit:
            return ended(
                State.TIMEOUT, "runtime", f"Ran past Celery's soft_time_limit of {format_duration(self.soft_limit)}."
            )
        return None

    def _as_result(self, value: object) -> Interpretation:
        """A result that Celery is going to refuse must not be recorded as a success first."""
        task = self.task
        try:
            stored = task.backend.prepare_value(value) if needs_result(task, self.request) else None
            _, _, data = serialization.dumps(stored, result_serializer(task))
        except Exception as error:
            if self._is_refused(value):
                self.refusal = error
                message = f"The job's result can't be stored by Celery ({describe(error)})."
                return Interpretation(Ending(State.FAILED, "bad-result", message))
            if value is None or self._is_stored() or not all(step.immutable for step in self._next_steps()):
                return Interpretation()  # it goes on in another encoding, and a settler gets no copy
            return self._as_result(None)  # nothing takes it, so a settler can send the next steps with this
        return Interpretation(result=data.encode() if isinstance(data, str) else data)

    def _is_stored(self) -> bool:
        return bool(_stores_result(self.task, self.request) or self.request.chord)

    def _next_steps(self) -> list[Signature]:
        request = self.request
        return [self.task.app.signature(one) for one in (*(request.callbacks or ()), *(request.chain or ())[-1:])]

    def _is_refused(self, value: object) -> bool:
        """For a value that the result serializer can't take. A next step is sent it with that step's own serializer."""
        task = self.task
        if result_serializer(task) in {_serializer_of(task.app, step) for step in self._next_steps()}:
            return True
        if not self._is_stored():
            return False
        try:
            return not (internals.pickles_results(task.backend) and pickle.dumps(value))
        except Exception:
            return True


def _serializer_of(app: App, step: Signature) -> str | None:
    """That with which the step is sent the result. None unless that is certain, as it isn't for a group or a chain."""
    if step.immutable or step.subtask_type:
        return None
    serializer: str | None = step.options.get("serializer") or getattr(app.tasks.get(step.task), "serializer", None)
    return serializer


class FunctionWork(TaskWork):
    """The task's function alone. The tracer is in the pool, which is sent what the function has changed."""

    def __init__(
        self, task: Task, call: Callable[[], object], store: Store, grant: Grant, soft_limit: float | None
    ) -> None:
        super().__init__(grant, soft_limit)
        self.enter(task, task.request, store)
        self.call, self._store = call, store
        self._retry_signature: Keywords | None = None
        self._spawned_as: tuple[Origin, str | None, bytes] | None = None

    def __getstate__(self) -> Keywords:
        fields = pickle.dumps(internals.request_fields(self.request))  # an argument's class may need the app loaded
        spawned_as = Origin.of([self.task]), self.request.hostname, fields
        return {**vars(self), "task": None, "request": None, "call": None, "here": None, "_spawned_as": spawned_as}

    def prepare(self, *, spawned: bool) -> None:
        if self._spawned_as:
            origin, hostname, fields = self._spawned_as
            app = origin.load(hostname)
            internals.send_process_init(None)
            self.enter(app.tasks[origin.task_name], Context(pickle.loads(fields)), self._store)
            internals.make_current(self.task, self.request)
            self.call = lambda: self.task(*self.request.args, **self.request.kwargs)
        super().prepare(spawned=spawned)

    def run(self) -> object:
        try:
            return self.call()
        except Retry as retry:
            self._retry_signature = retry.sig and dict(retry.sig)  # which pickling a Retry drops
            raise

    def stand_in(self, result: object, error: Exception) -> object:
        if not needs_result(self.task, self.request):
            return None
        # JSON takes some things that pickle doesn't, such as a defaultdict with a lambda.
        content_type, encoding, data = serialization.dumps(result, result_serializer(self.task))
        return serialization.loads(data, content_type, encoding, accept=[content_type])

    def reply(self) -> Mapping[str, object]:
        children = [result.as_tuple() for result in self.request.children] if self.request else []
        return {"retry_signature": self._retry_signature, "children": children, "refusal": self.refusal}

    def restore(self, outcome: Outcome) -> BaseException | None:
        """In the pool: make the request as the job's process has left it. Returns the exception to go by."""
        request, app = self.request, self.task.app
        error = outcome.reply.get("refusal") if outcome.error is None else outcome.error
        request.children.extend(result_from_tuple(result, app) for result in outcome.reply.get("children") or ())
        request.update(dict.fromkeys(outcome.interpretation.settler_notes.get("cleared", ())))
        if isinstance(error, Retry) and (signature := outcome.reply.get("retry_signature")):
            error.sig = app.signature(signature)
        return error


def _make_importable(module_name: str) -> None:
    """`celery -A` has the current folder on the path only while it imports, and a spawned helper imports again."""
    top = sys.modules.get(module_name.partition(".")[0])
    places = [*getattr(top, "__path__", ()), getattr(top, "__file__", None)]
    if top and top.__name__ != "__main__" and places[0] and (folder := os.path.dirname(places[0])) not in sys.path:
        sys.path.append(folder)
