"""A script: run a server, and end it if its owner dies. Arguments: OWNER_PID SIGNAL COMMAND...

Prints the server's pid, and exits once the server and all its descendants are gone. PDEATHSIG can't do
this: it fires when the starting thread ends, and it doesn't reach the children of a start-up script.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

PR_SET_CHILD_SUBREAPER = 36
ORPHAN_GRACE = 2.0


def end_when_orphaned(owner: int, server: subprocess.Popen[bytes], signum: int) -> None:
    while os.getppid() == owner:
        time.sleep(0.1)
    server.send_signal(signum)
    time.sleep(ORPHAN_GRACE)
    server.kill()


def end_strays() -> None:
    """Kill and reap what the server left. As a subreaper we inherit each generation in turn."""
    with contextlib.suppress(FileNotFoundError):
        while True:
            with open(f"/proc/self/task/{os.getpid()}/children") as listing:
                strays = [int(pid) for pid in listing.read().split()]
            if not strays:
                return
            for pid in strays:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def main(owner: int, signum: int, command: list[str]) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    uid, gid = (int(part) for part in os.environ.pop("KEEPER_RUN_AS", "-1:-1").split(":"))
    identity: dict[str, Any] = {} if uid < 0 else {"user": uid, "group": gid, "extra_groups": []}
    server = subprocess.Popen(command, stdout=sys.stderr, **identity)
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), f"{server.pid}\n".encode())
    threading.Thread(target=end_when_orphaned, args=(owner, server, signum), daemon=True).start()
    server.wait()
    end_strays()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
