"""Choosing the moment at which a pool's process is copied, to be the guardian that jobs' processes are forked from.

Jobs should inherit what the worker has loaded, such as a model, and nothing that a fork breaks. So the copy is cut
after `worker_process_init` if that left nothing of the kind, and otherwise before it. A plain task may load more, so
the next guarded job cuts another, if that is still safe.

All of this runs where Celery runs tasks: in each process of the prefork pool, or else in the worker's main process.
"""

from __future__ import annotations

import logging
import mmap
import os
import threading
import time
from collections.abc import Callable

from celery import signals

from jobguard._engine import in_slot
from jobguard._model.errors import ConfigError
from jobguard._process.plan import ShutdownFlag, Terms
from jobguard._process.slots import Slots
from jobguard._process.starting import forking, holdings
from jobguard._process.starting.holdings import Holdings
from jobguard._queues.celery import internals, lookup, process_init
from jobguard._queues.celery.internals import Pool, Worker
from jobguard._queues.celery.process_init import REMEDY
from jobguard._queues.celery.role import WorkerProcess
from jobguard._queues.celery.settling import CelerySettling

log = logging.getLogger("jobguard")

_PLAIN_TASKS_LAST_STEPS = 0.2  # a chain's next step can come before the task that sent it is quite over
_UID = "jobguard-cutting"

_cutter: Cutter | None = None


def current() -> Cutter | None:
    """None in any process but the one that it was made for, such as a job's."""
    return _cutter if _cutter and _cutter.pid == os.getpid() else None


def install(worker: Worker, shutdown: ShutdownFlag) -> Cutter | None:
    """In the main process, before the pool is made. None for a worker whose jobs can't have slots."""
    global _cutter
    pool = internals.pool_kind(worker)
    # A worker in a thread, as in Celery's test fixture, shares its memory with a program that goes on changing it.
    if pool is None or threading.current_thread() is not threading.main_thread():
        return None
    cutter = _cutter = Cutter(worker, pool, shutdown)
    internals.wrap_process_init(cutter.around_init)
    signals.task_prerun.connect(_before_task, weak=False, dispatch_uid=_UID)
    internals.move_receiver(signals.task_prerun, _UID, to_front=True)
    signals.task_postrun.connect(_after_task, weak=False, dispatch_uid=_UID)
    signals.worker_process_shutdown.connect(_on_process_shutdown, weak=False, dispatch_uid=_UID)
    return cutter


def _before_task(**_: object) -> None:
    if cutter := current():
        cutter.before_task()
        internals.move_receiver(signals.task_postrun, _UID, to_front=False)  # others may have been connected since


def _after_task(**_: object) -> None:
    if cutter := current():
        cutter.after_task()


def _on_process_shutdown(**_: object) -> None:
    if cutter := current():
        cutter.close()


class Cutter:
    _slots: Slots
    _at_birth: Holdings

    def __init__(self, worker: Worker, pool: Pool, shutdown: ShutdownFlag) -> None:
        self._worker, self._app, self._pool, self._shutdown = worker, worker.app, pool, shutdown
        self.pid: int | None = None
        self.start_up_timeout = Terms.start_up_timeout
        kibibytes = worker.max_memory_per_child if pool == Pool.PREFORK else None
        self.largest_kept = int(kibibytes) << 10 if kibibytes else None
        self._sender: object = worker.hostname
        self._init_uses_gpu = mmap.mmap(-1, 1)  # shared by all of the pool's processes
        self._postponed_init: Callable[[], object] | None = None
        self._has_run_init = False
        self.init_has_worked = False
        self._choice: tuple[str, int] | None = None
        """How jobs get their set-up, and the log's level for that. It is said with the first job that it holds for."""
        self._spawn_for: str | None = None
        self._from_imports: str | None = None
        """Something that a fork breaks, and that was there before any guardian could be cut."""
        self._is_spoilt = False
        """The process holds for good something that a fork breaks."""
        self._has_changed = False
        self._running = 0
        self._lock = threading.Condition()
        self._said: set[str] = set()
        self._brokers = lookup.note_servers(self._app)

    def _adopt(self) -> None:
        """Begin in this process, which has run nothing of the application's since the imports."""
        self.pid, self._at_birth = os.getpid(), Holdings.now()
        if self._pool != Pool.PREFORK:
            self._survey_imports()
        self._spawn_for = "CUDA, JAX or TensorFlow running" if self._at_birth.needs_spawn else self._from_imports
        if self._spawn_for:
            text = f"Each job's process is a new interpreter, since the imports left {self._spawn_for}. {REMEDY}"
            self._choice = text, logging.INFO
        store = lookup.store_in_worker(self._app)
        self._slots = in_slot.make_slots(
            self._worker.concurrency if self._pool == Pool.THREADS else 1,
            store,
            role=self._role_as_it_is,
            settling=lambda: CelerySettling(self._app, store),
            shutdown=self._shutdown,
        )

    def _survey_imports(self) -> None:
        self._from_imports = process_init.left_by_imports(
            self._is_celerys,
            self._brokers,
            is_prefork=self._pool == Pool.PREFORK,
            concurrency=internals.most_processes(self._worker),
        )

    def _role(self, *, spawn: bool = False) -> WorkerProcess:
        return WorkerProcess(
            self._app,
            self._worker,
            self._sender,
            runs_init=not self._has_run_init,
            spawn=spawn or bool(self._spawn_for),
            is_whole_worker=self._pool != Pool.PREFORK or bool(self._spawn_for),
        )

    def _role_as_it_is(self) -> WorkerProcess:
        """For a guardian that has to be forked now, because the last one was killed."""
        return self._role(spawn=bool(self._is_spoilt or self._running or self._hazard()))

    def _hazard(self) -> str | None:
        return holdings.hazard(self._at_birth, self._is_celerys, self._brokers)

    def _is_celerys(self, thread: threading.Thread) -> bool:
        return internals.is_workers_own_thread(self._worker, thread)

    def _say(self, text: str, level: int = logging.INFO) -> None:
        if text not in self._said:
            self._said.add(text)
            log.log(level, text)

    def around_init(self, sender: object, send: Callable[[], process_init.Responses]) -> object:
        """In the place of `worker_process_init`, which the prefork and solo pools send."""
        if self.pid is not None:  # someone else is sending it, perhaps in a job's process
            return send()
        if self._pool == Pool.PREFORK:  # a process that replaces another is forked while our threads log and import
            forking.unlock_streams()
            forking.abandon_imports()
        self._sender = sender
        self._adopt()
        self._slots.cut(self._role())
        if self._init_uses_gpu[0]:
            self._postponed_init, self._is_spoilt = send, True
            return []
        began = time.monotonic()
        responses, survey = process_init.send_and_survey(send, self._at_birth, self._is_celerys)
        self._has_run_init = True
        self.init_has_worked = not any(isinstance(response, Exception) for _, response in responses)
        if self._spawn_for or not internals.has_receivers(signals.worker_process_init):
            return responses
        self.start_up_timeout = 10 * (time.monotonic() - began)
        self._is_spoilt = bool(survey.hazard)
        if survey.is_inherited:
            self._slots.cut(self._role())
        level = logging.WARNING if survey.is_inherited and survey.hazard else logging.INFO
        self._choice = " ".join(filter(None, (str(survey), survey.remedy))), level
        if self._pool == Pool.PREFORK and survey.uses_gpu:
            self._say(*self._choice)
            self._give_up_gpu()
        return responses

    def _give_up_gpu(self) -> None:
        """Only an exit frees what CUDA holds. Celery then starts another process, which waits for a plain task."""
        self._init_uses_gpu[0] = 1
        log.info("Replacing this process of the pool, so that it holds no GPU memory until a plain task needs that.")
        internals.recycle_pool_process(self._sender)

    def on_worker_start(self) -> None:
        """In the main process, once the worker has been set up."""
        if self._pool == Pool.PREFORK:  # the pool's processes are about to be forked, and won't see these threads
            self._survey_imports()
        elif self._pool == Pool.THREADS:
            self._adopt()
            self._slots.cut(self._role())
            if internals.has_receivers(signals.worker_process_init):
                self._choice = self._choice or (f"{process_init.ON_THREADS} {REMEDY}", logging.INFO)

    def on_worker_ready(self) -> None:
        internals.excuse_early_exits(self._worker, lambda: bool(self._init_uses_gpu[0]))
        self.note_change()

    def note_change(self) -> None:
        """Code of the application's has run in the main process, which on prefork no job is a copy of."""
        self._has_changed = self._pool != Pool.PREFORK

    def before_task(self) -> None:
        """A task is about to run in this process, and not in a slot. Its signals' handlers count as part of it."""
        with self._lock:  # so it waits for a cut that is under way
            self._running += 1
        if send := self._postponed_init:
            self._postponed_init, self._has_run_init = None, True
            send()

    def after_task(self) -> None:
        with self._lock:
            self._running, self._has_changed = self._running - 1, True
            self._lock.notify_all()

    def serves_from_memory(self) -> bool:
        serves = holdings.serves_from_memory(self._is_celerys, self._at_birth if self._pool == Pool.PREFORK else None)
        if serves:
            self._say(in_slot.SERVES_FROM_MEMORY, logging.WARNING)
        return serves

    def can_run(self, start_method: str) -> bool:
        """Whether a slot can give the job the kind of process that it needs. If not, the split says what's wrong."""
        if start_method == "fork":
            return not self._spawn_for
        try:
            if self._spawn_for or start_method == "spawn":
                self._role().__getstate__()
        except ConfigError:
            return False
        return True

    def slots_for(self, kind: object) -> Slots:
        """The slots, with the worker copied anew if it has changed. A process that is kept for this job comes first."""
        if self._slots.has_kept(kind):
            return self._slots
        with self._lock:
            # The survey may fork, which hangs in OpenBLAS while a plain task is using that.
            if self._from_imports and self._pool != Pool.PREFORK and not (self._at_birth.needs_spawn or self._running):
                self._survey_imports_again()
            if self._choice:
                self._say(*self._choice)
            if not self._is_spoilt and not self._spawn_for:
                self._catch_up()
        return self._slots

    def _survey_imports_again(self) -> None:
        """A thread that only had something to download must not cost every job its imports."""
        self._survey_imports()
        if not self._from_imports:
            self._spawn_for, self._choice, self._has_changed = None, None, True

    def _catch_up(self) -> None:
        if not self._lock.wait_for(lambda: not self._running, _PLAIN_TASKS_LAST_STEPS):
            if self._has_changed:  # that task may hold a lock, which no fork would ever see released
                self._say("While a plain task is running, jobs don't inherit what the latest plain tasks have left.")
            return
        # A server's thread has been there from the start, and may have changed anything.
        if self._has_changed or (self._pool != Pool.PREFORK and holdings.any_thread(self._is_celerys)):
            self._has_changed = False
            if hazard := self._hazard():
                self._say(f"Jobs don't inherit what has run in the worker since it started, which left {hazard}.")
            else:
                self._cut_again()

    def _cut_again(self) -> None:
        log.debug("Copying the worker anew, so that jobs inherit what has run in it.")
        try:
            self._slots.cut(self._role())
        except OSError as error:  # the job has its lease, and ends as not started if the next fork fails too
            log.warning("Could not copy the worker anew: %s", error)
            self._has_changed = True

    def close(self) -> None:
        self._slots.close()
