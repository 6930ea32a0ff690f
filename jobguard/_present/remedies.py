"""From what would help a job to the command that does it."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jobguard._model.options import LIMITS
from jobguard._model.records import JobRecord
from jobguard._model.text import one_line
from jobguard._model.units import format_duration, format_size
from jobguard._present.circumstances import Circumstances

_DURATIONS = ("max_runtime", "stall_timeout", "grace")
_IN_EVIDENCE = {
    "max_memory": "memory_limit",
    "soft_max_memory": "soft_memory_limit",
    "max_gpu_memory": "gpu_memory_limit",
    "max_runtime": "runtime_limit",
}


@dataclass(frozen=True)
class Remedy:
    text: str
    options: Mapping[str, str] = field(default_factory=dict)
    """Those to change, with their values as one types them."""
    resumes: bool = True
    """False where running the same message again can't help."""


@dataclass(frozen=True)
class Advice:
    text: str
    command: tuple[str, ...] = ()
    """The words of the command that acts on it, if one would work now."""
    options: Mapping[str, str] = field(default_factory=dict)
    """Those that the command changes."""

    @property
    def command_line(self) -> str | None:
        return shlex.join(self.command) or None

    def __str__(self) -> str:
        return f"{self.text}\n{self.command_line}" if self.command else self.text


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _flags(options: Mapping[str, str]) -> list[str]:
    return [word for name, value in options.items() for word in (flag(name), value)]


def command(name: str, job_id: str, options: Mapping[str, str]) -> tuple[str, ...]:
    if not job_id.isprintable():  # no command takes such an id
        return ()
    if job_id.startswith("-"):
        return ("jobguard", name, *_flags(options), "--", job_id)
    return ("jobguard", name, job_id, *_flags(options))


def acted_on(remedy: Remedy, record: JobRecord, known: Circumstances) -> Advice:
    """The remedy with the command for the job as it stands now."""
    text, options = remedy.text, remedy.options
    if not record.state.terminal:
        # A job that needs another host can't be helped by a limit alone.
        limits = {} if "needs_memory" in options else {name: options[name] for name in options if name in LIMITS}
        return Advice(text, command("limit", record.id, limits), limits) if limits and known.can_limit else Advice(text)
    if remedy.resumes and known.can_resume:
        return Advice(text, command("resume", record.id, options), options)
    if known.is_command and options:  # its arguments are not kept, so the whole command can't be given
        return Advice(f"{text} Run it again with {shlex.join(_flags(options))}.")
    return Advice(text)


def limit_now(option: str, record: JobRecord, known: Circumstances) -> Any:
    """The job's limit as it stands: what it has been given since it was sent, or else what its latest attempt had."""
    limits = _limits_shown(option, record)
    return known.overrides.get(option, limits[-1] if limits else None)


def _limits_shown(option: str, record: JobRecord) -> list[Any]:
    # An attempt that has only just begun, or was lost at once, has no evidence to show its limit.
    limits = [(getattr(one.evidence, _IN_EVIDENCE[option]), one.evidence) for one in record.attempts]
    return [limit for limit, seen in limits if limit or seen.peak_memory is not None]


def already_raised(option: str, proposed: float, record: JobRecord, known: Circumstances) -> str | None:
    """Says so if the job's limit has been lifted or raised that far, since the proposal could then only lower it."""
    if (now := limit_now(option, record, known)) is None:
        is_lifted = option in known.overrides or any(_limits_shown(option, record))
        return f"{option} has since been lifted." if is_lifted else None
    return f"{option} has since been raised to {_value_text(option, now)}." if now >= proposed else None


def retries(known: Circumstances, state: str, count: int) -> dict[str, str]:
    """`retry_on` is replaced whole, so the job's counts for other states are repeated."""
    return {"retry_on": ",".join(f"{name}={n}" for name, n in {**known.retry_on, state: count}.items())}


def typed_size(size: float, *, at_most: int | None = None) -> str:
    """A round value for an option: the next above `size`, or the next below `at_most`."""
    step, count, unit = (2**30, 1, "GiB") if min(size, at_most or size) > 2**32 else (10 * 2**20, 10, "MiB")
    steps = math.ceil(size / step)
    if at_most and steps * step > at_most:
        steps = max(1, at_most // step)
    return f"{steps * count}{unit}"


def typed_duration(seconds: float) -> str:
    """The next round value above, for an option."""
    size, unit = (3600, "h") if seconds > 3 * 3600 else (60, "m") if seconds > 120 else (1, "s")
    return f"{max(1, math.ceil(seconds / size))}{unit}"


def options_text(options: Mapping[str, Any]) -> str:
    """Parsed options, such as "max_memory 8 GiB, max_runtime lifted"."""
    return ", ".join(f"{name} {_value_text(name, value)}" for name, value in sorted(options.items()))


def _value_text(name: str, value: Any) -> str:
    if value is None:
        return "back to its default" if name in ("grace", "on_shutdown", "start_method") else "lifted"
    if "memory" in name:
        return format_size(value)
    if name in _DURATIONS:
        return format_duration(value)
    if isinstance(value, Mapping):
        return ",".join(f"{state}={count}" for state, count in value.items()) or "lifted"
    return one_line(value, 60)
