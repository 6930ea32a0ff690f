"""What is to be supervised, and within which limits."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jobguard._model.options import Options


@dataclass(frozen=True)
class Limits:
    max_memory: int | None = None
    soft_max_memory: int | None = None
    max_gpu_memory: int | None = None
    max_runtime: float | None = None
    stall_timeout: float | None = None
    grace: float = Options.grace
    on_shutdown: str = Options.on_shutdown

    @classmethod
    def of(cls, options: Options) -> Limits:
        return cls(**{name: getattr(options, name) for name in cls.__dataclass_fields__})


@dataclass(frozen=True)
class Deadline:
    """A time limit that the queue sets, beside `max_runtime`."""

    seconds: float
    message: str
    longest_grace: float
    signal: int | None = None
    """If set, the job only gets this signal, and may carry on."""


class Work:
    """The code of a job. Its methods run in the job's process. To be spawned it must be picklable."""

    keeps_process_state = False
    """True if the process that forks was itself made for this job, so that its signal handlers and its
    random seeds are the job's own."""

    instructions: tuple[type[BaseException], ...] = ()
    """Exceptions that tell the queue what to do, and so stand whatever caused them."""

    declares = False
    """True if `prepare` is going to return options."""

    def install_handlers(self) -> None:
        """Handle the signals of the plan's deadlines, which may be pending already."""

    def prepare(self, *, spawned: bool) -> Mapping[str, Any] | None:
        """Get ready to run. Returns options if they could only be learned here, by importing the job."""
        return None

    def run(self) -> object:
        raise NotImplementedError

    def stand_in(self, result: object, error: Exception) -> object:
        """What to send back in place of a result that pickle refused with `error`."""
        raise error

    def remarks(self) -> Mapping[str, Any]:
        """What else the worker has to know, however `run` ended."""
        return {}

    def queue_timeout_error(self) -> BaseException | None:
        """What the queue raises inside a job that passes the queue's own time limit."""
        return None


def needs_answer(declared: Mapping[str, Any]) -> bool:
    """Whether a job that has declared these options has to wait until they are in force."""
    return bool(declared.keys() - {"on_end"})


class ShutdownFlag:
    """How a worker tells every guardian below it, with no network, that it is going down."""

    WARM, COLD = 1, 2
    COLD_GRACE = 3.0

    def __init__(self) -> None:
        self._shared = mmap.mmap(-1, 1)

    @property
    def level(self) -> int:
        return self._shared[0]

    def raise_to(self, level: int) -> None:
        self._shared[0] = max(level, self._shared[0])

    def lower(self) -> None:
        self._shared[0] = 0


@dataclass(frozen=True)
class Plan:
    work: Work | Sequence[str]
    """Python code, or a command with its arguments."""
    limits: Limits = field(default_factory=Limits)
    deadlines: Sequence[Deadline] = ()
    start_method: str = "auto"
    attempt: Mapping[str, Any] | None = None
    """What `current_attempt()` tells the job."""
    shutdown: ShutdownFlag | None = None
    cgroups: bool = True
    worker_pid: int = field(default_factory=os.getpid)
    """The worker's first process. Only it and its descendants may be moved to another cgroup."""
    warnings: Sequence[str] = ()
