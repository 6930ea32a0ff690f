"""A record as Redis holds it, and its translation into a `JobRecord`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jobguard._model.records import Attempt, CancelRequest, HookStatus, JobRecord, attempt_from, moment
from jobguard._model.states import Ending, State

UNRESPONSIVE_AFTER = 5.0


@dataclass(frozen=True)
class Stored:
    """One run of a job id, with the bookkeeping that the public record leaves out."""

    run: str
    fields: Mapping[str, str]
    now: float
    confirming: bool = False
    """Its worker seems lost, and a look in a few seconds will tell."""

    @classmethod
    def from_reply(cls, reply: Sequence[Any]) -> Stored:
        run, now, confirming, flat = reply
        texts = [item.decode(errors="replace") for item in flat]
        return cls(run.decode(), dict(zip(texts[::2], texts[1::2], strict=True)), float(now), bool(confirming))

    @property
    def id(self) -> str:
        return self.fields["id"]

    @property
    def state(self) -> State:
        return State(self.fields["state"])

    @property
    def attempts(self) -> int:
        return int(self.fields["attempts"])

    @property
    def scope(self) -> str:
        """Who can settle it: "celery:TASK" or "rq:QUEUE". Empty if no queue has delivered it."""
        return self.fields.get("scope", "")

    @property
    def is_held(self) -> bool:
        """Whether a worker has its lease."""
        return "token" in self.fields

    @property
    def being_written(self) -> bool:
        """True between the recorded ending and its worker's write to the queue's own record."""
        return self.fields.get("phase") == "closing"

    @property
    def retry_at(self) -> float | None:
        """When jobguard will send the job again. None if the queue does that, or nobody."""
        return float(self.fields["retry_at"]) if "retry_at" in self.fields else None

    @property
    def ending(self) -> Ending:
        """How the job ended or, while a retry is pending, how its last attempt did."""
        if self.state.terminal or not self.attempts:
            return Ending(self.state, self.fields["reason"] or None, self.fields["message"])
        attempt = self.json(f"attempt:{self.attempts}")
        return Ending(attempt["state"], attempt.get("reason"), attempt.get("message", ""))

    @property
    def remarks(self) -> dict[str, Any]:
        """What the last attempt's worker has left for a settler to know."""
        remarks: dict[str, Any] = self.json("remarks") or {}
        return remarks if remarks.get("attempt") == self.attempts else {}

    def json(self, field: str) -> Any:
        # NaN and the infinities stay text, so that to_dict() is valid JSON.
        return json.loads(self.fields[field], parse_constant=str) if self.fields.get(field) else None

    def attempt_data(self, number: int) -> dict[str, Any] | None:
        data: dict[str, Any] | None = self.json(f"attempt:{number}")
        if data is not None:
            data.update(progress=self.json(f"progress:{number}"), evidence=self.json(f"evidence:{number}"))
            if data["state"] == State.RUNNING:
                data["state"] = State.STOPPING if self.state == State.STOPPING else State.RUNNING
        return data

    @cached_property
    def record(self) -> JobRecord:
        fields = self.fields
        numbers = sorted(int(name[8:]) for name in fields if name.startswith("attempt:"))
        attempts = tuple(attempt_from(data) for number in numbers if (data := self.attempt_data(number)))
        last = attempts[-1] if attempts else Attempt(0, self.state)
        cancel, hook = self.json("cancel"), self.json("hook")
        silent = self.now - float(fields["beat"]) if self.is_held else 0
        return JobRecord(
            id=self.id,
            name=fields.get("name"),
            queue=fields.get("queue"),
            state=self.state,
            reason=fields["reason"] or None,
            message=fields["message"],
            forced=last.evidence.forced,
            unresponsive=not self.state.terminal and silent > UNRESPONSIVE_AFTER,
            peak_memory=last.evidence.peak_memory,
            output=last.evidence.output,
            stack=last.evidence.stack,
            progress=last.progress,
            cancel=cancel and _cancel_from(cancel),
            attempts=attempts,
            warnings=last.evidence.warnings + ((fields["warning"],) if "warning" in fields else ()),
            hook=hook and HookStatus(hook["status"], hook["tries"], hook.get("error")),
            created_at=moment(float(fields["created"])),
            ended_at=moment(float(fields["ended"])) if "ended" in fields else None,
        )


def _cancel_from(data: Mapping[str, Any]) -> CancelRequest:
    at = moment(data["at"])
    assert at is not None
    return CancelRequest(data.get("by"), data.get("reason"), data.get("host"), at)
