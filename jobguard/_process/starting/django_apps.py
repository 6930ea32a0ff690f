"""Loading Django's apps in a job's new interpreter, if the worker had loaded them.

An adapter does so before it imports the module of a task, a job class or a worker class, since that may import a model.
"""

from __future__ import annotations

import importlib
import logging
import sys

log = logging.getLogger("jobguard")


def are_loaded() -> bool:
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return bool(apps and apps.ready)


def load() -> None:
    try:
        importlib.import_module("django").setup()
    except Exception as error:  # it takes some code of the application's, which the job's module may run
        log.warning("Django can't be set up in the job's new interpreter, so that is left to the job: %r", error)
