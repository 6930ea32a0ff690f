"""Reading a job's log, and following it across its attempts. The client calls it, in the caller's thread."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from jobguard._model.errors import ConfigError, JobNotFound, StoreUnavailable
from jobguard._model.logs import MARKS
from jobguard._model.records import Attempt, JobRecord
from jobguard._model.text import printable
from jobguard._model.units import format_size
from jobguard._store import logs
from jobguard._store.outages import LONGEST_FOR_READERS
from jobguard._store.store import Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_POLL = 0.25
_RESTORING = 15.0  # seconds in which a live job's worker gives its record back to a Redis that has lost it
_MARKS = b"".join(MARKS.values())


@dataclass(frozen=True)
class Passage:
    """Lines that follow each other in one attempt's log. While following, it may have none."""

    attempt: Attempt
    lines: Sequence[str]
    is_gap: bool = False
    """Its one line is ours, and says what was left out."""


class _Cursor:
    """How far one attempt's log has been read."""

    def __init__(self, stream: str | None) -> None:
        self._stream, self._log_id, self._offset = stream, "", 0

    def read(self, store: Store, stored: Stored, attempt: Attempt, *, is_last: bool) -> Iterator[Passage]:
        """`stored` must have been read before this is called, so that the log has all that it says."""
        log_id, size = stored.log_of(attempt.number) or (self._log_id, self._offset)
        if log_id != self._log_id:
            self._log_id, self._offset = log_id, 0
        for piece in logs.read(store, log_id, self._offset) if size > self._offset else ():
            missing, self._offset = piece.start - self._offset, piece.end
            if missing:
                yield _gap(attempt, missing)
            yield Passage(attempt, self._lines(bytes(piece.data)))
        has_nothing = not self._offset
        if is_last and size > self._offset:
            missing, self._offset = size - self._offset, size
            yield _gap(attempt, missing, " This is its end, from the job's record." if has_nothing else "")
        # Release 1 stores no log, and one may have been dropped to make room.
        tail = getattr(attempt.evidence, self._stream or "output") if is_last and has_nothing else ""
        yield Passage(attempt, printable(tail).removesuffix("\n").split("\n") if tail else ())

    def _lines(self, data: bytes) -> list[str]:
        lines = data.split(b"\n")[:-1]
        if self._stream:
            lines = [line for line in lines if line[: len(line) - len(line.lstrip(_MARKS))] == MARKS[self._stream]]
        text = b"\n".join(line.lstrip(_MARKS) for line in lines).decode(errors="replace")
        return printable(text).split("\n") if lines else []


def _gap(attempt: Attempt, size: int, more: str = "") -> Passage:
    return Passage(attempt, [f"[jobguard: {format_size(size)} of the log was left out here.{more}]"], is_gap=True)


def check_attempt(record: JobRecord, number: object) -> None:
    if number is not None and (isinstance(number, bool) or number not in [one.number for one in record.attempts]):
        kept = ", ".join(str(attempt.number) for attempt in record.attempts) or "none"
        raise ConfigError(f"Job {record.id} has no attempt {number!r} on record. It has: {kept}.")


def read(store: Store, stored: Stored, number: int, stream: str | None) -> Iterator[Passage]:
    for attempt in stored.record.attempts:
        if attempt.number == number:
            yield from _Cursor(stream).read(store, stored, attempt, is_last=True)


def follow(
    store: Store,
    look: Callable[[], tuple[Stored | None, JobRecord | None]],
    first: int,
    last: float,
    stream: str | None,
    on_outage: Callable[[StoreUnavailable], object],
) -> Iterator[Passage]:
    """The attempts from `first` to `last`. `look` gives the job's present run, and its record."""
    cursor, run, is_away = _Cursor(stream), None, False
    answered_at = known_at = time.monotonic()
    while True:
        try:
            stored, record = look()
            known_at = time.monotonic() if record or is_away else known_at
            if time.monotonic() - known_at > _RESTORING:
                raise JobNotFound("The job's record has gone from Redis, and no worker has written it again.")
            has_ended = bool(record and record.state.terminal)
            if stored and run not in (None, stored.run) and not stored.is_resumed:
                # The id has been sent anew, so the run that we follow has ended. It is kept for some minutes.
                stored, has_ended = store.read_run(run), True
            run = stored.run if stored else run
            for attempt in stored.record.attempts if stored else ():
                if stored and first <= attempt.number <= last:
                    yield from cursor.read(store, stored, attempt, is_last=attempt.state.terminal)
                    if attempt.state.terminal:
                        cursor, first = _Cursor(stream), attempt.number + 1
        except StoreUnavailable as error:
            if time.monotonic() - answered_at > LONGEST_FOR_READERS:
                raise
            log.debug("Still following a log, through an outage: %s", error)
            if not is_away:
                on_outage(error)
            is_away = True
        else:
            if has_ended or first > last:
                return
            answered_at, is_away = time.monotonic(), False
        time.sleep(_POLL)
