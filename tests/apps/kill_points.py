"""Importing this in a worker makes it kill its whole container at the step that a job's id names, once.

With TEST_KILL_ALONE it kills only the process that is taking the step.
"""

import functools
import os
import pkgutil
import signal
import sys

import psutil

from jobguard._store.lease import Lease

SHARED = {
    "start": "jobguard._store.lease:Lease.start",
    "fork": "jobguard._process.supervisor:Supervised.__init__",
    "finish": "jobguard._store.lease:Lease.finish",
    "written": "jobguard._store.lease:Lease.written",
}
STEPS = {
    "celery": {
        "claim": "jobguard._store.lease:Lease.claim",
        "ack": "kombu.message:Message.ack",
        **SHARED,
        "store": "celery.backends.base:Backend.mark_as_done",
    },
    "rq": {
        **SHARED,
        "prepare": "rq.worker:Worker.prepare_job_execution",
        "store": "rq.worker:Worker.handle_job_success",
    },
}
_current = None


def points(kind):
    return [f"{when}-{step}" for step in STEPS[kind] for when in ("before", "after")]


def _die_if(point):
    if _current != point or os.path.exists(f"{point}.struck"):
        return
    open(f"{point}.struck", "w").close()
    family = [] if os.environ.get("TEST_KILL_ALONE") else [_worker, *_worker.children(recursive=True)]
    others = [process for process in family if process.pid != os.getpid()]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in others:
            try:
                process.send_signal(signum)
            except psutil.NoSuchProcess:
                continue
    os.kill(os.getpid(), signal.SIGKILL)


def _striking(step, method):
    @functools.wraps(method)
    def struck(self, *args, **kwargs):
        global _current
        if isinstance(self, Lease):
            _current = self.job.id
        if step == "fork" and type(args[0].work).__name__ == "_StepWork":
            return method(self, *args, **kwargs)
        _die_if(f"before-{step}")
        result = method(self, *args, **kwargs)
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
