"""The options of a guarded task: from its class, the app's settings, the environment and its message."""

from __future__ import annotations

import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import celery

from jobguard._model import options
from jobguard._model.errors import ConfigError
from jobguard._model.options import Layer, Options
from jobguard._model.records import JobRecord
from jobguard._model.text import sentence
from jobguard._process.ending.outcome import describe
from jobguard._queues.celery import envelope, internals
from jobguard._queues.celery.internals import App, Task

log = logging.getLogger("jobguard")

_RERUNS_WITH_ACKS_LATE = 3
_CELERYS_OWN = frozenset(dir(celery.Task))  # not hasattr, which binds the class when asked for `app`


def check_declared(name: str | None, attributes: Mapping[str, object]) -> None:
    """Check the attributes of a task class, or the keywords of its decorator. Others may be the user's own."""
    try:
        for attribute, value in attributes.items():
            is_foreign = attribute.startswith("_") or attribute in _CELERYS_OWN or attribute in options.NAMES
            is_data = not callable(value) and not isinstance(value, property | classmethod)
            if not is_foreign and is_data and (meant := options.refuse_slip(attribute, value)):
                _remark_once(attribute, meant)
        given = {key: value for key, value in attributes.items() if key in options.NAMES}
        options.parse_layer({key: value for key, value in given.items() if not isinstance(value, property)})
    except ConfigError as error:
        raise ConfigError(f"Task {name}: {error}" if name else str(error)) from None


@functools.cache
def _remark_once(attribute: str, meant: str) -> None:
    log.warning("A task's %s is taken for an attribute of its own. jobguard's option is %s.", attribute, meant)


def _setting(name: str) -> str:
    return f"jobguard_{name}"


def settings_layer(app: App) -> Layer:
    values = {name: app.conf.get(_setting(name)) for name in options.NAMES}
    return {
        name: options.parse_option(name, value, _setting(name)) for name, value in values.items() if value is not None
    }


@functools.lru_cache(maxsize=8)
def _settings_as_of(app: App, second: int) -> Layer:
    """Celery's settings are slow to read, so a worker's jobs share a reading for a moment."""
    return settings_layer(app)


def check_settings(app: App) -> None:
    settings_layer(app)
    for key in list(app.conf.keys()):
        _, found, name = str(key).lower().partition("jobguard_")
        if found and name not in (*options.NAMES, "redis_url"):
            options.refuse_near_miss(name, "...", spell=_setting, known=(*options.NAMES, "redis_url"))


def _declared(task: Task, names: Iterable[str], *, strict: bool) -> Layer:
    """A property that raises is a bad option or, unless `strict`, one that isn't set."""
    layer = {}
    for name in names:
        try:
            value = getattr(task, name)
        except Exception as error:
            # A property's own AttributeError must not pass for a missing attribute, which would lift a limit.
            is_missing = isinstance(error, AttributeError) and not hasattr(task.__class__, name)
            if strict and not is_missing:
                raise ConfigError(f"The task's {name} raised {sentence(describe(error))}") from error
        else:
            layer[name] = options.parse_option(name, value)
    return layer


def _over_defaults(task: Task, *layers: Layer) -> Options:
    return options.resolve(options.environment_layer(), _settings_as_of(task.app, int(time.monotonic())), *layers)


def options_of(task: Task, overrides: object = None, *, strict: bool = True) -> Options:
    """Those of the task's current request. With none, as in `jobguard doctor`, a property that needs one is unset."""
    declared = _declared(task, options.NAMES, strict=strict and not task.request.called_directly)
    resolved = _over_defaults(task, declared, options.parse_overrides(overrides))
    if task.acks_late or getattr(task, "retry_on_worker_lost", None):
        return replace(resolved, retry_on={"aborted": _RERUNS_WITH_ACKS_LATE, **resolved.retry_on})
    return resolved


def on_end_of(task: Task) -> Callable[..., object] | str | None:
    """It reads no other option, since those may need the job's request, which is gone when the hook runs."""
    return _over_defaults(task, _declared(task, ["on_end"], strict=True)).on_end


def options_or_fault(
    task: Task, headers: Mapping[str, object], *, strict: bool = True
) -> tuple[Options, ConfigError | None]:
    """The options of one job. If they are bad, its `on_end` is still to hear of the failure."""
    try:
        return options_of(task, headers.get(envelope.OVERRIDES), strict=strict), None
    except ConfigError as error:
        try:
            return Options(on_end=on_end_of(task)), error
        except ConfigError as of_hook:
            return Options(), of_hook


@functools.cache
def may_depend_on_request(task: Task) -> bool:
    return any(isinstance(getattr(task.__class__, name, None), property) for name in options.NAMES)


def hook_of(task: Task) -> Callable[[JobRecord], object] | None:
    hook = on_end_of(task)
    # A plain function given as a class attribute, as the decorator gives it, has been bound by mistake.
    if inspect.ismethod(hook) and hook.__self__ is task:
        parameters = list(inspect.signature(hook.__func__).parameters.values())
        required = [one for one in parameters if one.default is one.empty and one.kind <= one.POSITIONAL_OR_KEYWORD]
        if len(required) < 2 and (not parameters or parameters[0].name != "self"):
            return hook.__func__
    return None if hook is None else options.load_hook(hook)


def checking_at_declaration(decorator: Callable[..., Task], base_class: type) -> Callable[..., Task]:
    """Wrap `Celery.task`, which makes no class until the task's first use: too late to report a slip."""

    @functools.wraps(decorator)
    def task(app: App, *args: object, **keywords: Any) -> Task:
        base = keywords.get("base") or internals.default_task_class(app)
        if isinstance(base, type) and issubclass(base, base_class):
            check_declared(keywords.get("name"), keywords)
        return decorator(app, *args, **keywords)

    return task
