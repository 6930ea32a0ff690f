"""Loading Django's apps in a job's new interpreter, if the worker had loaded them."""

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
        importlib.import_module("django.conf").settings.INSTALLED_APPS  # noqa: B018
    except Exception as error:  # they take some code of the application's, which the job's module may run
        log.debug("Django is left for the job to set up, since its settings can't be read yet: %r", error)
    else:
        importlib.import_module("django").setup()
