"""What is to be supervised, and within which limits. Adapters subclass `Work` and `Role`."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jobguard._job import shared_page
from jobguard._model.dispositions import Interpretation
from jobguard._model.options import Layer, Options
from jobguard._model.settings import Settings

if TYPE_CHECKING:
    from jobguard._process.starting.running import RunningJob


@dataclass(frozen=True)
class Limits:
    max_memory: int | None = None
    soft_max_memory: int | None = None
    max_gpu_memory: int | None = None
    max_runtime: float | None = None
    stall_timeout: float | None = None
    grace: float = Options.grace
    on_shutdown: str = Options.on_shutdown
    max_jobs_per_process: int | None = 1

    @classmethod
    def of(cls, options: Options) -> Limits:
        return cls(**{name: getattr(options, name) for name in cls.__dataclass_fields__})

    @property
    def lower_memory_limit(self) -> int | None:
        return min(filter(None, (self.max_memory, self.soft_max_memory)), default=None)


@dataclass(frozen=True)
class Deadline:
    """A time limit that the queue sets, beside `max_runtime`."""

    seconds: float
    message: str
    longest_grace: float
    signal: int | None = None
    """If set, the job only gets this signal, and may carry on."""


class Work:
    """The code of a job. Its methods run in the job's process.

    As it stands it is the job's function alone, and the worker does all that surrounds it. An adapter whose job's
    process runs the queue's own code too overrides `perform`. To be spawned, or sent to a slot, it must be picklable.
    """

    keeps_process_state = False
    """True if the process that forks was itself made for this job, so that its signal handlers and its
    random seeds are the job's own."""

    instructions: tuple[type[BaseException], ...] = ()
    """Exceptions that tell the queue what to do, and so stand whatever caused them."""

    declares = False
    """True if `prepare` is going to return options."""

    def perform(self, job: RunningJob) -> None:
        job.hand_over(job.run_function())

    def install_handlers(self) -> None:
        """Handle the signals of the plan's deadlines, which may be pending already."""

    def prepare(self, *, spawned: bool) -> Layer | None:
        """Get ready to run. Returns options if they could only be learned here, by importing the job."""
        return None

    def run(self) -> object:
        raise NotImplementedError

    def interpret(self, value: object, error: BaseException | None) -> Interpretation:
        """What the queue makes of the result or the exception."""
        return Interpretation()

    def stand_in(self, result: object, error: Exception) -> object:
        """What to send back in place of a result that pickle refused with `error`."""
        raise error

    def reply(self) -> Mapping[str, Any]:
        """What else the adapter's code in the worker has to know."""
        return {}

    def queue_timeout_error(self) -> BaseException | None:
        """What the queue raises inside a job that passes the queue's own time limit."""
        return None


class Role:
    """What makes a slot's processes worker processes of a queue. To be spawned it must be picklable."""

    spawn = False
    """Each process is a new interpreter, because the worker holds something that a fork breaks."""

    @property
    def starts_application(self) -> bool:
        """Whether `start` runs code of the application's."""
        return False

    def warm_up(self) -> None:
        """Run once in the guardian: load what every job's process would otherwise load for itself on first use."""
        socket.getaddrinfo("127.0.0.1", 0)  # which loads a codec and the resolver, and asks no server

    def start(self, *, spawned: bool) -> None:
        """Run in each process before its first job, and often while the slot is still idle."""

    def exit(self) -> None:
        """Run in each process after its last job."""


def needs_answer(declared: Layer) -> bool:
    """Whether a job that has declared these options has to wait until they are in force."""
    return bool(declared.keys() - {"on_end"})


class ShutdownFlag:
    """How a worker tells every guardian below it, with no network, that it is going down."""

    WARM, COLD = 1, 2
    COLD_GRACE = 3.0

    def __init__(self) -> None:
        self._make()

    def _make(self) -> None:
        self._maker, self._file = os.getpid(), shared_page.scratch_file("jobguard-shutdown")
        os.ftruncate(self._file, 1)
        self._shared = mmap.mmap(self._file, 1)
        self.address = f"/proc/{os.getpid()}/fd/{self._file}"

    def follow(self, address: str) -> None:
        """Become one with the flag at that address, in a process that was not forked from its maker."""
        if address != self.address:
            with contextlib.suppress(OSError), open(address, "r+b") as file:  # a system with no /proc
                self._shared, self.address = mmap.mmap(file.fileno(), 1), address

    @property
    def owner(self) -> int:
        """The process that raises it."""
        return int(self.address.split("/")[2])

    @property
    def level(self) -> int:
        return self._shared[0]

    def raise_to(self, level: int) -> None:
        self._shared[0] = max(level, self._shared[0])

    def reset(self) -> None:
        """As a worker starts. A launcher may have forked several, and one's shutdown is not the others'."""
        if self._maker != os.getpid():
            self._make()
        self._shared[0] = 0


@dataclass(frozen=True)
class Terms:
    """All that a guardian has to know of one job."""

    limits: Limits = field(default_factory=Limits)
    deadlines: Sequence[Deadline] = ()
    attempt: Mapping[str, Any] | None = None
    """What `current_attempt()` tells the job."""
    remembered: bytes | None = None
    """What earlier attempts have remembered, as JSON."""
    warnings: Sequence[str] = ()
    cgroups: bool = True
    worker_pid: int = field(default_factory=os.getpid)
    """The worker's first process. Only it and its descendants may be moved to another cgroup."""
    hook_timeout: float = Settings.hook_timeout
    """For all that follows the job's function in its process: the queue's write, the hooks and the exit handlers."""
    start_up_timeout: float = 600.0
    """For `Role.start`, if that is still under way when the job comes."""
    set_up_timeout: float | None = None
    """For the queue's code and the hooks that come before the job's function."""
    largest_kept: int | None = None
    """The queue's own limit on the resident size of a process that is to take another job."""
    spawn: bool = False
    """In a slot: the job asks for a new interpreter, even if a fork would do."""
    gpus: str | None = None
    """The job's CUDA_VISIBLE_DEVICES. With None it sees what the worker does."""
    is_booked: bool = False
    """GPUs or RAM are set aside for the job, and for its process if that is kept."""


@dataclass(frozen=True)
class Plan:
    work: Work | Sequence[str]
    """Python code, or a command with its arguments."""
    terms: Terms = field(default_factory=Terms)
    start_method: str = "auto"
