"""The pages about many jobs: the list, a tag, usage, the workers and the metrics."""

from __future__ import annotations

from collections import Counter

from flask import Response, abort, render_template, request

from jobguard._engine import lookup
from jobguard._engine.client import Client
from jobguard._model.states import LIVE
from jobguard._model.text import printable
from jobguard._model.usage import GROUPINGS
from jobguard._present import usage as usage_words
from jobguard._present.curve_chart import curve_chart
from jobguard._store import health, histories, overview
from jobguard._web import browsing, metrics

_MOST_LINES = 100
_USAGE_ROWS = 500


class Pages:
    def __init__(self, client: Client) -> None:
        self._client, self._store = client, client._store

    def jobs(self) -> str:
        return self._list("jobs.html", browsing.read(self._client), live=2)

    def tag(self) -> str:
        if not (tag := request.args.get("tag")):
            abort(400, "Name a tag, as in /tag?tag=sweep-7.")
        listed = browsing.read(self._client)
        started = [record for section in listed.sections for record in section.records if record.attempts]
        # In the order of their creation, so that a job keeps its colour as it ends.
        charted = sorted(started[:_MOST_LINES], key=lambda record: (str(record.created_at), record.id))
        job_ids = [record.id for record in charted]
        curves = {
            job_id: {printable(name): curve for name, curve in history.curves.items()}  # a name goes in an address
            for job_id, history in zip(job_ids, histories.read(self._store, job_ids), strict=True)
        }
        counts = Counter(name for named in curves.values() for name in named)
        usual = "loss" if "loss" in counts else max(counts, key=counts.__getitem__, default="")
        metric, is_logarithmic = request.args.get("metric") or usual, request.args.get("scale") == "log"
        points = {job_id: sorted(named[metric].points) for job_id, named in curves.items() if metric in named}
        return self._list(
            "tag.html",
            listed,
            tag=tag,
            names=sorted(counts),
            metric=metric,
            is_logarithmic=is_logarithmic,
            chart=curve_chart(metric, points, started, logarithmic=is_logarithmic),
            is_partial=len(started) > _MOST_LINES or any(section.next_page for section in listed.sections),
            has_live_jobs=any(section.name != "ended" for section in listed.sections)
            or bool(self._client.list_jobs(tag=tag, state=LIVE, limit=1)),
            live=5,
        )

    def _list(self, template: str, listed: browsing.Listing, **more: object) -> str:
        blind, full = lookup.why_blind(self._store), health.why_full(self._store)
        return render_template(template, listing=listed, address=self._store.address, blind=blind, full=full, **more)

    def usage(self) -> str:
        """It doesn't update itself, since it reads every record of its span."""
        since = request.args.get("since", "").strip() or "7d"
        usage = self._client._reader.usage(since, request.args.get("by") or "name")
        rows = usage.rows[:_USAGE_ROWS]
        return render_template(
            "usage.html", usage=usage, rows=rows, since=since, words=usage_words, groupings=GROUPINGS
        )

    def workers(self) -> str:
        full = health.why_full(self._store)
        return render_template("workers.html", hosts=self._hosts(), address=self._store.address, full=full, live=2)

    def _hosts(self) -> list[overview.Host]:
        return overview.hosts(self._store, self._client.list_workers())

    def metrics(self) -> Response:
        self._store.find_lost()  # a scrape may be the only reader that there is
        text = metrics.exposition(overview.census(self._store), self._hosts())
        return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")
