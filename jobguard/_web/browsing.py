"""The lists of jobs: the filters and the place that an address names, and the sections that they select."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from flask import abort, request, url_for

from jobguard._engine import paging
from jobguard._engine.arguments import selection_of
from jobguard._engine.client import Client
from jobguard._model.records import JobRecord
from jobguard._model.states import RETRIABLE, State
from jobguard._store import listing
from jobguard._store.listing import Place, Selection

ROWS, _MOST_ROWS = 30, 1000
ENDED_BADLY = "ended-badly"
TIMES = {"15m": "Last 15 minutes", "1h": "Last hour", "24h": "Last 24 hours", "7d": "Last 7 days"}
# Read apart, so that a job that runs for days isn't pushed off the page by newer ones.
SECTIONS = {
    "running": (State.RUNNING, State.STOPPING),
    "waiting": (State.QUEUED,),
    "ended": tuple(state for state in State if state.terminal),
}


@dataclass(frozen=True)
class Section:
    name: str
    records: list[JobRecord]
    next_page: str | None
    """Its address."""


@dataclass(frozen=True)
class Listing:
    sections: list[Section]
    states: list[str]
    filters: dict[str, str]
    """All but the states, by their names in the address."""
    is_later_page: bool


def here(**changes: Any) -> str:
    """The address of this request, with some of its query changed. None takes a parameter out."""
    known = ("state", "queue", "name", "q", "since", "tag", "host", "rows", "section", "after", "metric", "scale")
    query = {key: values for key in known if (values := [text for text in request.args.getlist(key) if text])}
    return url_for(request.endpoint or "jobs", **{**query, **changes})


def read(client: Client) -> Listing:
    states = [text for text in map(str.strip, request.args.getlist("state")) if text]
    filters = {
        key: text for key in ("q", "name", "queue", "host", "since") if (text := request.args.get(key, "").strip())
    }
    if tag := request.args.get("tag"):  # a space may be part of a tag
        filters["tag"] = tag
    selection = selection_of(
        state=[one for text in states for one in (RETRIABLE if text == ENDED_BADLY else [text])],
        name_part=filters.get("q"),
        **{key: text for key, text in filters.items() if key != "q"},
    )
    rows = min(max(request.args.get("rows", ROWS, type=int), 1), _MOST_ROWS)
    after, only = _place(request.args.get("after")), request.args.get("section")
    if only and only not in SECTIONS:
        abort(400, f"The sections are {', '.join(SECTIONS)}.")
    sections = [_section(client, only, selection, rows, after)] if only else _sections(client, selection, rows, after)
    return Listing([one for one in sections if one.records], states, filters, is_later_page=after is not None)


def _sections(client: Client, selection: Selection, rows: int, after: Place | None) -> list[Section]:
    """They are read in the order of a job's life, so one that moves on meanwhile is met again, and shown there."""
    began = listing.clock(client._store)
    waiting, running, ended = (
        _section(client, name, selection, rows, after) for name in ("waiting", "running", "ended")
    )
    # Only an ending since the reading began replaces a live row. A job with an older ending that is also listed as
    # live has been enqueued in RQ again, and both rows are true.
    just_ended = {record.id for record in ended.records if record.ended_at and record.ended_at.timestamp() >= began}
    started = just_ended | {record.id for record in running.records}
    return [_without(running, just_ended), _without(waiting, started), ended]


def _without(section: Section, job_ids: set[str]) -> Section:
    return replace(section, records=[record for record in section.records if record.id not in job_ids])


def _section(client: Client, name: str, selection: Selection, rows: int, after: Place | None) -> Section:
    states = selection.among(SECTIONS[name])
    # One more than is shown, so that no link leads to an empty page.
    records = client._reader.page(replace(selection, states=states), rows + 1, after) if states else []
    if len(records) <= rows:
        return Section(name, records, None)
    end = paging.place_of(client._store, records[rows - 1])
    return Section(name, records[:rows], here(section=name, after=f"{end.at!r},{end.run},{end.as_of!r}"))


def _place(text: str | None) -> Place | None:
    if not text:
        return None
    try:
        at, run, as_of = text.split(",")
        place = Place(float(at), run, float(as_of))
    except ValueError:
        place = Place(math.nan, "", math.nan)
    if not (0 <= place.at < 1e10 and 0 <= place.as_of < 1e10):
        abort(400, "This address names no place in the list. Start again from its first page.")
    return place
