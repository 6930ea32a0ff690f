"""The text of a notification: `why`'s explanation for one ending, a digest of several, and any host's cordon."""

from __future__ import annotations

import logging
import re
from collections import Counter
from dataclasses import dataclass, replace

from jobguard._model.errors import StoreUnavailable
from jobguard._model.records import JobRecord
from jobguard._model.states import State
from jobguard._model.text import one_line, spaced_line
from jobguard._notify.briefing import circumstances_of
from jobguard._present import advice, explain, figures
from jobguard._present.remedies import Advice
from jobguard._store.endings import Backlog, Cordon, Entry
from jobguard._store.store import Store
from jobguard._store.stored import Stored

log = logging.getLogger("jobguard")

_LISTED = 20
_KINDS = {State.SUCCEEDED: "success", State.KILLED_BY_USER: "warning"}

# Chat services differ in their escapes, some have none, and apprise turns some escaped mentions back into live
# ones. A look-alike character is inert everywhere. An underscore within a word means nothing, and so stays.
_LOOK_ALIKES = {
    "<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}",
    ">": "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}",
    "@": "\N{FULLWIDTH COMMERCIAL AT}",
    "*": "\N{ASTERISK OPERATOR}",
    "`": "\N{MODIFIER LETTER GRAVE ACCENT}",
    "~": "\N{TILDE OPERATOR}",
    "|": "\N{DIVIDES}",
    "#": "\N{FULLWIDTH NUMBER SIGN}",
    "_": "\N{MODIFIER LETTER LOW MACRON}",
    "(": "\N{FULLWIDTH LEFT PARENTHESIS}",
}
_MARKUP = re.compile(r"[<>@*`~|#]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")


@dataclass(frozen=True)
class Message:
    title: str
    body: str
    kind: str
    """apprise's word for it, which picks the colour."""
    next_step: str = ""
    command: str = ""
    """These two follow the body. They are apart from it so that they outlast a cut to the service's length."""

    def defused(self) -> Message:
        """With nothing that a chat service would take for a mention or for markup."""
        # A command with a look-alike in it would name another job, so it is left out.
        command = "" if _MARKUP.search(self.command) else self.command
        return Message(_defused(self.title), _defused(self.body), self.kind, _defused(self.next_step), command)


def _defused(text: str) -> str:
    return _MARKUP.sub(lambda match: _LOOK_ALIKES[match[0]], text)


def compose(backlog: Backlog, store: Store) -> Message:
    # A cordon comes first, since the endings around it could otherwise bury it.
    parts = [_of_cordons(backlog.cordons)] if backlog.cordons else []
    parts += [_of_endings(backlog.entries, store)] if backlog.entries else []
    *earlier, last = parts
    blocks = [*(text for part in earlier for text in (part.body, part.next_step)), last.body]
    if backlog.overflowed:
        blocks.insert(0, "More jobs may have ended before this: too many ended while nothing could be sent.")
    title = f"[jobguard] {'. '.join(part.title for part in parts)}"
    return replace(last, title=title, body="\n\n".join(blocks), kind=parts[0].kind)


def _of_cordons(cordons: list[Cordon]) -> Message:
    latest = list({cordon.host: cordon for cordon in cordons}.values())
    blocks = [f"{one_line(one.host, 300)} was cordoned: {one_line(one.evidence, 2000)}" for one in latest[:_LISTED]]
    if len(latest) > _LISTED:
        blocks.append(f"And {len(latest) - _LISTED} more, which jobguard workers lists.")
    blocks.append("A cordoned host takes only a trial job now and then, and comes back when one succeeds.")
    step = (
        "Next step: Find the fault with jobguard why on those jobs and jobguard doctor on the host, then end the "
        "cordon with jobguard undrain."
    )
    who = f"Host {one_line(latest[0].host, 160)} was" if len(latest) == 1 else f"{len(latest)} hosts were"
    return Message(f"{who} cordoned", "\n\n".join(blocks), "failure", step)


def _of_endings(entries: list[Entry], store: Store) -> Message:
    # Bad endings first, so that successes can't crowd them out of a digest.
    listed = sorted(entries, key=lambda entry: (entry.state in _KINDS, entry.state == State.SUCCEEDED))[:_LISTED]
    runs = [_run(entry, store) for entry in listed]
    records = [stored.record if stored else None for stored in runs]
    first = next(filter(None, runs), None)
    in_full, step = _in_full(first, store) if first else (None, None)
    if len(entries) == 1:
        job = f"Job {spaced_line(explain.title(records[0]), 160)}" if records[0] else "A job"
        title = f"{job} ended as {entries[0].state}"
        blocks = [in_full or _line(entries[0], records[0])]
    else:
        counts = Counter(entry.state for entry in entries).most_common()
        title = f"{len(entries)} jobs ended: " + ", ".join(f"{count} {state}" for state, count in counts)
        blocks = ["\n".join(map(_line, listed, records))]
        if len(entries) > len(listed):
            blocks.append(f"And {len(entries) - len(listed)} more, which jobguard ls lists.")
        if in_full:
            blocks += ["The first in full. jobguard why explains the others.", in_full]
    message = Message(title, "\n\n".join(blocks), _KINDS.get(listed[0].state, "failure"))
    return replace(message, next_step=f"Next step: {step.text}", command=step.command_line or "") if step else message


def _in_full(stored: Stored, store: Store) -> tuple[str | None, Advice | None]:
    try:
        known = circumstances_of(store, stored)
        return explain.as_text(stored.record, known), advice.for_job(stored.record, known)
    except StoreUnavailable:
        raise
    except Exception:  # or this one job would hold up every later notification
        log.exception("Job %s can't be explained, so its notification has only its ending.", stored.id)
        return None, None


def _run(entry: Entry, store: Store) -> Stored | None:
    stored = store.read_run(entry.run)
    return stored if stored and stored.state == entry.state else None


def _line(entry: Entry, record: JobRecord | None) -> str:
    if record is None:
        return f"A job ended as {entry.state}. Its record has expired, or its id has been run again."
    return f"{explain.title(record)}: {figures.status(record)}. {one_line(record.message, 200)}"
