"""The calls that a job makes. Outside a job they do nothing."""

from __future__ import annotations

import atexit
import json
import os
from pathlib import Path
from typing import Any

from jobguard._job import clocks, points, remembering, reports, scratch, shared_page
from jobguard._job.shared_page import COOPERATIVE, PULSE, STOP, Page
from jobguard._model import records
from jobguard._model.errors import StopRequested
from jobguard._model.records import Stop, attempt_from

_current: Page | None = shared_page.attach(os.environ.get(shared_page.VARIABLE, ""))

if _current is not None:  # this is a program that a job has started
    atexit.register(points.flush, _current)


def should_stop() -> bool:
    """True once the job has been told to stop.

    Calling this is a promise: when the job is told to stop it gets no signal, and has its `grace` to
    save its work and return.
    """
    page = _current
    if page is None:
        return False
    page[COOPERATIVE] = 1  # each time, since a helper of a kept process goes from job to job unawares
    return page[STOP] != 0


def raise_if_stopped() -> None:
    """Raise `StopRequested` once the job has been told to stop. It makes the promise of `should_stop`."""
    if should_stop():
        raise StopRequested


def progress(step: Any, total: Any = None, **info: Any) -> None:
    """Report how far the job has come. It never waits on the network, and never raises.

    Tensors and NumPy scalars become numbers, and other objects text. A report may take 8 KiB as JSON:
    past that its largest values are left out.
    """
    page = _current
    if page is None:
        return
    page[PULSE] = 1
    shared_page.write(page, shared_page.PROGRESS, encoded := reports.encode(step, total, info))
    if info:
        points.note(page, step, info, encoded)


def remember(**values: Any) -> None:
    """Keep these values for every later attempt at the job, beside those that it has remembered before.

    They are JSON values or paths, up to 64 KiB in all. Any other raises `ConfigError`. Once this returns they
    survive the job's death, and within a second the host's. It never waits on the network.
    """
    checked = remembering.checked(values)
    if checked and _current is not None:
        remembering.merge(_current, checked)


def recall(name: str, default: Any = None) -> Any:
    """The latest value that this attempt or an earlier one has given to `remember`."""
    return default if _current is None else remembering.read(_current).get(name, default)


class CurrentAttempt(records.CurrentAttempt):
    """Its properties are read anew each time."""

    @property
    def stop(self) -> Stop | None:
        """Why the job has been told to stop, and how long it has. Reading it is no promise, unlike `should_stop`."""
        return None if _current is None else clocks.stop(_current)

    @property
    def time_left(self) -> float | None:
        """Seconds until `max_runtime`. None if the job has none."""
        return None if _current is None else clocks.time_left(_current)

    @property
    def scratch(self) -> Path:
        """A folder for this attempt alone. It is made on first use, and removed however the attempt ends."""
        if _current is None:
            raise RuntimeError("Only a running attempt has a scratch folder.")
        return scratch.ask_for(_current)


def current_attempt() -> CurrentAttempt | None:
    """The running attempt: `job_id`, `number` from 1, `previous`, `gpus`, `stop`, `time_left` and `scratch`."""
    stored = None if _current is None else shared_page.read(_current, shared_page.ATTEMPT)
    if stored is None:
        return None
    data = json.loads(stored)
    previous = attempt_from(data["previous"]) if data["previous"] else None
    return CurrentAttempt(data["job_id"], data["number"], previous, tuple(data.get("gpus", ())))


def tags() -> tuple[str, ...]:
    stored = None if _current is None else shared_page.read(_current, shared_page.ATTEMPT)
    return tuple(json.loads(stored).get("tags", ())) if stored else ()


def is_inside(job_id: str) -> bool:
    return (attempt := current_attempt()) is not None and attempt.job_id == job_id


def enter(page: Page | None) -> Page | None:
    """Make this process part of the job that owns `page`. Returns the page that it had before."""
    global _current
    before, _current = _current, page
    return before


def current_page() -> Page | None:
    return _current
