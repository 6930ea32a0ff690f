"""What a job's process has to do for Django, if the worker uses that. The adapters call it."""

from __future__ import annotations

import importlib
import logging
import sys

log = logging.getLogger("jobguard")


def are_loaded() -> bool:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return bool(apps and apps.ready)


def load() -> None:
    """In a new interpreter, before the module of a task, a job class or a worker class, which may import a model."""
    try:
        importlib.import_module("django").setup()
    except Exception as error:  # it takes some code of the application's, which the job's module may run
        log.warning("Django can't be set up in the job's new interpreter, so that is left to the job: %r", error)


def close_old_connections() -> None:
    """Between two jobs, as Django does between requests. Or one lost connection would fail every later job."""
    try:
        if are_loaded():
            importlib.import_module("django.db").close_old_connections()
    except Exception as error:
        log.warning("Could not close Django's old connections: %r", error)
