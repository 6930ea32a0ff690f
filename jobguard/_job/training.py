"""What the callbacks for Lightning and the Trainer ask of the job and tell it. It runs in each rank's process."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from jobguard._job import calls, shared_page
from jobguard._model.errors import StopRequested
from jobguard._model.states import State


def in_job() -> bool:
    return calls.current_page() is not None


def stop_needs_saving(*, save_on_cancel: bool) -> bool:
    """False too on a rank that hasn't heard of the stop, which leaves the decision to those that have."""
    attempt = calls.current_attempt()
    stop = attempt.stop if attempt else None
    return stop is not None and (save_on_cancel or stop.state != State.KILLED_BY_USER)


def note_stopped() -> None:
    if page := calls.current_page():
        page[shared_page.TRAINING_STOPPED] = 1


def begin(on_any_rank: Callable[[bool], bool]) -> None:
    """A training that follows one which the stop cut short would build on half of it, and have that remembered."""
    calls.should_stop()  # from here on there is work to save, so a stop must not come as a signal
    page = calls.current_page()
    if on_any_rank(bool(page and page[shared_page.TRAINING_STOPPED])):
        raise StopRequested


class Reporter:
    """Adds a callback's values to the job's last report, where `progress` alone would replace it."""

    def __init__(self, *, begins_training: bool = False) -> None:
        self._carried: dict[str, Any] = {}
        self._of_another = ["checkpoint", "loss", "eval_loss"] if begins_training else ["checkpoint"]

    def report(self, step: int, total: int | None, **info: Any) -> None:
        if (page := calls.current_page()) is None:
            return
        # Nothing can be read while another process is reporting. The values from last time then serve.
        if stored := shared_page.read(page, shared_page.PROGRESS):
            self._carried = json.loads(stored)["info"]
        for name in self._of_another:  # these may be those of an earlier training in this job
            self._carried.pop(name, None)
        self._of_another = ["checkpoint"]
        calls.progress(step, total, **self._carried | {name: item for name, item in info.items() if item is not None})
