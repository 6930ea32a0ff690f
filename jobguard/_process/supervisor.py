"""The worker's side of a supervised job: give a guardian its order, hear its news, and take its report."""

from __future__ import annotations

import contextlib
import logging
import os
import random
import signal
from collections.abc import Callable
from dataclasses import replace

from jobguard._job import scratch
from jobguard._model.dispositions import Disposition
from jobguard._model.options import Layer
from jobguard._model.states import Ending, State
from jobguard._process import messages
from jobguard._process.channel import Channel
from jobguard._process.ending import outcome
from jobguard._process.guardian import Brief, Connection
from jobguard._process.messages import Ended, News, Order, Report
from jobguard._process.plan import Limits, Plan, ShutdownFlag, Work
from jobguard._process.starting import runtimes
from jobguard._process.starting.guardians import GuardianHandle
from jobguard._process.watching.remembered import left_on_page

log = logging.getLogger("jobguard")

TICK = 0.5

Listener = Callable[[News | Ended], None]


class Link:
    """A line to a guardian about one order. The worker holds one, and so does its successor inside the guardian.

    The methods that send may be called from any thread, and from a signal handler.
    """

    def __init__(self, connection: Connection, order: Order, label: str) -> None:
        self._channel: Channel = connection.channel
        self._outcome_file, self._order, self._label = connection.outcome_file, order, label
        self._heard = News()
        self._ended: Report | None = None
        self._told: messages.Proceed | None = None

    def stop(
        self, cause: Ending, grace: float | None = None, *, signum: int = signal.SIGTERM, insists: bool = False
    ) -> None:
        self._channel.send(messages.Stop(self._order.number, cause, grace, signum, insists))

    def signal(self, signum: int) -> None:
        self._channel.send(messages.Signal(self._order.number, signum))

    def set_limits(self, limits: Limits, *, spawn: bool = False, withdrawn: bool = False) -> None:
        """Answer a job that has declared its options."""
        self._channel.send(messages.Answer(limits, spawn, withdrawn))

    def change_limits(self, at: float, changed: Layer) -> None:
        self._channel.send(messages.NewLimits(self._order.number, at, changed))

    def proceed(self, disposition: Disposition | None) -> None:
        """Answer a job whose function has ended."""
        self._told = messages.Proceed(disposition, self._ended.evidence["stack"] if self._ended else None)
        self._channel.send(self._told)

    def excuse_outage(self) -> None:
        self._channel.send(messages.InOutage())

    def listen(self, listener: Listener, timeout: float = TICK) -> Report | None:
        """Pass on the news of the next moment. Returns the report once it has come."""
        for message in self._channel.receive(timeout):
            if isinstance(message, Ended):
                self._ended = self._with_outcome(message.report, process_lives=True)
                listener(Ended(self._ended))
                continue
            assert isinstance(message, News | Report)
            for warning in message.warnings:
                log.warning("Job %s: %s", self._label, warning)
            if isinstance(message, Report):
                return self._with_outcome(message, process_lives=False)
            self._heard = replace(self._heard, **{name: part for name, part in vars(message).items() if part})
            listener(message)
        return None

    def _with_outcome(self, report: Report, *, process_lives: bool) -> Report:
        """A successor reads only what is ours. It has no use for the rest, and may be unable to import it."""
        return replace(report, outcome=outcome.collect(self._outcome_file, with_reply=False, with_value=False))


class Supervised(Link):
    """A job that starts with its `with` block. Leaving that lets the guardian go on, so record the ending inside it."""

    def __init__(self, guardian: GuardianHandle, order: Order, label: str) -> None:
        super().__init__(guardian.connection, order, label)
        self.guardian = guardian
        self._report: Report | None = None

    def __enter__(self) -> Supervised:
        self._channel.send(self._order)
        return self

    def __exit__(self, *exception: object) -> None:
        taken = self._report if exception[0] is None else None
        if taken:
            self._channel.send(messages.Taken())
        # With the report not taken, the closed line tells the guardian that its worker is gone.
        if not taken or taken.is_last:
            self.guardian.close()

    def _with_outcome(self, report: Report, *, process_lives: bool) -> Report:
        with_value = report.own and not self.guardian.serves_a_slot
        try:
            found = outcome.collect(self._outcome_file, with_reply=not process_lives, with_value=with_value)
        except Exception as error:
            message = f"The job's result can't be read in the worker ({outcome.describe(error)})."
            report = replace(report, ending=Ending(State.FAILED, "bad-result", message), own=False)
            return self._with_outcome(report, process_lives=process_lives)
        return replace(report, outcome=found)

    def wait(
        self, listener: Listener = lambda news: None, on_tick: Callable[[], None] = lambda: None, tick: float = TICK
    ) -> Report:
        while True:
            gone = self.guardian.is_gone()  # asked first, so that its last words are still read
            if report := self.listen(listener, tick):
                self._report = report
                return report
            if gone or self._channel.closed:
                return self._after_guardian()
            with contextlib.suppress(RuntimeError):  # it couldn't start a thread, which is not worth the job
                on_tick()

    def _after_guardian(self) -> Report:
        loss = f"The job's guardian process {self.guardian.clear_up()}, so the job was killed too."
        scratch.sweep()
        page_file = self.guardian.connection.page_file
        remembered = None if self.guardian.is_closed else left_on_page(page_file, self._order.number)
        if ended := self._ended:
            warning = f"{loss} It had already ended, but its hooks may not all have run."
            log.warning("Job %s: %s", self._label, warning)
            evidence = {**ended.evidence, "warnings": [*ended.evidence["warnings"], warning]}
            return replace(ended, evidence=evidence, told=self._told, remembered=remembered)
        ending = Ending(State.ABORTED, "guardian-lost", loss)
        if cause := self._heard.cause:
            ending = replace(cause, message=f"{cause.message} {loss}")
        evidence = {**(self._heard.evidence or {}), "forced": True}
        return Report(ending, evidence, self._heard.progress, remembered=remembered or self._heard.remembered)


def supervise(
    plan: Plan, label: str, *, shutdown: ShutdownFlag | None = None, successor: Callable[[Link], None] | None = None
) -> Supervised:
    """Fork a guardian for this one piece of work, whose process is then a copy of the caller as it is now."""
    work = plan.work
    brief = Brief(
        os.getpid(),
        shutdown,
        work=work,
        spawn=isinstance(work, Work) and runtimes.must_spawn(plan.start_method),
        # The `random` module reseeds itself at a fork.
        random_state=random.getstate() if isinstance(work, Work) and work.keeps_process_state else None,
    )

    def follow(connection: Connection, order: Order) -> None:
        assert successor
        successor(Link(connection, order, label))

    return Supervised(GuardianHandle.fork(brief, follow if successor else None), Order(0, plan.terms), label)
