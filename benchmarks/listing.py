"""How long `ls`, the list page and /metrics take with 100,000 records stored.

Run it alone with `python -m benchmarks.listing [RECORDS]`.
"""

from __future__ import annotations

import sys
from typing import Any

from benchmarks.stocking import Action, report, stocked
from jobguard import Client, State
from jobguard._queues.rq import lookup
from jobguard._store import listing, overview
from jobguard._store.store import Store
from jobguard._web.browsing import ROWS, SECTIONS
from jobguard.web import create_app


def _cases(url: str) -> dict[str, tuple[Action, Action]]:
    client, store, browser = Client(url), Store(url), create_app(url).test_client()

    def read(selection: listing.Selection, limit: int) -> None:
        store.sweep()
        listing.select(store, selection, limit)
        if not selection.states or State.QUEUED in selection.states:
            lookup.waiting(store, selection, limit)

    def ls(state: State | None = None, **filters: Any) -> tuple[Action, Action]:
        selection = listing.Selection([state] if state else [], **filters)
        return lambda: read(selection, 100), lambda: client.list_jobs(state=state, **filters)

    def read_sections() -> None:
        for states in SECTIONS.values():
            read(listing.Selection(states), ROWS + 1)

    def fetch(path: str) -> None:
        if (status := browser.get(path).status_code) != 200:
            raise RuntimeError(f"{path} answered {status}")

    return {
        "ls": ls(),
        "ls --state running": ls(State.RUNNING),
        "ls --state succeeded": ls(State.SUCCEEDED),
        "ls --state oom": ls(State.OOM),
        "ls --queue": ls(queue="queue-3"),
        "ls --name": ls(name="tasks.train_7"),
        "ls --name, with no match": ls(name="tasks.other"),
        "ls --state --queue --since": ls(State.CRASHED, queue="queue-3", since=3600),
        "list page": (read_sections, lambda: fetch("/")),
        "/metrics": (lambda: (store.sweep(), overview.census(store)), lambda: fetch("/metrics")),
    }


def main(records: int = 100_000) -> None:
    with stocked(records) as url:
        print("The aims are 100 ms on the store, and 10 ms for any one command.")
        report(url, _cases(url))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
