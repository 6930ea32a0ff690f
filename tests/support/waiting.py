import os
import time

import psutil

PATIENCE = float(os.environ.get("TEST_PATIENCE", 60))


def until(condition, what=None, timeout=PATIENCE):
    """Wait for `condition()` to be true, and return it. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(0.02)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
