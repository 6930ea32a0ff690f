"""What is known about a job: its record, its attempts and their evidence."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import datetime, timezone
from enum import Enum
from typing import Any

from jobguard._model.states import State


@dataclass(frozen=True)
class Progress:
    """The job's last call of `progress()`."""

    step: Any
    total: Any = None
    info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CancelRequest:
    """Who asked for the job to stop, from where, when and why."""

    by: str | None
    reason: str | None
    host: str | None
    at: datetime


@dataclass(frozen=True)
class ProcessUse:
    """One of the job's processes, and the bytes that it held."""

    pid: int
    name: str
    memory: int


@dataclass(frozen=True)
class Evidence:
    """What the supervisor saw of one attempt. Sizes are bytes, and None means unknown, never zero."""

    certainty: str | None = None
    warnings: tuple[str, ...] = ()
    forced: bool = False
    exit_code: int | None = None
    signal: str | None = None
    sender: str | None = None
    cpu_time: float | None = None
    memory: int | None = None
    peak_memory: int | None = None
    memory_limit: int | None = None
    enforcement: str | None = None
    memory_curve: tuple[tuple[float, int], ...] = ()
    processes: tuple[ProcessUse, ...] = ()
    gpu_memory: Mapping[str, int] = field(default_factory=dict)
    peak_gpu_memory: int | None = None
    gpu_memory_limit: int | None = None
    gpu_memory_curve: tuple[tuple[float, int], ...] = ()
    container_memory: int | None = None
    container_limit: int | None = None
    free_disk: int | None = None
    free_shm: int | None = None
    output: str = ""
    stdout: str = ""
    stderr: str = ""
    stack: str | None = None
    free_memory: int | None = None
    runtime_limit: float | None = None
    queue_runtime_limit: float | None = None
    soft_memory_limit: int | None = None


@dataclass(frozen=True)
class Attempt:
    """One run of the job's code."""

    number: int
    state: State
    reason: str | None = None
    message: str = ""
    host: str | None = None
    started_at: datetime | None = None
    ended_at: datetime | None = None
    progress: Progress | None = None
    evidence: Evidence = field(default_factory=Evidence)
    gpus: tuple[int, ...] = ()
    """The devices that it was given, by the host's numbers."""


@dataclass(frozen=True)
class CurrentAttempt:
    """What a running job knows about itself."""

    job_id: str
    number: int
    previous: Attempt | None
    gpus: tuple[int, ...] = ()
    """The devices that it has been given, by the host's numbers. To CUDA they are 0, 1 and so on."""


@dataclass(frozen=True)
class Stop:
    """What a job is told when it is to stop. The attempt is going to end with this state and reason."""

    state: State
    reason: str | None
    seconds_left: float
    """Until it is killed."""


@dataclass(frozen=True)
class Change:
    """Options that a job was given after it had been sent. Its `kind` is `limit`, `resume` or `grow`."""

    kind: str
    options: Mapping[str, Any]
    by: str | None
    host: str | None
    at: datetime


@dataclass(frozen=True)
class HookStatus:
    """How the job's `on_end` hook has fared: `pending`, `done` or `failed`."""

    status: str
    tries: int = 0
    error: str | None = None


@dataclass(frozen=True)
class JobRecord:
    """A job as it stood when it was read. The figures are those of its latest attempt."""

    id: str
    name: str | None
    queue: str | None
    state: State
    reason: str | None = None
    message: str = ""
    forced: bool = False
    unresponsive: bool = False
    peak_memory: int | None = None
    output: str = field(default="", repr=False)
    stack: str | None = field(default=None, repr=False)
    progress: Progress | None = None
    cancel: CancelRequest | None = None
    attempts: tuple[Attempt, ...] = field(default=(), repr=False)
    warnings: tuple[str, ...] = ()
    hook: HookStatus | None = None
    created_at: datetime | None = None
    ended_at: datetime | None = None
    waiting: str | None = None
    """Why a queued job can't start, if that is more than a busy queue."""
    remembered: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    changes: tuple[Change, ...] = field(default=(), repr=False, hash=False)
    tags: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The whole record as values that `json.dumps` takes. Times are ISO 8601, in UTC."""
        return dict(plain(self))


@dataclass(frozen=True)
class Holder:
    """A job that has a GPU, or a share of one."""

    job_id: str
    share: float
    kept: bool = False
    """The job has ended. Its process was kept, and goes when another job needs the room."""


@dataclass(frozen=True)
class GpuRecord:
    """One device. `uuid`, `memory` and `used` come from NVML, and are None without it."""

    number: int
    uuid: str | None
    memory: int | None
    used: int | None
    holders: tuple[Holder, ...] = ()


@dataclass(frozen=True)
class WorkerRecord:
    """A worker as it stood when it was read. Its `state` is `ready`, `draining`, `cordoned` or `unresponsive`."""

    name: str
    host: str
    queues: tuple[str, ...]
    state: str
    jobs: tuple[str, ...]
    """The ids of those that it holds."""
    gpus: tuple[GpuRecord, ...]
    memory: int
    """The bytes of RAM that its host hands out."""
    version: str
    memory_reserved: int = 0
    """How much of that is set aside for jobs, those of the host's other workers too."""
    reason: str | None = None
    """Why its host is drained or cordoned."""

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(self))


def as_previous(attempts: Sequence[Attempt]) -> Attempt | None:
    """The last of them as the next is to see it. One that died before its first report shows the latest before it."""
    reports = [attempt.progress for attempt in attempts if attempt.progress]
    return replace(attempts[-1], progress=reports[-1] if reports else None) if attempts else None


def plain(value: Any) -> Any:
    if is_dataclass(value):
        return {item.name: plain(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    return value.isoformat() if isinstance(value, datetime) else value


def moment(value: float | str | None) -> datetime | None:
    """A time from seconds since the epoch, as Redis gives it, or from ISO 8601, as `plain` does."""
    if value is None:
        return None
    if isinstance(value, str):
        return datetime.fromisoformat(value)
    return datetime.fromtimestamp(value, timezone.utc)


_EVIDENCE_FIELDS = frozenset(item.name for item in fields(Evidence))


def evidence_from(data: Mapping[str, Any]) -> Evidence:
    """Fields that a later version has added are passed over."""
    known = {name: value for name, value in data.items() if name in _EVIDENCE_FIELDS}
    known["warnings"] = tuple(known.get("warnings", ()))
    known["processes"] = tuple(ProcessUse(p["pid"], p["name"], p["memory"]) for p in known.get("processes", ()))
    for curve in ("memory_curve", "gpu_memory_curve"):
        known[curve] = tuple((point[0], point[1]) for point in known.get(curve, ()))
    return Evidence(**known)


def attempt_from(data: Mapping[str, Any]) -> Attempt:
    progress = data.get("progress")
    return Attempt(
        number=data["number"],
        state=State(data["state"]),
        reason=data.get("reason"),
        message=data.get("message", ""),
        host=data.get("host"),
        started_at=moment(data.get("started_at")),
        ended_at=moment(data.get("ended_at")),
        progress=Progress(progress["step"], progress["total"], progress["info"]) if progress else None,
        evidence=evidence_from(data.get("evidence") or {}),
        gpus=tuple(data.get("gpus") or ()),
    )
