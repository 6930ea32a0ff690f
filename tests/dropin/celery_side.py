"""Driving the Celery application, with or without its guard."""

import functools
import json
import uuid

from celery import states

from tests.dropin.apps.celery_tasks import make_app
from tests.dropin.sides import Side, deployed, path_of
from tests.support.processes import script
from tests.support.waiting import until


class CelerySide(Side):
    READY = " ready."

    def __init__(self, folder, server, *, guarded, **settings):
        super().__init__(folder, server)
        self.guarded, self.kind = guarded, "guarded" if guarded else "stock"
        settings = {"broker_url": server.url, "result_backend": server.url, **settings}
        self.recipe = [f"{self.kind}-{uuid.uuid4().hex[:8]}", guarded, {"jobguard_redis_url": server.url, **settings}]
        self.app = make_app(*self.recipe)

    def close(self):
        super().close()
        self.app.close()

    def start_worker(self, *flags, **env):
        name = f"{self.app.main}-{len(self.programs)}@test"
        command = [script("celery"), "-A", "tests.dropin.apps.celery_worker", "worker", "-l", "info", "-n", name]
        command += ["--without-mingle", "--without-gossip", *flags]
        worker = self.run(command, TEST_CELERY_APP=json.dumps(self.recipe), **env)
        worker.name = name
        return worker

    def task(self, name):
        return self.app.tasks[f"{self.app.main}.{name}"]

    def act(self, function, *args, task="act"):
        """The signature of a task that calls `function`."""
        return self.task(task).si(path_of(function), *args)

    def start(self, function, *args, task="act", **options):
        return self.act(function, *args, task=task).apply_async(**options).id

    def send(self, task, *args, **options):
        return self.task(task).apply_async(args, **options).id

    def meta(self, job_id):
        return self.app.backend.get_task_meta(job_id, cache=False)

    def status(self, job_id):
        return self.meta(job_id)["status"]

    def outcome(self, job_id):
        """Celery's final state, and the result or the exception's type and arguments."""
        until(lambda: self.status(job_id) in states.READY_STATES, f"{self.kind} Celery to settle {job_id}")
        meta = self.meta(job_id)
        result = meta["result"]
        if isinstance(result, BaseException):
            return meta["status"], type(result).__name__, *result.args
        return meta["status"], result

    def events(self, job_id, runs=1):
        """The calls of the task's handlers and signals, once it has run that often."""
        self.noted(f"{job_id}-done", runs)
        return self.lines(f"{job_id}-events")


def celery_pair(tmp_path_factory, **settings):
    makers = (functools.partial(CelerySide, guarded=guarded, **settings) for guarded in (False, True))
    return deployed(tmp_path_factory, *makers)
