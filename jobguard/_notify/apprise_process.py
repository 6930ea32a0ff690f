"""The program that talks to apprise. It reads one line of JSON from the socket on its stdin, and answers there.

`sending` starts it, once for each request. It is run by path and imports nothing of jobguard's.
apprise's own messages may quote a URL, so none of them leaves this process: an answer holds only words from this file.
"""

from __future__ import annotations

import json
import logging
import re
import signal
import socket
import sys
from typing import Any

_CAUSES = {
    r"connection refused": "the connection was refused",
    r"name or service not known|name resolution|nodename nor servname": "its host name was not found",
    r"certificate|\bssl\b|starttls": "TLS could not be set up",
    r"timed out": "it did not answer in time",
    r"\(53[045],|authentication": "it refused the login",
}


class _AppriseLog(logging.Handler):
    """apprise answers only True or False, so its log is the one place that says why a message was not sent."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""

    def emit(self, record: logging.LogRecord) -> None:
        # Other debug messages hold the payload, in which a job's words would pass for the server's.
        if record.levelno >= logging.WARNING or "Exception" in str(record.msg)[:30]:
            self.text += record.getMessage().lower() + "\n"

    def cause(self) -> str:
        if status := re.search(r"error=([1-5]\d\d)\b", self.text):
            return f"it answered with HTTP status {status[1]}"
        known = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, self.text))
        return next(known, "it did not accept the message")


def _cut(text: str, room: int) -> str:
    if len(text) <= room:
        return text
    return text[: room - 3] + "..." if room > 3 else ""


def _fitted(body: str, next_step: str, command: str, room: int) -> str:
    """The body is cut first, and then the next step. A part of a command could still run, so it is whole or absent."""
    end = f"\n{command}" if 0 < len(command) <= room else ""
    if next_step:
        end = f"\n\n{_cut(next_step, room - len(end) - 2)}{end}"
    return (_cut(body, room - len(end)) + end).strip()


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        import apprise
    except ImportError:
        return {"missing": True}
    if "check" in request:
        return {"valid": [apprise.Apprise.instantiate(url) is not None for url in request["check"]]}

    apprise_log = _AppriseLog()
    logging.getLogger("apprise").addHandler(apprise_log)
    logging.getLogger("apprise").setLevel(logging.DEBUG)
    sender = apprise.Apprise(asset=apprise.AppriseAsset(app_id="jobguard", app_desc="jobguard"))
    sender.add(request["url"])
    title = request["title"]
    # A service refuses a message that is too long, and would refuse it again at every retry.
    service: Any = sender[0]
    room = max(service.body_maxlen - len(title) - 8, 40)
    body = _fitted(request["body"], request["next_step"], request["command"], room)
    sent = sender.notify(body=body, title=title, notify_type=request["kind"], body_format="text")
    return {"failure": None if sent else apprise_log.cause()}


def main() -> None:
    # A worker's shutdown signals its whole group, and the last message should still go. The alarm ends us.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_IGN)
    signal.alarm(int(sys.argv[1]))
    with socket.socket(fileno=0) as link, link.makefile("rb") as lines:
        request = json.loads(lines.readline())
        sys.path[:] = request["path"]
        link.sendall(json.dumps(_answer(request)).encode() + b"\n")


if __name__ == "__main__":
    main()
