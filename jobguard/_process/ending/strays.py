"""Clearing up after a guardian that was killed. It runs in the worker."""

from __future__ import annotations

import contextlib
import os
import signal
import time

import psutil

from jobguard._job import shared_page
from jobguard._process import linux
from jobguard._process.tree import TRACKERS_TIME, is_running, is_tracker


def kill_strays(token: str, session: int) -> None:
    """End the processes of a job whose guardian has been killed, and which are now nobody's descendants.

    They are known by the guardian's session, by the job's page in their memory, or by its address in
    their environment. `session` must not have been reaped yet, so that its id can't have been reused.
    """
    began = time.monotonic()
    strays: set[psutil.Process] = set()
    while (waited := time.monotonic() - began) < 10:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid != os.getpid() and _belongs(process, token, session):
                    strays.update([process, *process.children(recursive=True)])
        strays = set(filter(is_running, strays))
        if not strays:
            return
        for process in strays:
            with contextlib.suppress(psutil.Error):
                if waited > TRACKERS_TIME or not is_tracker(process.pid):
                    process.send_signal(signal.SIGKILL)
        time.sleep(0.01)


def _belongs(process: psutil.Process, token: str, session: int) -> bool:
    return (
        os.getsid(process.pid) == session
        or process.environ().get(shared_page.VARIABLE, "").startswith(f"{token}:")
        or f"jobguard-{token}" in linux.read(f"/proc/{process.pid}/maps")
    )
