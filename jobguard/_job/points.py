"""The numbers of a job's progress reports, on their way to its history.

The guardian only samples the latest report, and would miss a spike. So `progress()` also writes its numbers to a ring
on the shared page. A loop that reports very often writes just the lowest and the highest value of each short stretch.
"""

from __future__ import annotations

import json
import struct
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from jobguard._job import shared_page
from jobguard._job.shared_page import RING, RING_END, Page

_END = struct.Struct("Q")
_LONGEST_STRETCH = 0.02  # seconds, and so the most that is lost with a process that is killed
_STRETCHES = 512  # a stretch is no longer than this share of the reports so far, so that a quick job keeps its detail
_VAST = 1e300
_PLAIN = frozenset({int, float, str, bool, type(None)})

Point = tuple[str, float, float]
"""A name, a step and a value."""

_extremes: dict[str, list[float]] = {}
_reports = _due_after = 0
_due_at = 0.0
_of_attempt = b""


def note(page: Page, step: Any, info: Mapping[str, Any], encoded: bytes) -> None:
    """`encoded` is the same report, in which tensors have already been turned into numbers."""
    global _reports
    if type(step) not in _PLAIN or not _PLAIN.issuperset(map(type, info.values())):
        report = json.loads(encoded)
        step, info = report["step"], report["info"]
    if type(step) not in (int, float) or not -_VAST < step < _VAST:
        return
    _keep_to_attempt(page)
    for name, value in info.items():
        if (type(value) is float or type(value) is int) and -_VAST < value < _VAST:
            if (seen := _extremes.get(name)) is None:
                _extremes[name] = [step, value, step, value]
            elif value < seen[1]:
                seen[:2] = step, value
            elif value > seen[3]:
                seen[2:] = step, value
    _reports += 1
    if _reports >= _due_after or time.monotonic() >= _due_at:
        flush(page)


def _keep_to_attempt(page: Page) -> None:
    """A helper of a kept process isn't told as a job ends, and may still hold some of that one's numbers."""
    global _of_attempt
    if (attempt := shared_page.checksum(page, shared_page.ATTEMPT)) != _of_attempt:
        _of_attempt = attempt
        _extremes.clear()


def flush(page: Page) -> None:
    global _extremes, _due_after, _due_at
    _keep_to_attempt(page)
    extremes, _extremes = _extremes, {}
    _due_after, _due_at = _reports + _reports // _STRETCHES, time.monotonic() + _LONGEST_STRETCH
    if extremes:
        text = json.dumps(extremes.copy(), separators=(",", ":")).encode()  # another thread may still add to it
        _append(page, b"\n%08x%s\n" % (zlib.crc32(text), text))


def end_job(page: Page) -> None:
    global _reports, _due_after
    flush(page)
    _reports = _due_after = 0


def _append(page: Page, line: bytes) -> None:
    """Writers take no lock. Two at the very same moment may spoil a line, which its checksum shows."""
    if len(line) > RING.size // 4:
        return
    (end,) = _END.unpack_from(page, RING_END)
    start = end % RING.size
    before, after = line[: RING.size - start], line[RING.size - start :]
    page[RING.offset + start : RING.offset + start + len(before)] = before
    page[RING.offset : RING.offset + len(after)] = after
    _END.pack_into(page, RING_END, end + len(line))
    if 4 * end // RING.size != 4 * (end + len(line)) // RING.size:
        shared_page.ask_guardian(page, shared_page.RING_FILLS)


class Reader:
    """In the guardian, for one job. What the ring has overwritten since the last call is lost."""

    def __init__(self, page: Page) -> None:
        self._page = page
        (self._read,) = _END.unpack_from(page, RING_END)

    def take(self) -> bytes:
        page = self._page
        page[shared_page.RING_FILLS] = 0
        (end,) = _END.unpack_from(page, RING_END)
        size, self._read = max(0, min(end - self._read, RING.size)), end
        start = (end - size) % RING.size
        before = page[RING.offset + start : RING.offset + min(start + size, RING.size)]
        return before + page[RING.offset : RING.offset + size - len(before)]


def parse(lines: bytes) -> Iterator[Point]:
    for line in lines.split(b"\n"):
        if len(line) > 8 and line[:8] == b"%08x" % zlib.crc32(line[8:]):
            for name, (low_step, low, high_step, high) in json.loads(line[8:]).items():
                yield name, low_step, low
                yield name, high_step, high


def of_report(encoded: str) -> Iterator[Point]:
    """For the latest report, which may not have reached the ring."""
    report = json.loads(encoded)
    for name, value in report["info"].items():
        if all(type(number) in (int, float) and -_VAST < number < _VAST for number in (report["step"], value)):
            yield name, report["step"], value
