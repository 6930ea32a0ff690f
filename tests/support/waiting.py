import os
import select
import time

import psutil

PATIENCE = float(os.environ.get("TEST_PATIENCE", 90))


def until(condition, what=None, timeout=PATIENCE):
    """Wait for `condition()` to be true, and return it. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(0.02)
    return value


def hold_for(seconds, check):
    """For a test that is about time passing, such as a broker's timeout: `check()` stays true throughout."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert check()
        time.sleep(0.2)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_returned(pid):
    """Whether a job's function is over. Its process has then exited, or no longer prints into its guardian's pipe."""
    try:
        return not is_alive(pid) or not os.readlink(f"/proc/{pid}/fd/1").startswith("pipe:")
    except OSError:  # it has just exited
        return True


def is_readable(file, within=0):
    """By poll(), since a test's process comes to have descriptors above the 1,023 that select() takes."""
    poller = select.poll()
    poller.register(file, select.POLLIN)
    return bool(poller.poll(within * 1000))
