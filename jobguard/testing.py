"""Unit-test a job's stop and resume code, with no Redis and no worker."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from jobguard._job import calls, clocks, remembering, shared_page
from jobguard._job.scratch import Scratch
from jobguard._model.errors import ConfigError, StopRequested
from jobguard._model.options import Options, checked, one_of, parse_option
from jobguard._model.records import Progress
from jobguard._model.states import RETRIABLE, State

__all__ = ["FakeAttempt"]

_STOP_REASONS = {
    State.KILLED_BY_USER: "cancel",
    State.ABORTED: "worker-shutdown",
    State.TIMEOUT: "runtime",
    State.OOM: "soft-limit",
}


class FakeAttempt:
    """Inside its `with` block the process behaves as an attempt at a job.

        with FakeAttempt(stop_after=3) as first:
            train()
        with FakeAttempt(remembered=first.remembered):
            train()

    `stop_after` tells the job to stop once it has made that many progress reports. A job that then
    reports again, and has never called `should_stop()`, gets the `StopRequested` that a signal would
    have raised in it. As in a real job, that exception goes no further than the block.

    Any `previous_*` argument, or a `number` above 1, makes this a retry, by default after "aborted".
    `previous_progress` is an earlier report, or the keywords of `progress()` as a mapping.

    `remembered` is what `recall()` finds at first, and `gpus` what `current_attempt().gpus` gives. `max_runtime`
    sets `time_left` going. `stop_state`, `stop_reason` and `grace` are what `current_attempt().stop` says once the
    job has been told to stop, which by default is a shutdown. The scratch folder goes as the block ends.

    No limit is enforced. Child processes hear the stop, but only their last report is recorded.
    """

    reports: list[Progress]
    """The job's calls of `progress()`, with the values that its record would show."""

    def __init__(
        self,
        *,
        stop_after: int | None = None,
        job_id: str = "fake-job",
        number: int | None = None,
        previous_state: str | None = None,
        previous_reason: str | None = None,
        previous_progress: Progress | Mapping[str, Any] | None = None,
        gpus: Sequence[int] = (),
        remembered: Mapping[str, Any] | None = None,
        max_runtime: float | str | None = None,
        stop_state: str = State.ABORTED,
        stop_reason: str | None = None,
        grace: float | str = Options.grace,
    ) -> None:
        if stop_after is not None and stop_after < 0:
            raise ConfigError(f"stop_after={stop_after!r} is negative. A valid example is stop_after=3.")
        first = 1 if (previous_state, previous_reason, previous_progress) == (None, None, None) else 2
        number = first if number is None else number
        if number < first:
            raise ConfigError(f"number={number!r} is too low: attempts count from 1, and the first has no previous.")
        previous = _previous(number - 1, previous_state, previous_reason, previous_progress) if number > 1 else None
        self.reports = []
        self._attempt = json.dumps(
            {"job_id": job_id, "number": number, "previous": previous, "gpus": list(gpus)}
        ).encode()
        self._stop_after = stop_after
        self._page: shared_page.Page | None = None
        self._from_earlier = self._remembered = remembering.checked(remembered or {})
        self._max_runtime, self._grace = parse_option("max_runtime", max_runtime), parse_option("grace", grace) or 0
        self._stop_state = State(checked("stop_state", stop_state, one_of(*_STOP_REASONS), '"killed-by-user"'))
        self._stop_reason = stop_reason or _STOP_REASONS[self._stop_state]

    @property
    def remembered(self) -> dict[str, Any]:
        """All that `recall()` would give the next attempt."""
        return self._remembered if self._page is None else remembering.read(self._page)

    def stop(self) -> None:
        """Tell the job to stop now. It may be called from any thread."""
        if (page := self._page) is None:
            raise RuntimeError("stop() works inside the `with` block. To begin stopped, pass stop_after=0.")
        if not page[shared_page.STOP]:
            clocks.write_stop(page, self._stop_state, self._stop_reason, time.monotonic() + self._grace)
            page[shared_page.STOP] = shared_page.STOP_PLAIN

    def __enter__(self) -> FakeAttempt:
        if self._page is not None:
            raise RuntimeError("This FakeAttempt is in use already. Make one for each `with` block.")
        with contextlib.ExitStack() as undo:
            page, address = _create_page(undo)
            shared_page.write(page, shared_page.ATTEMPT, self._attempt)
            remembering.merge(page, self._from_earlier)
            clocks.write_limits(page, max_runtime=self._max_runtime, started=time.monotonic(), grace=self._grace)
            scratch = Scratch(page)
            scratch.make()  # now, since there is no guardian for a child process to ask
            undo.callback(scratch.remove)
            undo.callback(_set_address, _set_address(address))
            undo.callback(calls.enter, calls.enter(page))
            self._undo = undo.pop_all()
        page.on_report = self._on_report
        self._page, self.reports, self._pid = page, [], os.getpid()
        self._to_interrupt: tuple[int, int] | None = (os.getpid(), threading.get_ident())
        if self._stop_after == 0:
            self.stop()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        page, self._page = self._page, None
        assert page is not None
        self._remembered = remembering.read(page)
        self._undo.close()
        if (last := _last_report(page)) and [last] != self.reports[-1:]:
            self.reports.append(last)
        return isinstance(error, StopRequested) and bool(page[shared_page.STOP])

    def _on_report(self, page: mmap.mmap) -> None:
        if os.getpid() != self._pid:  # a forked child has only a copy of the reports
            return
        if report := _last_report(page):
            self.reports.append(report)
        if not page[shared_page.STOP]:
            if self._stop_after is not None and len(self.reports) >= self._stop_after:
                self.stop()
        elif not page[shared_page.COOPERATIVE] and self._to_interrupt == (os.getpid(), threading.get_ident()):
            self._to_interrupt = None  # a real job is interrupted once too, so that its `finally` blocks finish
            raise StopRequested


class _WatchedPage(shared_page.Page):
    """A guardian samples the reports. A test needs each one, and at the moment that it is made."""

    on_report: Callable[[mmap.mmap], None] | None = None

    def __setitem__(self, where: Any, value: Any) -> None:
        super().__setitem__(where, value)
        if self.on_report and isinstance(where, slice) and where.start == shared_page.PROGRESS.offset:
            self.on_report(self)


def _create_page(undo: contextlib.ExitStack) -> tuple[_WatchedPage, str]:
    control = shared_page.create(os.urandom(12).hex(), _WatchedPage)
    undo.callback(os.close, control.page.descriptor)
    if control.path_to_remove:
        undo.callback(os.unlink, control.path_to_remove)
    assert isinstance(control.page, _WatchedPage)
    return control.page, control.address


def _set_address(address: str | None) -> str | None:
    before = os.environ.pop(shared_page.VARIABLE, None)
    if address is not None:
        os.environ[shared_page.VARIABLE] = address
    return before


def _last_report(page: mmap.mmap) -> Progress | None:
    stored = shared_page.read(page, shared_page.PROGRESS)
    # NaN and the infinities become text, as they do in a record.
    return Progress(**json.loads(stored, parse_constant=str)) if stored else None


def _previous(
    number: int, state: str | None, reason: str | None, progress: Progress | Mapping[str, Any] | None
) -> dict[str, Any]:
    state = State.ABORTED if state is None else state
    if state not in RETRIABLE:
        raise ConfigError(f"previous_state={state!r} is never retried. Use one of {', '.join(RETRIABLE)}.")
    if isinstance(progress, Mapping):
        if "step" not in progress:
            raise ConfigError(
                f'previous_progress={progress!r} has no step. A valid example is {{"step": 3, "checkpoint": "3.pt"}}.'
            )
        # Through a real report, so that a path or a tensor comes back as the job would get it.
        with FakeAttempt() as earlier:
            calls.progress(**progress)
        progress = earlier.reports[-1]
    return {"number": number, "state": state, "reason": reason, "progress": progress and vars(progress)}
