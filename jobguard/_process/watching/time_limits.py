"""The limits on a job's time: `max_runtime`, `stall_timeout`, the queue's own, and those on its process's start."""

from __future__ import annotations

import math
import time

from jobguard._job import shared_page
from jobguard._model.states import Ending, State
from jobguard._model.units import format_duration
from jobguard._process import inspection, tree
from jobguard._process.ending.stopping import Stopper
from jobguard._process.plan import Limits, Terms
from jobguard._process.starting.job_process import JobProcess


class TimeLimits:
    """One for each job, in the guardian's main thread."""

    def __init__(self, terms: Terms, process: JobProcess, stopper: Stopper) -> None:
        self._terms, self._process, self._stopper = terms, process, stopper
        self._deadlines = sorted(terms.deadlines, key=lambda deadline: deadline.seconds)
        self._volume = 0
        self.has_signalled = False
        """The job has had a signal that it may carry on after, such as that of Celery's `soft_time_limit`."""
        self.restart()

    def restart(self) -> None:
        """Count from now, since the process has reached its next stage."""
        self.started = self._active_at = time.monotonic()

    def due(self, limits: Limits) -> list[float]:
        times = [limits.max_runtime, *(deadline.seconds for deadline in self._deadlines)]
        return [self.started + seconds for seconds in times if seconds]

    def check_set_up(self, now: float, at_least: float, *, granted: float) -> None:
        """`granted` is a `max_runtime` that the job has been given since its terms were made."""
        age = now - self.started
        if not self._process.has_started and age >= (limit := max(self._terms.start_up_timeout, at_least)):
            message = f"The job's process had not started up after {format_duration(limit)}. The stack says where."
            self._stopper.kill(Ending(State.FAILED, "not-started", message), with_stack=True)
        elif self._process.has_started and age >= (limit := max(self._terms.set_up_timeout or math.inf, granted)):
            message = f"The hooks that run before the job had not returned after {format_duration(limit)}."
            self._stopper.kill(Ending(State.TIMEOUT, "runtime", message), with_stack=True)

    def check_function(self, now: float, limits: Limits, *, frozen: bool) -> None:
        """`frozen` says that the guardian has been paused since its last turn, and most likely the job too."""
        process, stopper, age = self._process, self._stopper, now - self.started
        page, volume = process.page, process.output.volume
        if process.stack is None and limits.stall_timeout:  # a command may have been suspended, by Ctrl-Z
            frozen = frozen or inspection.is_stopped(process.tree.root)
        if page[shared_page.PULSE] or volume != self._volume or frozen:
            # `now` may be from before the pause.
            page[shared_page.PULSE], self._volume, self._active_at = 0, volume, time.monotonic()
        if limits.max_runtime and age >= limits.max_runtime:
            message = f"Ran past its max_runtime of {format_duration(limits.max_runtime)}."
            stopper.ask(Ending(State.TIMEOUT, "runtime", message), limits.grace)
        while self._deadlines and age >= self._deadlines[0].seconds:
            deadline = self._deadlines.pop(0)
            if deadline.signal:
                self.has_signalled = True
                tree.send(process.tree.root, deadline.signal)
            else:
                cause, grace = Ending(State.TIMEOUT, "runtime", deadline.message), deadline.longest_grace
                stopper.ask(cause, min(limits.grace, grace), kind=shared_page.STOP_QUEUE_TIMEOUT, is_firm=True)
        if limits.stall_timeout and now - self._active_at >= limits.stall_timeout and not page[shared_page.DONE]:
            message = f"Stalled: no progress and no output for {format_duration(limits.stall_timeout)}."
            stopper.ask(Ending(State.TIMEOUT, "stalled", message), limits.grace)
