"""Changing the limits of a live job. The client calls it, in the caller's thread."""

from __future__ import annotations

from collections.abc import Mapping

from jobguard._model import options
from jobguard._model.errors import ConfigError, JobNotFound
from jobguard._model.options import LIMITS, Layer
from jobguard._model.placing import WHOLE, Booking, Ledger
from jobguard._model.records import Attempt
from jobguard._model.text import one_line
from jobguard._model.units import format_size
from jobguard._store import changes, fleet
from jobguard._store.changes import Answer, Request
from jobguard._store.room import room_of
from jobguard._store.store import Store
from jobguard._store.stored import Phase, Stored


def parse_limits(limits: Mapping[str, object]) -> Layer:
    layer, names = options.parse_layer(limits), ", ".join(LIMITS)
    if not layer:
        raise ConfigError(f"No limit was given. The limits are {names}.")
    for name in layer.keys() - LIMITS:
        raise ConfigError(f"{name} can't be changed while a job is live. The limits that can are {names}.")
    if layer.get("grace", 0) is None:  # it would go back to the default, and so kill a job that is saving
        raise ConfigError('grace can\'t be lifted, since a stop has to end. Give a duration, such as "1h".')
    return layer


def set_limits(store: Store, stored: Stored, request: Request) -> Stored:
    while not stored.state.terminal:
        if stored.phase is Phase.RUNNING:
            _check_running(store, stored, request.options)
        elif wanted := request.options.get("max_memory"):
            _check_waiting(store, stored, wanted)
        answer, now = changes.set_limits(store, stored, request)
        if now is None:
            raise JobNotFound(f"The record of job {stored.id} has expired.")
        if answer == Answer.GO:
            return now
        stored = now.as_decided() if answer == Answer.ENDED else now
    raise ConfigError(
        f"Job {stored.id} has ended as {stored.state}, so its limits can't be changed. "
        "A job that ended badly can be resumed with other limits."
    )


def _check_waiting(store: Store, stored: Stored, wanted: int) -> None:
    """Its host is not known yet, so the largest that serves its queue is the measure."""
    largest = fleet.most_memory(store, room_of(stored.realm, stored.queue))
    if largest and wanted > largest:
        raise ConfigError(
            f"max_memory={format_size(wanted)} is more than any host of the job's queue has. "
            f"The largest has {format_size(largest)}."
        )


def _check_running(store: Store, stored: Stored, limits: Layer) -> None:
    attempt = stored.record.attempts[-1]
    host, seen = one_line(attempt.host, 100), attempt.evidence
    if stored.host_memory is None:
        raise ConfigError(f"The worker on {host} has an older jobguard, which can't change a running job's limits.")
    ledger = fleet.ledger_of(store, attempt.host or "", stored.now)
    for name, in_force, room in (
        ("max_memory", seen.memory_limit, room_in_ram(stored, attempt, ledger)),
        ("max_gpu_memory", seen.gpu_memory_limit, _room_on_gpus(stored, ledger)),
    ):
        if room is not None and (limits.get(name) or 0) > max(room, in_force or 0):
            raise ConfigError(
                f"{name}={format_size(limits[name])} is more than {host} has free. The job can have up to "
                f"{format_size(room)} there, with what it holds now. Nothing was changed."
            )


def room_in_ram(stored: Stored, attempt: Attempt, ledger: Ledger) -> int:
    """Other jobs take RAM both by using it and by having it set aside."""
    seen, others = attempt.evidence, sum(one.spot.memory for one in ledger.bookings if _is_others(one, stored))
    unbooked = max(0, (stored.host_memory or 0) - others)
    return unbooked if seen.free_memory is None else min(unbooked, (seen.memory or 0) + seen.free_memory)


def _room_on_gpus(stored: Stored, ledger: Ledger) -> int | None:
    """On the fullest of the job's devices. None unless it was given some, and their size is known."""
    own = [gpu for one in ledger.running if one.job_id == stored.id for gpu in one.spot.gpus]
    others = [one.spot for one in ledger.bookings if _is_others(one, stored)]
    rooms = (gpu.memory * (WHOLE - sum(spot.share_of(gpu) for spot in others)) // WHOLE for gpu in own if gpu.memory)
    return min(rooms, default=None)


def _is_others(booking: Booking, stored: Stored) -> bool:
    """A process that was kept gives way."""
    return booking.job_id != stored.id and not booking.kept
