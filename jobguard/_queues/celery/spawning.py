"""Finding the application again in a new interpreter, for a job's process that was spawned."""

from __future__ import annotations

import itertools
import logging
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from celery.utils.imports import import_from_cwd

from jobguard._model.errors import ConfigError
from jobguard._process.starting import django_apps
from jobguard._queues.celery import internals, publishing
from jobguard._queues.celery.internals import App, Task

log = logging.getLogger("jobguard")


@dataclass(frozen=True)
class Origin:
    modules: Sequence[str]
    task_name: str
    """A task by which the app is told from others."""
    log_level: int
    app_name: str | None
    settings: Mapping[str, bytes]
    """Each pickled by itself. Whatever started the worker may have set some, which no import would do again."""
    has_django: bool

    @classmethod
    def of(cls, tasks: Sequence[Task]) -> Origin:
        modules = list(dict.fromkeys(type(task).__module__ for task in tasks))
        if "__main__" in modules:
            raise ConfigError("a task that is defined in __main__ can't be imported by a new interpreter")
        app = tasks[0].app
        return cls(
            modules, tasks[0].name, logging.getLogger().level, app.main, _settings_of(app), django_apps.are_loaded()
        )

    def load(self, hostname: str | None) -> App:
        """Set this interpreter up as Celery sets up a pool's process, short of `worker_process_init`."""
        named = internals.find_app(app_path) if (app_path := _app_named_on_command_line()) else None
        if self.has_django:
            django_apps.load()
        for module in self.modules:
            import_from_cwd(module)
        # The current app is the one that was made last, which may be a client of some other service.
        namesakes = [named] if named else [one for one in internals.live_apps() if one.main == self.app_name]
        if is_known := len(namesakes) == 1:
            self._configure(namesakes[0])  # before its tasks take their defaults from the settings
        app = namesakes[0] if is_known else internals.current_app()
        app.loader.import_default_modules()
        app.finalize()
        if not is_known:
            app = publishing.apps_by_task.get(self.task_name) or app
            self._configure(app)
        app.set_current()
        app.set_default()
        app.log.setup(self.log_level, os.environ.get("CELERY_LOG_FILE") or None, hostname=hostname)
        internals.forbid_waiting_for_tasks()
        return app

    def _configure(self, app: App) -> None:
        for name, data in self.settings.items():
            try:
                if (value := pickle.loads(data)) != app.conf.get(name):
                    app.conf[name] = value
            except Exception as error:
                log.debug("A new interpreter keeps its own %s: %r", name, error)


def _settings_of(app: App) -> dict[str, bytes]:
    settings = {}
    for name in {*internals.setting_names()} - {"include"}:  # a worker adds the module of every task to that
        try:
            settings[name] = pickle.dumps(app.conf.get(name))
        except Exception as error:
            log.debug("The setting %s can't be passed to a new interpreter: %r", name, error)
    return settings


def _app_named_on_command_line() -> str | None:
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    for flag, value in itertools.pairwise(words):
        if flag in ("-A", "--app"):
            return value
    return os.environ.get("CELERY_APP")
