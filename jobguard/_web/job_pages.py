"""The pages of one job: its explanation and curves, and its whole log."""

from __future__ import annotations

from dataclasses import replace

from flask import Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from jobguard._engine import lookup
from jobguard._engine.client import Client
from jobguard._model.errors import ConfigError, JobNotFound
from jobguard._model.records import Attempt, JobRecord
from jobguard._present import advice, excerpts, explain
from jobguard._present.comparison import comparison
from jobguard._present.curve_chart import curve_chart
from jobguard._present.svg_chart import charts_of
from jobguard._store import health, histories

_STACK_LINES = 200
_CURVES = 6  # unless all are asked for, since each is sent again with every update
_SHOWN_APART = ("Progress", "Largest", "Tags")  # rows of the evidence that are cut short to suit a terminal


class JobPages:
    def __init__(self, client: Client) -> None:
        self._client = client

    def job(self) -> ResponseReturnValue:
        job_id, store = request.args.get("id", ""), self._client._store
        try:
            record = self._client.get(job_id)
        except (JobNotFound, ConfigError) as error:
            # An id may begin or end with a space, so it is trimmed only where there is no such job.
            if job_id.strip() not in ("", job_id):
                return redirect(url_for("job", id=job_id.strip(), attempt=request.args.get("attempt")))
            if isinstance(error, JobNotFound) and (blind := lookup.why_blind(store)):
                raise JobNotFound(f"{error} {blind}") from None
            raise
        if full := health.why_full(store):
            record = replace(record, unresponsive=False)  # its worker's heartbeats are being refused
        # An earlier attempt's output and memory are often what explains a retry.
        latest = record.attempts[-1] if record.attempts else None
        attempt = _attempt_asked_for(record)
        known = self._client._reader.circumstances(record)
        step = advice.for_job(record, known) if attempt is latest and (record.state.terminal or not full) else None
        advised = advice.for_attempt(attempt, record, known) if attempt and explain.is_past(attempt, record) else None
        shown = record if attempt is None or attempt is latest else explain.seen_from(attempt, record)
        curves = histories.read(store, [record.id])[0].plain() if attempt else {}
        names = list(curves)[: None if request.args.get("curves") == "all" else _CURVES]
        return render_template(
            "job.html",
            record=record,
            message=explain.message(record),
            attempt=attempt,
            now=known.now,
            charts=charts_of(attempt.evidence) if attempt else [],
            curves=[chart for name in names if (chart := curve_chart(name, {record.id: curves[name]}, [record]))],
            more_curves=len(curves) - len(names),
            evidence=[row for row in explain.evidence(shown, known.now) if row[0] not in _SHOWN_APART],
            comparison=comparison(record),
            next_step=step,
            attempt_advice=None if step and advised and advised in step.text else advised,
            can_resume=known.can_resume,
            stack=excerpts.stack_lines(attempt.evidence.stack or "", _STACK_LINES) if attempt else [],
            full=full,
            live=1 if latest and not latest.state.terminal else 2,
        )

    def log(self) -> str:
        record, attempt = self._attempt()
        number = attempt.number if attempt else None
        passages = [one for one in self._client._reader.passages(record.id, number) if one.lines]
        return render_template("log.html", record=record, attempt=attempt, passages=passages)

    def log_text(self) -> Response:
        record, attempt = self._attempt()
        # Read whole, so that an outage gives an error and not a log that looks complete.
        lines = self._client.logs(record.id, attempt=attempt.number if attempt else None)
        return Response("".join(f"{line}\n" for line in lines), mimetype="text/plain")

    def _attempt(self) -> tuple[JobRecord, Attempt | None]:
        record = self._client.get(request.args.get("id", ""))
        return record, _attempt_asked_for(record)


def _attempt_asked_for(record: JobRecord) -> Attempt | None:
    """The one that the address names, or else the latest."""
    if not (number := request.args.get("attempt")):
        return record.attempts[-1] if record.attempts else None
    attempt = next((one for one in record.attempts if str(one.number) == number), None)
    if attempt is None:
        abort(404, "The job has no such attempt on record.")
    return attempt
