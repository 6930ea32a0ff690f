"""Putting the application together."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from flask import Flask, Response, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from jobguard._engine.client import Client
from jobguard._model.errors import ConfigError, JobNotFound, StoreUnavailable
from jobguard._model.states import State
from jobguard._store.outages import StoreRefused
from jobguard._web import browsing, showing
from jobguard._web.access import Access, token_from_environment
from jobguard._web.changing import Forms
from jobguard._web.job_pages import JobPages
from jobguard._web.pages import Pages

if TYPE_CHECKING:
    from redis import Redis

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # under "no-referrer", browsers send our own forms with Origin: null
}
_LARGEST_FORM = 1 << 16


def create_app(
    url_or_redis: str | Redis | None = None,
    *,
    token: str | None = None,
    read_only: bool = False,
    allowed_hosts: Iterable[str] = (),
) -> Flask:
    """A WSGI application, which may be mounted under any prefix.

    `token` defaults to `JOBGUARD_WEB_TOKEN`. With neither a token nor `allowed_hosts`, it answers this machine
    alone. With `allowed_hosts` and no token, whatever stands in front of it has to sign people in.
    """
    access = Access(token or token_from_environment(), allowed_hosts)
    client = Client(url_or_redis)
    pages, job_pages, forms = Pages(client), JobPages(client), Forms(client, read_only=read_only)

    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = _LARGEST_FORM
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(showing.FILTERS)
    app.jinja_env.globals.update(
        read_only=read_only,
        is_signed_in=access.is_signed_in,
        here=browsing.here,
        STATES=[browsing.ENDED_BADLY, *map(str, State)],
        TIMES=browsing.TIMES,
    )
    app.before_request(access.check)
    app.after_request(_add_headers)
    app.add_url_rule("/", view_func=pages.jobs)
    # The id goes in the query. In a path, browsers and proxies would rewrite ids such as ".." and "a//b".
    app.add_url_rule("/job", view_func=job_pages.job)
    app.add_url_rule("/log", view_func=job_pages.log)
    app.add_url_rule("/log.txt", view_func=job_pages.log_text)
    app.add_url_rule("/tag", view_func=pages.tag)
    app.add_url_rule("/usage", view_func=pages.usage)
    app.add_url_rule("/workers", view_func=pages.workers)
    app.add_url_rule("/cancel", view_func=forms.cancel, methods=["GET", "POST"])
    app.add_url_rule("/cancel-all", view_func=forms.cancel_all, methods=["GET", "POST"])
    app.add_url_rule("/resume", view_func=forms.resume, methods=["GET", "POST"])
    app.add_url_rule("/metrics", view_func=pages.metrics)
    app.add_url_rule("/sign-in", view_func=access.sign_in, methods=["POST"])
    app.add_url_rule("/sign-out", view_func=access.sign_out, methods=["POST"])
    for kind in (HTTPException, ConfigError, JobNotFound, StoreUnavailable):
        app.register_error_handler(kind, _explain)
    return app


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _explain(error: Exception) -> ResponseReturnValue:
    text, outlook = str(error), None
    if isinstance(error, StoreUnavailable):
        status, title = (
            503,
            "Redis is refusing requests" if isinstance(error, StoreRefused) else "Redis is not answering",
        )
        outlook = "Running jobs carry on, with their limits enforced."
        if request.method == "POST":
            done = "resumed" if request.endpoint == "resume" else "cancelled"
            jobs = "Some of the jobs" if request.endpoint == "cancel_all" else "The job"
            outlook = f"{jobs} may not have been {done}. Try again when Redis is back."
    elif isinstance(error, JobNotFound):
        status, title = 404, "No such job"
        outlook = "It may not have been sent yet, or its record may have expired."
    elif isinstance(error, HTTPException):
        status, title, text = error.code or 500, error.name.capitalize(), error.description or ""
    else:
        status, title = 400, "Bad request"
    if request.endpoint in ("metrics", "log_text"):
        return Response(f"{text}\n", status, mimetype="text/plain")
    live = 2 if outlook and request.endpoint in ("jobs", "job", "tag", "workers") else None
    return render_template("notice.html", title=title, text=text, outlook=outlook, live=live), status
