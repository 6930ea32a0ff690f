"""The forms that change jobs: cancelling one, cancelling a tag's, and resuming."""

from __future__ import annotations

from flask import abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from jobguard._engine import bulk_cancel, lookup
from jobguard._engine.arguments import selection_of
from jobguard._engine.client import Client
from jobguard._model.errors import ConfigError
from jobguard._model.options import parse_overrides
from jobguard._model.states import LIVE
from jobguard._present import advice

_SAMPLE = 10
# The resume form always shows _USUAL_FIELDS, and adds any option that the advice proposes. It accepts all of _FIELDS.
_USUAL_FIELDS = ("max_memory", "max_runtime")
_FIELDS = (*_USUAL_FIELDS, "soft_max_memory", "max_gpu_memory", "needs_memory", "retry_on", "on_shutdown")


def _who() -> str:
    return request.remote_user or f"web:{request.remote_addr}"


class Forms:
    def __init__(self, client: Client, *, read_only: bool) -> None:
        self._client, self._read_only = client, read_only

    def _check_writable(self, instead: str) -> None:
        if self._read_only:
            abort(403, f"This page is read-only. {instead} with the jobguard command.")

    def cancel(self) -> ResponseReturnValue:
        self._check_writable("Cancel the job")
        # Read first: a cancel of an unknown id would be kept.
        record = self._client.get(request.args.get("id", ""))
        to_the_job = redirect(url_for("job", id=record.id), 303)
        if request.method != "POST":
            return to_the_job if record.state.terminal else render_template("cancel.html", record=record)
        reason, kills = request.form.get("reason", "").strip(), "kill" in request.form
        if not record.state.terminal:
            if not reason and not (kills and record.cancel):
                return render_template("cancel.html", record=record, missing=True), 400
            record = self._client.cancel(record.id, reason=reason or None, by=_who(), grace=0 if kills else None)
        # The answer is what counts, since the job may have ended, or someone else cancelled it, since it was read.
        if reason and not (record.cancel and record.cancel.reason == reason):
            return render_template("cancel.html", record=record, unrecorded=reason, killed=kills), 409
        return to_the_job

    def cancel_all(self) -> ResponseReturnValue:
        self._check_writable("Cancel the jobs")
        store, tag = self._client._store, request.args.get("tag", "")
        selection, reason = selection_of(tag=tag), request.form.get("reason", "").strip()
        blind = lookup.why_blind(store)
        if request.method == "POST" and reason:
            count = self._client.cancel_all(tag=tag, reason=reason, by=_who())
            return render_template("cancelled_all.html", tag=tag, count=count, blind=blind)
        # Those that would lose work are shown first.
        sample = [one for state in LIVE[::-1] for one in self._client.list_jobs(tag=tag, state=state, limit=_SAMPLE)]
        missing = request.method == "POST"
        count = len(bulk_cancel.matches(store, selection))
        page = render_template(
            "cancel_all.html", tag=tag, count=count, sample=sample[:_SAMPLE], missing=missing, blind=blind
        )
        return page, 400 if missing else 200

    def resume(self) -> ResponseReturnValue:
        self._check_writable("Resume the job")
        record = self._client.get(request.args.get("id", ""))
        known = self._client._reader.circumstances(record)
        step = advice.for_job(record, known)
        if request.method != "POST":
            if not known.can_resume:
                return redirect(url_for("job", id=record.id), 303)
            fields = {**dict.fromkeys(_USUAL_FIELDS, ""), **(step.options if step else {})}
            return render_template("resume.html", record=record, advice=step, fields=fields)
        fields = {name: request.form[name].strip() for name in _FIELDS if name in request.form}
        try:
            options = parse_overrides({name: text for name, text in fields.items() if text})
        except ConfigError as error:
            return render_template("resume.html", record=record, advice=step, fields=fields, wrong=error), 400
        try:
            self._client._resume(record.id, options, _who())
        except ConfigError as refusal:
            return render_template("notice.html", title="Not resumed", text=refusal, job_id=record.id), 409
        return redirect(url_for("job", id=record.id), 303)
