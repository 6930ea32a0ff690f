"""What really happened, kept in a file, outside Redis. Jobs, hooks and the driver all append to it."""

import json
import os
import threading
import time
from pathlib import Path

NAME = "ledger.jsonl"


def write(folder, event, job=None, **details):
    line = json.dumps({"event": event, "job": job, "at": time.time(), **details}) + "\n"
    descriptor = os.open(Path(folder) / NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, line.encode())  # one write, so that a kill can't tear it
    os.close(descriptor)


class Reader:
    """Follows the ledger as it grows."""

    def __init__(self, folder):
        self._path, self._offset, self._events = Path(folder) / NAME, 0, []
        self._lock = threading.Lock()

    def events(self):
        with self._lock, open(self._path, "ab+") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._offset += len(whole_lines + newline)
            self._events += map(json.loads, whole_lines.splitlines())
            return self._events
