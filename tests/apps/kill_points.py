"""Importing this in a worker makes it kill its whole container at the step that a job's id names, once.

An id is `STORY_WHEN-STEP`. With TEST_KILL_ALONE only the process that is taking the step is killed.
"""

import functools
import os
import pkgutil
import signal
import sys
import threading

import psutil

from jobguard._process.starting import running
from jobguard._store.lease import Lease
from jobguard._store.store import Step

SHARED = {
    "start": "jobguard._store.lease:Lease.start",
    "fork": "jobguard._process.supervisor:Supervised.__init__",
    "decide": "jobguard._store.lease:Lease.decide",
    "finish": "jobguard._store.lease:Lease.finish",
    "written": "jobguard._store.lease:Lease.written",
    "report": "jobguard._store.store:Store.report",
}
STEPS = {
    "celery": {
        "claim": "jobguard._store.lease:Lease.claim",
        "ack": "kombu.message:Message.ack",
        **SHARED,
        "store": "celery.backends.base:Backend.mark_as_done",
        "fail": "celery.backends.base:Backend.mark_as_failure",
        "chord": "celery.backends.redis:RedisBackend.on_chord_part_return",
        "errbacks": "celery.backends.base:Backend._call_task_errbacks",
        "body": "celery.canvas:Signature.delay",
        "hooks": "celery.app.trace:TraceInfo._log_error",
        "park": "celery.backends.base:Backend.mark_as_retry",
        "write": "jobguard._queues.celery.settling:CelerySettling.write",
        "publish": "jobguard._queues.celery.settling:CelerySettling.publish",
        "hook": "jobguard._queues.celery.settling:CelerySettling.hook",
    },
    "rq": {
        **SHARED,
        "prepare": "rq.worker:Worker.prepare_job_execution",
        "store": "rq.worker:Worker.handle_job_success",
        "fail": "rq.worker:Worker.handle_job_failure",
        "park": "jobguard._queues.rq.jobs.park_for_retry",
        "write": "jobguard._queues.rq.settling:RqSettling.write",
        "publish": "jobguard._queues.rq.settling:RqSettling.publish",
        "hook": "jobguard._queues.rq.settling:RqSettling.hook",
    },
}
# The steps that a job of each story passes, leaving out those that an earlier story has.
STORIES = {
    "succeeds": ("claim", "ack", "start", "fork", "prepare", "decide", "store", "finish"),
    "raises": ("decide", "fail", "finish", "hook", "report"),
    "retries": ("decide", "park", "finish", "publish", "report"),
    "crashes": ("finish", "fail", "written"),
    "vanishes": ("write", "report"),
}
_current = threading.local()  # a worker settles other jobs while it runs one


def job_ids(kind, story):
    return [f"{story}_{when}-{step}" for step in STORIES[story] if step in STEPS[kind] for when in ("before", "after")]


def _die_if(point):
    job_id = getattr(_current, "job_id", "")
    if job_id.partition("_")[2] != point or os.path.exists(f"{job_id}.struck"):
        return
    open(f"{job_id}.struck", "w").close()
    family = [] if os.environ.get("TEST_KILL_ALONE") else [*_worker.children(recursive=True), _worker]
    others = [process for process in family if process.pid != os.getpid()]
    others.sort(key=lambda process: process.pid == os.getppid())  # last, since this process may die with its parent
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in others:
            try:
                process.send_signal(signum)
            except psutil.NoSuchProcess:
                continue
    os.kill(os.getpid(), signal.SIGKILL)


def _striking(step, function):
    @functools.wraps(function)
    def struck(*args, **kwargs):
        for argument in args:
            if isinstance(argument, Lease | Step):
                _current.job_id = argument.job.id if isinstance(argument, Lease) else argument.stored.id
        if (job := running.current()) and hasattr(job._work, "grant"):
            _current.job_id = job._work.grant.job_id
        if step == "fork" and not args[2].terms.attempt:  # a settler's step
            return function(*args, **kwargs)
        _die_if(f"before-{step}")
        result = function(*args, **kwargs)
        _die_if(f"after-{step}")
        return result

    return struck


if os.environ.get("TEST_KILL_POINTS"):
    _worker = psutil.Process()
    for _step, _path in STEPS[os.environ["TEST_KILL_POINTS"]].items():
        _owner, _, _name = _path.rpartition(".")
        _class = pkgutil.resolve_name(_owner)
        setattr(_class, _name, _striking(_step, getattr(_class, _name)))

if "rq" in sys.modules:
    from jobguard.rq import GuardedWorker as Worker  # noqa: F401
