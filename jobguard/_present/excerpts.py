"""The parts of a job's output and stack that an explanation quotes."""

from __future__ import annotations

import re

from jobguard._model.records import JobRecord
from jobguard._model.text import printable

LINES_IN_TEXT = 15

_DUMP_HEADING = re.compile(r"(Current thread.*|Thread 0x.*|Stack )\(most recent call first\):")
# PyTorch appends its C++ stack to an exception's message.
_CPP_STACK = re.compile(r"Exception raised from .*\(most recent call first\):|frame #\d+: .*|<omitting python frames>")


def last_output(record: JobRecord) -> list[tuple[str, str]]:
    """Each stream apart, so that a chatty one can't bury the other's last words."""
    if not record.attempts:
        return []
    seen = record.attempts[-1].evidence
    apart = {line for text in (seen.stdout, seen.stderr) for line in text.splitlines()}
    # What the job logged through its worker is in neither stream.
    logged = [line for line in seen.output.splitlines()[-LINES_IN_TEXT:] if line not in apart]
    streams = [("stdout", seen.stdout), ("stderr", seen.stderr), ("log", "\n".join(logged))]
    return [(name, printable(text).rstrip()) for name, text in streams if text.strip()]


def stack_lines(stack: str, most: int) -> list[str]:
    """The part of a stack that says where the job was, within `most` lines."""
    lines = [line for line in printable(stack).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Extension modules:")]
    heads = [index for index, line in enumerate(lines) if _DUMP_HEADING.fullmatch(line)]
    if not heads:
        if len(lines) > most:  # the end is kept, and the C++ frames would push the exception out of it
            lines = [line for line in lines if not _CPP_STACK.fullmatch(line)]
        return lines if len(lines) <= most else ["...", *lines[1 - most :]]
    # faulthandler puts the innermost frame first, and the thread that matters among the others.
    threads = [lines[start:end] for start, end in zip(heads, [*heads[1:], len(lines)], strict=True)]
    threads.sort(key=lambda thread: not thread[0].startswith("Current"))
    lines = lines[: heads[0]] + [line for thread in threads for line in _job_frames(thread)]
    return lines if len(lines) <= most else [*lines[: most - 1], "..."]


def _job_frames(thread: list[str]) -> list[str]:
    """A forked job's stack goes on into its worker's, which says nothing about the job."""
    # Release 1's records have the first of these.
    ours = r'/jobguard/_process/(child\.py|starting/child\.py|starting/running\.py", line \d+ in run_function)'
    return thread[: next((n for n, line in enumerate(thread) if re.search(ours, line)), None)]
