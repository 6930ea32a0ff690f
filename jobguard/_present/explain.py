"""A record put into words: its evidence and its attempts.

These are pure functions. Their text holds no control characters, and is not escaped for any markup.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from jobguard._model.records import Attempt, CancelRequest, Change, Evidence, GpuRecord, Holder, JobRecord
from jobguard._model.states import State
from jobguard._model.text import listed, one_line, spaced_line
from jobguard._model.units import format_duration, format_size
from jobguard._present import advice
from jobguard._present.circumstances import UNKNOWN, Circumstances
from jobguard._present.comparison import comparison
from jobguard._present.excerpts import LINES_IN_TEXT, last_output, stack_lines
from jobguard._present.figures import status, step_text, time_run, utc, value_text
from jobguard._present.forecasts import runtime
from jobguard._present.remedies import options_text

_ATTEMPTS_IN_TEXT = 10
_NAMES_IN_TEXT = 10
_CHANGES_IN_TEXT = 5
_CHANGE_LABELS = {"limit": "Limits", "resume": "Resumed", "grow": "Grown"}


def title(record: JobRecord) -> str:
    """Such as "train[42]", as the worker's log has it."""
    return f"{one_line(record.name, 100)}[{spaced_line(record.id)}]" if record.name else spaced_line(record.id)


def message(record: JobRecord) -> str:
    """Empty for a new job with a `waiting`, whose message would only claim that it waits for a worker."""
    return "" if record.waiting and not record.attempts else record.message


def seen_from(attempt: Attempt, record: JobRecord) -> JobRecord:
    """The record as if the job had had only that attempt. What belongs to the job as a whole is left out."""
    seen = attempt.evidence
    whole = replace(record, unresponsive=False, cancel=None, hook=None, waiting=None, remembered={}, changes=())
    own = replace(whole, state=attempt.state, reason=attempt.reason, message=attempt.message, attempts=(attempt,))
    return replace(own, warnings=seen.warnings, stack=seen.stack)


def is_past(attempt: Attempt, record: JobRecord) -> bool:
    """Whether the job has moved on from that attempt, so that the job's own advice is no longer about it."""
    return attempt is not record.attempts[-1] or (attempt.state.terminal and attempt.state != record.state)


def tags_text(record: JobRecord) -> str:
    return ", ".join(one_line(tag, 128) for tag in record.tags)


def last_reported(record: JobRecord) -> dict[str, object]:
    """The values of the job's latest progress report, which may be an earlier attempt's."""
    progress = next((attempt.progress for attempt in reversed(record.attempts) if attempt.progress), None)
    return {"step": progress.step, **progress.info} if progress else {}


def reported_text(record: JobRecord, name: str) -> str | None:
    values = last_reported(record)
    return value_text(values[name]) if name in values else None


def gpus_text(attempt: Attempt) -> str:
    """Such as "GPUs 2,3". Empty if it was given none."""
    return f"GPU{'s' * (len(attempt.gpus) > 1)} {','.join(map(str, attempt.gpus))}" if attempt.gpus else ""


def booked_share(gpu: GpuRecord) -> float:
    """Never more than 1, though a kept process is still listed for a moment beside the job that it makes way for."""
    return min(1, round(sum(holder.share for holder in gpu.holders), 3))


def gpu_use(gpu: GpuRecord) -> str:
    """Such as "3 GiB of 16 GiB". Empty with no NVML."""
    if gpu.memory is None:
        return ""
    return f"{'?' if gpu.used is None else format_size(gpu.used)} of {format_size(gpu.memory)}"


def holding(holder: Holder) -> str:
    """What follows a holder's id, such as "(25%, kept process)". Empty for a running job that has the whole GPU."""
    parts = [f"{holder.share * 100:.3g}%"] if holder.share < 1 else []
    parts += ["kept process"] if holder.kept else []
    return f"({', '.join(parts)})" if parts else ""


def some_of(names: Sequence[str]) -> str:
    return listed([spaced_line(name) for name in names], _NAMES_IN_TEXT)


def _use(peak: int, limit: int | None) -> str:
    of_limit = f" of its {format_size(limit)} limit ({peak / limit:.0%})" if limit else ", no limit set"
    return f"peak {format_size(peak)}{of_limit}"


def evidence(record: JobRecord, now: datetime | None = None) -> list[tuple[str, str]]:
    """A label and a text for each known fact about the latest attempt."""
    rows = list(_attempt_rows(record.attempts[-1], record, now)) if record.attempts else []
    if not record.attempts and record.created_at:
        queue = f" in the queue {record.queue}" if record.queue else ""
        rows.append(("Created", f"{utc(record.created_at)}{queue}"))
    if record.tags:
        rows.append(("Tags", tags_text(record)))
    if record.unresponsive:
        rows.append(("Worker", "unresponsive: its heartbeat is overdue, so these figures may be old"))
    if cancel := record.cancel:
        rows.append(("Cancelled", _who_and_when(cancel) + (f": {cancel.reason}" if cancel.reason else "")))
    if (hook := record.hook) and hook.status != "done":
        tried = f" after {hook.tries} {'try' if hook.tries == 1 else 'tries'}" if hook.tries else ""
        rows.append(("on_end", f"{hook.status}{tried}" + (f": {hook.error}" if hook.error else "")))
    if record.remembered:
        rows.append(("Remembered", remembered_text(record)))
    if (older := len(record.changes) - _CHANGES_IN_TEXT) > 0:
        rows.append(("Changes", f"{older} earlier, which `jobguard why --json` lists"))
    rows += map(_change_row, record.changes[-_CHANGES_IN_TEXT:])
    rows += [("Warning", warning) for warning in record.warnings]
    return [(label, one_line(text, 600)) for label, text in rows]


def remembered_text(record: JobRecord) -> str:
    """Each value is cut short, so that a large one doesn't hide the rest."""
    values = ((name, json.dumps(value, ensure_ascii=False)) for name, value in record.remembered.items())
    return ", ".join(f"{one_line(name, 60)}={one_line(value, 200)}" for name, value in values)


def _who_and_when(act: CancelRequest | Change) -> str:
    return " ".join(filter(None, (act.by and f"by {act.by}", act.host and f"from {act.host}", f"at {utc(act.at)}")))


def _change_row(change: Change) -> tuple[str, str]:
    label, who = _CHANGE_LABELS.get(change.kind, "Changed"), one_line(_who_and_when(change), 300)
    return label, f"{who}: {options_text(change.options)}" if change.options else who


def _attempt_rows(attempt: Attempt, record: JobRecord, now: datetime | None) -> Iterator[tuple[str, str]]:
    seen, took = attempt.evidence, runtime(attempt)
    if attempt.started_at:
        text = utc(attempt.started_at) + (f" on {attempt.host}" if attempt.host else "")
        yield "Started", text + (f", queue {record.queue}" if record.queue else "")
    if attempt.gpus:
        yield "Given", gpus_text(attempt)
    times = [] if took is None else [f"ran {format_duration(took)}"]
    if not attempt.state.terminal and (so_far := time_run(attempt, now)) is not None:
        times = [f"has run {format_duration(so_far)}"]
    times += [] if seen.cpu_time is None else [f"{format_duration(seen.cpu_time)} of CPU"]
    if times:
        yield "Time", ", ".join(times)
    if attempt.state.terminal and attempt.state != State.SUCCEEDED and (how := _how_it_ended(seen)):
        yield "Ended", how
    if attempt.progress:
        info = ", ".join(f"{name}={value_text(value)}" for name, value in attempt.progress.info.items())
        yield "Progress", f"step {step_text(attempt.progress)}" + (f" ({info})" if info else "")
    yield from _memory_rows(seen)
    spaces = (("disk", seen.free_disk), ("/dev/shm", seen.free_shm))
    if free := [f"{place} {format_size(size)}" for place, size in spaces if size is not None]:
        yield "Free space", ", ".join(free)


def _how_it_ended(seen: Evidence) -> str:
    parts = [
        seen.signal and f"by {seen.signal}",
        # A Python job's process exits with 0 however the job went.
        seen.exit_code and f"with exit status {seen.exit_code}",
        seen.sender and f"told to stop by {seen.sender}",
        seen.forced and "by force",
    ]
    how = ", ".join(part for part in parts if isinstance(part, str))
    return "; ".join(filter(None, [how, seen.certainty and f"the cause is {seen.certainty}"]))


def _memory_rows(seen: Evidence) -> Iterator[tuple[str, str]]:
    if seen.peak_memory is not None:
        text = _use(seen.peak_memory, seen.memory_limit)
        if seen.memory is not None and format_size(seen.memory) != format_size(seen.peak_memory):
            text += f", last seen at {format_size(seen.memory)}"
        yield "Memory", text + (f", enforced by {seen.enforcement}" if seen.enforcement else "")
    if len(seen.processes) > 1:
        yield "Largest", ", ".join(f"{p.name} (pid {p.pid}) {format_size(p.memory)}" for p in seen.processes[:3])
    if seen.container_limit and seen.container_memory is not None:
        share = f"{seen.container_memory / seen.container_limit:.0%}"
        yield "Container", f"{format_size(seen.container_memory)} of {format_size(seen.container_limit)} ({share})"
    if seen.peak_gpu_memory is not None:
        devices = ", ".join(f"{device} {format_size(size)}" for device, size in seen.gpu_memory.items())
        yield "GPU memory", _use(seen.peak_gpu_memory, seen.gpu_memory_limit) + (devices and f"; last seen: {devices}")
    elif seen.gpu_memory_limit:
        yield "GPU memory", f"no use was measured; the limit is {format_size(seen.gpu_memory_limit)}"


def attempt_line(attempt: Attempt) -> str:
    took, peak = runtime(attempt), attempt.evidence.peak_memory
    parts = [
        status(attempt) + (f" on {one_line(attempt.host, 60)}" if attempt.host else ""),
        gpus_text(attempt),
        None if took is None else f"after {format_duration(took)}",
        f"at step {step_text(attempt.progress)}" if attempt.progress else None,
        None if peak is None else f"peak {format_size(peak)}",
    ]
    return ", ".join(filter(None, parts))


def attempts_with_advice(record: JobRecord, known: Circumstances, most: int) -> list[tuple[Attempt, str | None]]:
    """The last `most` attempts, each with its advice, unless a later one's or the job's next step says the same."""
    step = advice.for_job(record, known)
    said, shown = [step.text if step else ""], []
    for attempt in reversed(record.attempts[-most:]):
        text = advice.for_attempt(attempt, record, known) if is_past(attempt, record) else None
        shown.append((attempt, None if text and any(text in later for later in said) else text))
        said.append(text or "")
    return shown[::-1]


def as_text(record: JobRecord, known: Circumstances = UNKNOWN) -> str:
    """What `jobguard why` says before its next step, as plain text with no chart."""
    said = filter(None, (message(record), record.waiting))
    blocks = [[f"Job {title(record)}: {status(record)}", *(one_line(text, 2000) for text in said)]]
    blocks.append([f"{label}: {text}" for label, text in evidence(record, known.now)])
    if len(record.attempts) > 1:
        attempts = []
        for one, advised in attempts_with_advice(record, known, _ATTEMPTS_IN_TEXT):
            attempts += [f"Attempt {one.number}: {attempt_line(one)}", *([f"  {advised}"] if advised else [])]
        blocks.append(attempts + comparison(record))
    for name, text in last_output(record):
        blocks.append([f"Last {name}:", *(f"  {line[:300]}" for line in text.splitlines()[-LINES_IN_TEXT:])])
    if record.stack:
        blocks.append(["Stack:", *(f"  {line[:300]}" for line in stack_lines(record.stack, LINES_IN_TEXT))])
    return "\n\n".join("\n".join(block) for block in blocks if block)
