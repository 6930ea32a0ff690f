"""What a check reports."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum


class Level(str, Enum):
    OK = "ok"
    NOTE = "note"
    """Nothing is known to be wrong, but the check couldn't tell, or something could be better."""
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str
    fix: str | None = None
