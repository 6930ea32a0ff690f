"""What a worker says of an attempt as it starts and ends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jobguard._model.options import Options
from jobguard._model.placing import Lodging
from jobguard._model.states import Ending
from jobguard._model.units import format_duration, format_size
from jobguard._present.figures import NEAR_THE_LIMIT
from jobguard._present.waiting import spot_text


def limits_text(options: Options, lodging: Lodging | None = None) -> str:
    limits = [spot_text(lodging.spot)] if lodging else []
    limits += [f"max_memory {format_size(options.max_memory)}"] if options.max_memory else []
    limits += [f"max_runtime {format_duration(options.max_runtime)}"] if options.max_runtime else []
    return f" ({', '.join(limits)})" if limits else ""


def clearing_memory(ending: Ending, evidence: Mapping[str, Any]) -> Ending:
    """A stop from nobody in particular is often blamed on memory, so say where memory stood.

    Close to the limit it may well be why someone stopped the job, so only the figure is given.
    """
    peak, limit = evidence.get("peak_memory"), evidence.get("memory_limit") or evidence.get("container_limit")
    if peak is None:
        return ending
    of_limit = f" of its {format_size(limit)} limit" if limit else ""
    lead = "Memory" if limit and peak >= NEAR_THE_LIMIT * limit else "Memory was not the cause: it"
    return replace(ending, message=f"{ending.message} {lead} peaked at {format_size(peak)}{of_limit}.")
