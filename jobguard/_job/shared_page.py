"""The page of memory that a job's processes share with their guardian.

Reading or writing it takes no system call, which is what makes `should_stop()` and `progress()` cheap
enough for an inner loop. Forked processes inherit the mapping. Other programs open it by the path in
`JOBGUARD_CONTROL`.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import signal
import struct
import tempfile
import time
import zlib
from typing import NamedTuple

VARIABLE = "JOBGUARD_CONTROL"

# Flags, one byte each.
STOP = 0  # the job has been told to stop, and by which of the kinds below
COOPERATIVE = 1  # some process of the job has called should_stop()
DONE = 2  # the job's function has returned or raised
DELIVERED = 3  # its outcome has been written in full
SIGNALLED = 4  # a SIGTERM that the guardian didn't send has reached the job
PULSE = 5  # progress() has been called since the guardian last looked
TAKEN = 6  # the process has begun to work on the job
WRITTEN = 7  # it has written the queue's own record
IN_OUTAGE = 8  # it has had to wait for Redis since the guardian last looked
LEFT_RUNNING = 9  # it gave up waiting for threads or processes that the job had left
FLUSHING = 10  # nothing that the job had left is running, and only logs and telemetry keep the process from exiting
HAS_REMEMBERED = 11  # remember() has been called since the guardian last looked
WANTS_SCRATCH = 12  # some process of the job waits for its scratch folder
RING_FILLS = 13  # a quarter of the ring has been written
GUARDIAN_SIGNALLED = 14  # the guardian has taken a SIGTERM, and is about to tell the job
TRAINING_STOPPED = 15  # a callback has ended a training for the stop

STOP_PLAIN = 1
STOP_QUEUE_TIMEOUT = 2

_HEADER = struct.Struct("II")


class Slot(NamedTuple):
    offset: int
    size: int


MOST_REMEMBERED = 64 * 1024

TOKEN = Slot(16, 64)
GUARDIAN = Slot(96, 16)  # its pid
GPU_REPORT = Slot(128, 256)
ORDER = Slot(400, 32)  # the number of the one whose values are in REMEMBERED
PROGRESS = Slot(512, 8192)
TIMES = Slot(8960, 128)
CAUSE = Slot(9216, 256)
SCRATCH = Slot(9728, 2048)
SUMMARY = Slot(12288, 128 * 1024)
ATTEMPT = Slot(144 * 1024, 512 * 1024)
REMEMBERED = Slot(660 * 1024, MOST_REMEMBERED + 8), Slot(728 * 1024, MOST_REMEMBERED + 8)
RING_END = 11904  # how many bytes have ever been written to the ring
RING = Slot(796 * 1024, 256 * 1024)
_SIZE = RING.offset + RING.size


class Page(mmap.mmap):
    descriptor: int
    """Of the file that is mapped, for locking it."""


def write(page: mmap.mmap, slot: Slot, data: bytes) -> bool:
    """Store `data` if it fits. Writers take no lock, so a checksum lets the reader spot a torn value."""
    if len(data) > slot.size:
        return False
    framed = _HEADER.pack(len(data), zlib.crc32(data)) + data
    page[slot.offset : slot.offset + len(framed)] = framed
    return True


def read(page: mmap.mmap, slot: Slot) -> bytes | None:
    """The slot's value, or None if it is empty or is being written."""
    length, checksum = _HEADER.unpack_from(page, slot.offset)
    start = slot.offset + _HEADER.size
    data = page[start : start + min(length, slot.size)]
    return data if data and zlib.crc32(data) == checksum else None


def checksum(page: mmap.mmap, slot: Slot) -> bytes:
    """It changes with the slot's value, and is quicker to read."""
    return page[slot.offset : slot.offset + _HEADER.size]


def read_whole(page: mmap.mmap, slot: Slot) -> bytes | None:
    """For a slot that the guardian writes: None only if it is empty."""
    for _ in range(1000):
        if (data := read(page, slot)) or not _HEADER.unpack_from(page, slot.offset)[0]:
            break
        time.sleep(0.001)
    return data


def ask_guardian(page: mmap.mmap, flag: int) -> None:
    """Raise a flag, and have the guardian look now. It wakes for SIGCHLD, which harms no other process."""
    was_raised, page[flag] = page[flag], 1
    if not was_raised and (pid := read(page, GUARDIAN)):
        with contextlib.suppress(OSError):  # we run as another user, so it finds the flag at its next turn
            os.kill(int(pid), signal.SIGCHLD)


def clear(page: mmap.mmap) -> None:
    """Wipe what one job has left, before the next."""
    page[: TOKEN.offset] = bytes(TOKEN.offset)
    for slot in (ORDER, GPU_REPORT, PROGRESS, TIMES, CAUSE, SCRATCH, SUMMARY, ATTEMPT, *REMEMBERED):
        write(page, slot, b"")


def scratch_file(name: str) -> int:
    """A descriptor of a nameless file: in memory where Linux allows, so that a full disk can't matter."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create(name)
    descriptor, path = tempfile.mkstemp(prefix=name)
    os.unlink(path)
    return descriptor


class Control(NamedTuple):
    page: Page
    address: str
    path_to_remove: str | None


def file_for(token: str) -> int:
    """An empty file for a page. Its name shows in the maps of each process that has the page."""
    return scratch_file(f"jobguard-{token}")


def create(token: str, kind: type[Page] = Page, file: int | None = None) -> Control:
    """Make a page, in `file` if possible. It can be opened by its address for as long as the calling process lives."""
    removable = None
    if os.path.isdir("/proc/self/fd"):
        descriptor = file_for(token) if file is None else file
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
    else:
        descriptor, path = tempfile.mkstemp(prefix=f"jobguard-{token}")
        removable = path
    os.ftruncate(descriptor, _SIZE)
    page = kind(descriptor, _SIZE)
    page.descriptor = descriptor
    write(page, TOKEN, token.encode())
    return Control(page, f"{token}:{path}", removable)


def attach(address: str) -> Page | None:
    """Open a page by its address. A stale address may name some other file, so the token is checked."""
    token, _, path = address.partition(":")
    try:
        if os.stat(path).st_size != _SIZE:
            return None
        with open(path, "r+b") as file:
            page = Page(file.fileno(), _SIZE)
            if read(page, TOKEN) != token.encode():
                return None
            page.descriptor = os.dup(file.fileno())
    except (OSError, ValueError):
        return None
    return page
