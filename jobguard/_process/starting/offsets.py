"""Giving each job's process its own position in the files that the worker has open for reading.

A fork copies Python's buffer of a file, and shares the kernel's offset. Once one job had read on, the next would find
the two at odds, and get wrong data with no error.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat

from jobguard._process import linux

# A fork hook of the application's may open the file anew, under the same descriptor. So each opening that is noted gets
# a mark, which changes nothing for a regular file: its signal for asynchronous I/O is set to the default one.
_MARK = signal.SIGIO

_noted: list[tuple[int, int]] = []


def note() -> None:
    """In the worker, just before it is copied, since it may read on before its copy has looked."""
    _noted.clear()
    if not hasattr(fcntl, "F_SETSIG"):  # only Linux has it, and the /proc through which a file is opened again
        return
    for descriptor, status in linux.descriptors():
        with contextlib.suppress(OSError):  # another thread has just closed it
            is_data = descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_size
            if is_data and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, _MARK)
                _noted.append((descriptor, os.lseek(descriptor, 0, os.SEEK_CUR)))


def unshare() -> None:
    """In the job's process. A file with a lock stays shared, since the lock belongs to that opening of it."""
    for descriptor, offset in _noted:
        with contextlib.suppress(OSError):  # it has been closed since, or can't be opened again, and stays as it is
            is_same = fcntl.fcntl(descriptor, fcntl.F_GETSIG) == _MARK
            if is_same and "\nlock:" not in linux.read(f"/proc/self/fdinfo/{descriptor}"):
                with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
                    own.seek(offset)
                    os.dup2(own.fileno(), descriptor, inheritable=os.get_inheritable(descriptor))
