"""Running the courier.

A worker forks jobs from other threads at any moment. So apprise, DNS and TLS stay out of it, since a fork would
inherit their locks, and nothing here waits for the end of a pipe, which a forked job would hold open.
"""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_COURIER = str(Path(__file__).with_name("courier.py"))
_LONGEST = 60


def ask_courier(request: dict[str, Any], on_tick: Callable[[], None] = lambda: None) -> dict[str, Any]:
    """The courier's answer, or `OSError` if it gave none. `on_tick` is called every second meanwhile."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = subprocess.Popen(
                [sys.executable, _COURIER, str(_LONGEST)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                close_fds=False,  # selects posix_spawn, which needs no pipe to report a failed exec
            )
        try:
            ours.settimeout(_LONGEST)
            ours.sendall(json.dumps({**request, "path": [str(entry) for entry in sys.path]}).encode() + b"\n")
            return _await_answer(ours, process, on_tick)
        finally:
            process.kill()
            process.wait()


def _await_answer(link: socket.socket, process: subprocess.Popen[bytes], on_tick: Callable[[], None]) -> dict[str, Any]:
    link.settimeout(1)
    deadline = time.monotonic() + _LONGEST
    line = b""
    while time.monotonic() < deadline:
        ended = process.poll() is not None
        with contextlib.suppress(TimeoutError):
            chunk = link.recv(1 << 16)
            line += chunk
            ended = not chunk
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        if ended:
            raise OSError("the sending process ended with no answer")
        on_tick()
    raise TimeoutError(f"there was no answer within {_LONGEST} s")
