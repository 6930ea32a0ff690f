"""Who may see the pages, and which requests may change anything."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import socket
from collections.abc import Iterable
from urllib.parse import quote, urlsplit

from flask import Response, abort, current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from jobguard._model.errors import ConfigError
from jobguard._model.units import unquote

_SHORTEST_TOKEN = 16
_SIGNED_IN_FOR = 30 * 86400
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d+)?")
MAKE_A_TOKEN = "Make one with: python -c 'import secrets; print(secrets.token_urlsafe())'"


def token_from_environment() -> str | None:
    return unquote(os.environ.get("JOBGUARD_WEB_TOKEN", "")) or None


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(name: str) -> bool:
    address = _ip_address(name)
    return address.is_loopback if address else name == "localhost"


def _host_name(host: str) -> str | None:
    """The name or address in a Host header."""
    match = _HOST.fullmatch(host.lower())
    return (match[1] or match[2]) if match else None


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Access:
    def __init__(self, token: str | None, allowed_hosts: Iterable[str]) -> None:
        if token is not None and not re.fullmatch(f"[!-~]{{{_SHORTEST_TOKEN},}}", token):
            raise ConfigError(
                f"The web token needs at least {_SHORTEST_TOKEN} ASCII characters, and no spaces. {MAKE_A_TOKEN}"
            )
        self._token = token
        self._hosts = set()
        for host in [allowed_hosts] if isinstance(allowed_hosts, str) else allowed_hosts:
            if (name := _host_name(host)) is None:
                raise ConfigError(f'The allowed host {host!r} is not a host name, such as "jobs.example.com".')
            self._hosts.add(name)

    def _cookie(self) -> tuple[str, str]:
        """Its name and value. They are derived, so that they don't give the token away and every replica accepts them.

        A browser sends a host's cookies to all its ports, so both depend on the address that it has asked for.
        """
        site = request.host.lower() + request.script_root

        def derived(purpose: str) -> str:
            return hmac.new((self._token or "").encode(), f"{purpose} {site}".encode(), "sha256").hexdigest()

        return f"jobguard-{derived('name')[:12]}", derived("signed in")

    def is_signed_in(self) -> bool:
        name, value = self._cookie()
        return bool(self._token) and any(_same(cookie, value) for cookie in request.cookies.getlist(name))

    def check(self) -> ResponseReturnValue | None:
        """Runs before each request. It answers, or aborts, one that may go no further."""
        if request.endpoint == "static":
            return None
        if not self._knows_host(_host_name(request.host)):
            abort(400, "This host name is not allowed. Name it with --allow-host, or in allowed_hosts.")
        if not self._token and not self._hosts and not is_loopback(request.remote_addr or ""):
            abort(403, "With no token set, this page answers only its own machine. Set JOBGUARD_WEB_TOKEN.")
        scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
        if self._token and scheme.lower() == "bearer" and _same(credentials.strip(), self._token):
            return None  # no browser adds this header for another site
        if request.method not in ("GET", "HEAD") and not _from_our_own_page():
            abort(403, "This request did not come from one of jobguard's own pages, so nothing was changed.")
        if self._token and request.endpoint not in ("sign_in", "sign_out"):
            return None if self.is_signed_in() else _ask_for_token(wrong=False)
        return None

    def _knows_host(self, name: str | None) -> bool:
        """A site that points its own name at us (DNS rebinding) can't make the browser send one of these."""
        if name is None:
            return False
        if name in self._hosts or is_loopback(name):
            return True
        return bool(self._token and (_ip_address(name) or name == socket.gethostname().lower()))

    def sign_in(self) -> ResponseReturnValue:
        if self._token is None:
            abort(404)
        if not _same(request.form.get("token", "").strip(), self._token):
            return _ask_for_token(wrong=True)
        response = redirect(_destination(), 303)
        response.set_cookie(
            *self._cookie(),
            max_age=_SIGNED_IN_FOR,
            path=request.script_root or "/",
            secure=request.is_secure or (request.origin or "").startswith("https://"),  # TLS may end at a proxy
            httponly=True,
            samesite="Lax",
        )
        return response

    def sign_out(self) -> ResponseReturnValue:
        response = redirect(url_for("jobs"), 303)
        response.delete_cookie(self._cookie()[0], path=request.script_root or "/")
        return response


def _destination() -> str:
    """Where a sign-in leads. Only the query is taken as given, so that a link can't lead off to another site."""
    if job_id := request.args.get("id"):
        return url_for("job", id=job_id)
    path, _, query = request.args.get("next", "").partition("?")
    pages = {rule.rule: rule.endpoint for rule in current_app.url_map.iter_rules() if "GET" in (rule.methods or ())}
    if pages.get(path, "static") == "static":
        return url_for("jobs")
    return url_for(pages[path]) + (f"?{quote(query, safe='%&=+,/:')}" if query else "")


def _from_our_own_page() -> bool:
    """By headers that no page can set. Browsers send the first to HTTPS and loopback, the second with any POST."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    try:
        return urlsplit(request.origin or "").netloc.lower() == request.host.lower()
    except ValueError:
        return False


def _ask_for_token(*, wrong: bool) -> Response:
    challenge = {"WWW-Authenticate": 'Bearer realm="jobguard"'}
    if request.endpoint == "metrics":
        return Response("Send the web token as a bearer token.\n", 401, challenge, mimetype="text/plain")
    wanted = request.args.get("next") if request.endpoint == "sign_in" else request.full_path
    return Response(render_template("sign_in.html", wrong=wrong, wanted=wanted), 401, challenge)
