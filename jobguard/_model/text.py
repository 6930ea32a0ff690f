"""Making text that a job or a user supplied safe to store and to show."""

from __future__ import annotations

import re
from collections.abc import Sequence

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~])")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop terminal escapes, and replace other control characters. Newlines and tabs stay."""
    return _CONTROLS.sub("\ufffd", _ESCAPES.sub("", text))


def one_line(text: object, limit: int = 500) -> str:
    return _within(printable(" ".join(str(text)[: limit * 4].split())), limit)


def spaced_line(text: str, limit: int = 512) -> str:
    """As `one_line`, but every space stays. It is for a job's id, which must still match when it is copied."""
    return _within(printable(re.sub(r"\s", " ", text[: limit * 4])), limit)


def _within(line: str, limit: int) -> str:
    return line if len(line) <= limit else line[: limit - 3] + "..."


def clipped(text: str, limit: int) -> str:
    """Keep the start and the end of a long text, such as a traceback, within about `limit` characters."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
    return printable(text)


def sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else text + "."


def listed(texts: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 2 more"."""
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")
