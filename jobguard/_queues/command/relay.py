"""Standing in for the command: what reaches this process is meant for it.

The command runs in its guardian's session, so nothing that a terminal, a pipe or an init does reaches it
unless it is passed on here.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from dataclasses import replace

import psutil

from jobguard._model.states import Ending, State
from jobguard._present.advice import TERMINAL
from jobguard._present.complaints import complain
from jobguard._process import inspection
from jobguard._process.ending import verdict
from jobguard._process.ending.commands import SHELLS
from jobguard._process.messages import News, Report
from jobguard._process.supervisor import Link, Supervised

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTSTP)
_SI_KERNEL = 0x80
_CLOSED_PIPE = Ending(State.ABORTED, "closed-pipe", "The command went on writing after its reader had gone.")


class Relay:
    """Make it before any other thread: they inherit the blocked signals, which only its own thread takes."""

    def __init__(self) -> None:
        self.signum: int | None = None
        """The first signal that asked for a stop."""
        self.status: int | None = None
        """The wait status of the command's latest attempt."""
        self.cooperative = False
        self._sender: str | None = None
        self._link: Link | None = None
        self._early: list[int] = []
        """Signals that came when the command had started, and its link had yet to be attached."""
        self._lock = threading.Lock()
        self._stopping = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it came ignored, no child could be waited for
        # One that is ignored, as SIGHUP is under nohup, stays so.
        self._signals = [signum for signum in (*_STOPPING, *_OTHERS) if signal.getsignal(signum) != signal.SIG_IGN]
        signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        threading.Thread(target=self._listen, name="jobguard-signals", daemon=True).start()

    @property
    def interrupted(self) -> bool:
        """By Ctrl-C."""
        return self.signum == signal.SIGINT and self._sender == TERMINAL

    @property
    def cause(self) -> Ending:
        assert self.signum
        return verdict.outside_signal(verdict.signal_name(self.signum), self._sender)

    def attach(self, link: Link) -> None:
        with self._lock:
            self._link, self._stopping = link, False
            if self.signum:
                link.stop(self.cause, signum=self.signum)
            while self._early:
                link.signal(self._early.pop(0))

    def detach(self) -> None:
        with self._lock:
            self._link = None

    def conclude(self, report: Report) -> Report:
        self.detach()
        self.status, self.cooperative = report.status, report.cooperative
        died_writing = os.waitstatus_to_exitcode(report.status) in (-signal.SIGPIPE, 128 + signal.SIGPIPE)
        if died_writing and report.ending.reason in ("signal", "exit-code") and _reader_is_gone():
            return replace(report, ending=_CLOSED_PIPE)
        if self._sender and report.ending.reason == "signal":
            return replace(report, evidence={**report.evidence, "sender": self._sender})
        return report

    def _listen(self) -> None:
        while True:
            if hasattr(signal, "sigwaitinfo"):
                info = signal.sigwaitinfo(self._signals)
                signum, sender = info.si_signo, _sender_of(info)
            else:
                signum, sender = signal.sigwait(self._signals), None
            if signum == signal.SIGTSTP:
                _suspend()
                continue
            with self._lock:
                self._pass_on(signum, sender)

    def _pass_on(self, signum: int, sender: str | None) -> None:
        link = self._link
        if signum in _STOPPING and self.signum is None:
            self.signum, self._sender = signum, sender
            if link:
                link.stop(self.cause, signum=signum)
                if self.interrupted:
                    complain("Stopping the command. Press Ctrl-C again to kill it.")
        elif link and signum == signal.SIGINT and sender == TERMINAL:
            link.stop(self.cause, 0)
        elif link:
            link.signal(signum)
        elif _below_guardian(recursive=False):
            self._early.append(signum)

    def on_news(self, news: News) -> None:
        if news.cause and not self._stopping:
            self._stopping = True
            if self.interrupted:  # only now, or the shell could end before its guardian knew why
                _interrupt_below_shell()

    def on_tick(self) -> None:
        """As a container's first process, reap the orphans that others leave, such as a health check."""
        with contextlib.suppress(ChildProcessError, psutil.Error):
            while os.getpid() == 1 and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if isinstance(self._link, Supervised) and ended.si_pid == self._link.guardian.pid:
                    return  # its supervisor wants its status
                os.waitpid(ended.si_pid, 0)

    def pass_on_interrupt(self) -> None:
        """Die of Ctrl-C ourselves. A shell leaves its loop only for a child that did."""
        if self.interrupted:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            signal.raise_signal(signal.SIGINT)


def _sender_of(info: signal.struct_siginfo) -> str | None:
    if info.si_code == _SI_KERNEL:
        return TERMINAL
    if not info.si_pid:
        return "a process outside this container"
    name = inspection.describe(info.si_pid)
    return f"{'a process that has since ended' if name == '?' else name} (pid {info.si_pid}, uid {info.si_uid})"


def _reader_is_gone() -> bool:
    poller = select.poll()
    poller.register(1, 0)
    return any(event == select.POLLERR for _, event in poller.poll(0))


def _below_guardian(*, recursive: bool) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return [process for guardian in psutil.Process().children() for process in guardian.children(recursive)]
    return []


def _send(processes: list[psutil.Process], signum: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signum)


def _interrupt_below_shell() -> None:
    """A shell doesn't pass Ctrl-C on: it counts on the terminal to have sent it to its children too."""
    for root in _below_guardian(recursive=False):
        with contextlib.suppress(psutil.Error):
            if os.path.basename(root.exe()) in SHELLS:
                _send(root.children(recursive=True), signal.SIGINT)


def _suspend() -> None:
    """Ctrl-Z. The guardian stays awake, so that the tree still goes if we are killed meanwhile."""
    processes = _below_guardian(recursive=True)
    _send(processes, signal.SIGSTOP)
    # Not SIGSTOP: the kernel drops SIGTSTP where there is no shell to continue us.
    signal.raise_signal(signal.SIGTSTP)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
    _send(processes, signal.SIGCONT)
