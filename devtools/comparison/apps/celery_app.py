"""One task, with or without jobguard's base class."""

from typing import Any

from celery import Celery

from devtools.comparison.apps import jobs


def make_app(task_name: str, settings: dict[str, Any], *, guarded: bool) -> Celery:
    app = Celery("comparison", set_as_current=False)
    app.conf.update(settings)
    if guarded:
        from jobguard.celery import GuardedTask  # Here, so that a stock worker never loads the adapter.

        app.task(jobs.run, name=task_name, shared=False, base=GuardedTask)
    else:
        app.task(jobs.run, name=task_name, shared=False)
    return app
