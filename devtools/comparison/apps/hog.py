"""Takes more memory than its container has. Also a script, whose argument is `kernel` or `sigkill`."""

import os
import signal
import sys

CONTAINER = 400 << 20
_CHUNK = 8 << 20


def grow(killer: str) -> None:
    """With `sigkill` there is no container, and the process does the kernel's part itself."""
    most = 2 * CONTAINER if killer == "kernel" else CONTAINER // 4
    kept = [b"x" * _CHUNK for _ in range(most // _CHUNK)]
    if killer == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise RuntimeError(f"took {len(kept) * _CHUNK} bytes and was not killed")


if __name__ == "__main__":
    grow(sys.argv[1])
