"""Sizes and durations, read as people type them and written as people read them.

The parsers raise `ValueError` with the cause alone. Their caller knows the option's name and adds it.
"""

from __future__ import annotations

import math
import re
from datetime import timedelta
from decimal import Decimal
from numbers import Real

from pytimeparse.timeparse import timeparse

_LONGEST_TEXT = 100
_LARGEST_SIZE = 2**62
_LONGEST_DURATION = 10 * 365 * 86400
_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?"
_PREFIXES = "kmgtp"
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")


def unquote(text: str) -> str:
    """Drop the stray spaces and the pair of quotes that an env file leaves around a value."""
    text = text.strip()
    if len(text) >= 2 and text[0] + text[-1] in _QUOTES:
        return text[1:-1].strip()
    return text


def parse_size(value: object) -> int:
    """Bytes in a number, or in text such as "512MiB", "8 GB", "8Gi" or "1.5g"."""
    unit = ""
    if isinstance(value, str):
        match = re.fullmatch(rf"({_NUMBER}) ?([a-z]*)", _normalise(value))
        if not match:
            raise ValueError("it is not a number with a unit")
        unit = match[2]
        size = Decimal(match[1]) * _multiplier(unit)
    else:
        size = Decimal(_finite(value))
    if size < 1:
        raise ValueError("it must be more than zero")
    if size > _LARGEST_SIZE:
        raise ValueError("it is too large")
    if not unit and size < 1024:
        raise ValueError("a number with no unit means bytes, and no job fits in so few")
    return int(size)


def parse_duration(value: object, *, zero_ok: bool = False) -> float:
    """Seconds in a number, a `timedelta`, or text such as "90s", "1h30m", "2 days" or "01:30:00"."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        seconds = _seconds_in(_normalise(value))
    else:
        seconds = _finite(value)
    if seconds < 0 or (seconds == 0 and not zero_ok):
        raise ValueError("it can't be negative" if zero_ok else "it must be more than zero")
    if seconds > _LONGEST_DURATION:
        raise ValueError("it is longer than ten years")
    return seconds


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1023.5:
            return f"{_rounded(size)} {unit}"
        size /= 1024
    return f"{_rounded(size)} TiB"


def format_duration(seconds: float) -> str:
    if seconds < 0.95:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 119.5:
        return f"{round(seconds, 1 if seconds < 10 else 0):g} s"
    for size, unit, small_size, small_unit in ((86400, "d", 3600, "h"), (3600, "h", 60, "min")):
        if seconds >= size:
            whole, rest = divmod(round(seconds / small_size), size // small_size)
            return f"{whole} {unit} {rest} {small_unit}" if rest else f"{whole} {unit}"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if rest else f"{minutes} min"


def _rounded(number: float) -> str:
    return f"{round(number, 2 if number < 10 else 1 if number < 100 else 0):g}"


def _normalise(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"it is longer than {_LONGEST_TEXT} characters")
    text = " ".join(unquote(text).lower().split())
    if not text:
        raise ValueError("it is empty")
    if re.search(r"\d,\d", text):
        raise ValueError(
            "a comma is ambiguous, since it marks thousands in some countries and decimals in others; "
            "leave it out, or use a point for decimals"
        )
    return text


def _finite(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise ValueError(f"it is a {type(value).__name__}, not a number or text")
    try:
        number = float(value)
    except OverflowError:
        raise ValueError("it is too large") from None
    if not math.isfinite(number):
        raise ValueError("it is not a finite number")
    return number


def _multiplier(unit: str) -> int:
    if unit in ("", "b", "byte", "bytes"):
        return 1
    if unit[0] in _PREFIXES and unit[1:] in ("", "i", "ib", "b"):
        base = 1000 if unit[1:] == "b" else 1024
        return int(base ** (_PREFIXES.index(unit[0]) + 1))
    raise ValueError(f"{unit!r} is not a unit of size")


def _seconds_in(text: str) -> float:
    if match := re.fullmatch(rf"({_NUMBER}) ?(ms)?", text):
        return float(match[1]) / (1000 if match[2] else 1)
    if text.count(":") == 1:
        raise ValueError("it is ambiguous, since it may be hours and minutes or minutes and seconds; give all three")
    # Slurm's days-hours:minutes:seconds.
    text = re.sub(r"^(\d+)-(?=\d+:)", r"\1d ", text).replace(" and ", " ")
    try:
        # pytimeparse rounds down unless the text has a fraction of a second.
        seconds = timeparse(f"{text} 0.0s") or timeparse(text)
    except (ValueError, ArithmeticError):
        seconds = None
    if seconds is None:
        raise ValueError("it is not a duration")
    return float(seconds)
