"""What really happened, kept in a file, outside Redis. Jobs, hooks and the driver all append to it."""

import json
import os
import time
from pathlib import Path

NAME = "ledger.jsonl"


def write(folder, event, job=None, **details):
    line = json.dumps({"event": event, "job": job, "at": time.time(), **details}) + "\n"
    descriptor = os.open(Path(folder) / NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, line.encode())  # one write, so that a kill can't tear it
    os.close(descriptor)


def read(folder, skip=0):
    path = Path(folder) / NAME
    return [json.loads(line) for line in path.read_text().split("\n")[skip:-1]] if path.exists() else []
