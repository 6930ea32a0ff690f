"""A record as Redis holds it, and its translation into a `JobRecord`.

A `Stored` is a snapshot, and never changes, so any thread may read it. docs/storage.md describes each field.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as fields_of
from enum import Enum
from typing import Any

from jobguard._model.caching import cached_property
from jobguard._model.log_fields import Fields, mention
from jobguard._model.records import Attempt, CancelRequest, Change, HookStatus, JobRecord, attempt_from, moment
from jobguard._model.states import Ending, State
from jobguard._store.requests import Job, Overrides, Policy, layer_from

UNRESPONSIVE_AFTER = 5.0
ENDING = 5.0
"""How long after an ending was decided a reader waits for the record to show it."""
WRITING = 2.0
"""How long after an ending a reader waits for the worker to write the queue's own record, which is often read next."""


class StepKind(str, Enum):
    """What is left to do after an attempt has ended. The values are those of the stored field `todo`."""

    WRITE = "write"
    """Bring the queue's own record into line with ours."""
    PUBLISH = "publish"
    """Send the job to its queue again."""
    HOOK = "hook"
    """Call the job's `on_end`."""


class Phase(str, Enum):
    """How far the holder of a lease has got. The values are those of the stored field `phase`."""

    CLAIMED = "claimed"
    RUNNING = "running"
    CLOSING = "closing"
    """The ending is recorded, and the holder is writing the queue's own record."""


@dataclass(frozen=True)
class Decided:
    """An attempt whose ending is fixed, while its process tells the queue and runs the hooks."""

    at: float
    ending: Ending
    standing: Ending
    """What the record is going to say."""


@dataclass(frozen=True)
class Parking:
    """How a job was put in the waiting room."""

    place: float
    """When it is due, which is also its order."""
    route: Mapping[str, object]
    """How the broker had delivered it."""
    room: str
    want: Mapping[str, Any] | None


@dataclass(frozen=True)
class Stored:
    """One run of a job id, with the bookkeeping that the public record leaves out."""

    run: str
    fields: Mapping[str, str]
    """The hash as it is stored. Callers outside the store use the properties."""
    now: float
    """Redis's clock as it answered. Every time here is on that clock."""
    confirming: bool = False
    """Its worker seems lost, and a look in a few seconds will tell."""

    @classmethod
    def from_reply(cls, reply: Sequence[Any]) -> Stored:
        run, now, confirming, flat = reply
        texts = [item.decode(errors="replace") for item in flat.split(b"\xff")]
        return cls(run.decode(), dict(zip(texts[::2], texts[1::2], strict=True)), float(now), bool(confirming))

    @classmethod
    def unsaved(cls, job: Job, ending: Ending, *, created_at: float, now: float) -> Stored:
        """A record that Redis doesn't hold, for a job that ended with no attempt of ours."""
        fields = {"id": job.id, "name": job.name or "", "queue": job.queue or "", "created": str(created_at)}
        fields.update(state=ending.state.value, reason=ending.reason or "", message=ending.message, attempts="0")
        return cls("", fields, now)

    @property
    def id(self) -> str:
        return self.fields["id"]

    @property
    def name(self) -> str | None:
        """None for an id that is known only from a cancel. So is `queue`."""
        return self.fields.get("name")

    @property
    def queue(self) -> str | None:
        return self.fields.get("queue")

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
    def tags(self) -> tuple[str, ...]:
        return tuple(self.json("tags") or ())

    @property
    def host(self) -> str | None:
        """That of the worker that has held it last. Release 1 stores none."""
        return self.fields.get("host")

    @property
    def realm(self) -> str | None:
        return self.fields.get("realm")

    @property
    def token(self) -> str | None:
        """The token of the lease, while a worker holds one."""
        return self.fields.get("token")

    @property
    def is_held(self) -> bool:
        """Whether a worker has its lease."""
        return self.token is not None

    @property
    def phase(self) -> Phase | None:
        """None while nobody holds its lease."""
        return Phase(self.fields["phase"]) if "phase" in self.fields else None

    @property
    def being_written(self) -> bool:
        """True between the recorded ending and its worker's write to the queue's own record."""
        return self.fields.get("phase") == Phase.CLOSING  # a reader may meet a later version's phase

    @property
    def next_step(self) -> StepKind | None:
        return StepKind(self.fields["todo"]) if "todo" in self.fields else None

    @property
    def ticket(self) -> str | None:
        """Names the loan of its next step, while a settler has that."""
        return self.fields.get("ticket")

    @property
    def delivery_key(self) -> str | None:
        """The key of the last message for this run that a worker took or that was withdrawn."""
        return self.fields.get("delivery")

    @property
    def parking(self) -> Parking | None:
        """Set from when a job is parked until it has been claimed or sent back to the broker."""
        data = self.json("parked")
        if not data or data["attempts"] != self.attempts or self.next_step is not StepKind.PUBLISH:
            return None
        return Parking(float(data["place"]), data["route"] or {}, data["room"], data.get("want"))

    @property
    def waiting(self) -> str | None:
        """What a queued `jobguard run` has said that it waits for."""
        return self.fields.get("waiting") or None

    @property
    def awaits_message(self) -> bool:
        """It ended while it waited, and its message is still with the queue, to be turned away when it comes."""
        return "awaiting" in self.fields

    @property
    def is_with_broker(self) -> bool:
        """It has ended, and a resume could wait for its message. `ops.resume` decides that in the same way."""
        is_dropped = self.fields["reason"] == "expired" and "@amqp" in (self.realm or "")
        return (self.awaits_message or self.fields.get("forbids") == "1") and not is_dropped

    @property
    def held_back_as(self) -> str | None:
        """What identifies its message if it was cancelled while the queue held it back. See `Delivery.held`."""
        return self.fields.get("held")

    @property
    def cancel_requested(self) -> bool:
        return "cancel" in self.fields

    def was_cancelled_in(self, batch: str) -> bool:
        return bool((self.json("cancel") or {}).get("batch") == batch)

    @property
    def policy(self) -> Policy | None:
        """None until a worker has taken the job. Fields that a later version has added are passed over."""
        if (data := self.json("policy")) is None:
            return None
        data = {"hook": None, **data}  # None is stored by leaving the field out
        return Policy(**{item.name: data[item.name] for item in fields_of(Policy) if item.name in data})

    @property
    def retried(self) -> dict[str, int]:
        """How many of its `retry_on` the job has spent, by state."""
        return {name[8:]: int(count) for name, count in self.fields.items() if name.startswith("retried:")}

    @property
    def remembered(self) -> bytes | None:
        """As JSON."""
        return self.fields["remembered"].encode() if "remembered" in self.fields else None

    @property
    def overrides(self) -> Overrides:
        fields = self.fields
        return Overrides.parse(fields["overrides_at"], fields["overrides"]) if "overrides" in fields else Overrides()

    @property
    def host_memory(self) -> int | None:
        """That of the latest attempt's host. None if release 1 runs it."""
        memory: int | None = (self.json(f"attempt:{self.attempts}") or {}).get("host_memory")
        return memory

    @property
    def gpu_share(self) -> float | None:
        """That of the latest attempt. None if it had whole devices, or none."""
        share: float | None = (self.json(f"attempt:{self.attempts}") or {}).get("gpu_share")
        return share

    @property
    def goes_ahead(self) -> bool:
        """It has been requeued, and so goes before the jobs that have never run."""
        return self.fields.get("ahead") == str(self.attempts)

    @property
    def is_resumed(self) -> bool:
        return "resumed_after" in self.fields

    @property
    def is_resuming(self) -> bool:
        """It has been resumed, and its queue may still show how it had ended."""
        is_unsent = self.state == State.QUEUED and self.next_step is not None and not self.parking
        return is_unsent and self.fields.get("resumed_after") == str(self.attempts)

    @property
    def decided(self) -> Decided | None:
        data = self.json("decided")
        if not data or data["attempt"] != self.attempts or self.fields.get("phase") != Phase.RUNNING:
            return None
        parts = data["ending"], data["standing"]
        ending, standing = (Ending(State(part["state"]), part.get("reason"), part["message"]) for part in parts)
        return Decided(data["at"], ending, standing)

    @property
    def is_ending(self) -> bool:
        """The queue may show the job as ended already, and the record follows once the job's process has exited."""
        return bool((decided := self.decided) and decided.standing.state.terminal)

    @property
    def ends_shortly(self) -> bool:
        return bool(self.is_ending and (decided := self.decided) and self.now - decided.at < ENDING)

    def as_decided(self) -> Stored:
        """The record as it is going to be. It is for the job's own hooks, which can't wait for that."""
        if not (decided := self.decided):
            return self
        standing, field = decided.standing, f"attempt:{self.attempts}"
        attempt = json.dumps({**self.json(field), **vars(decided.ending), "ended_at": decided.at})
        changes = {"state": standing.state.value, "reason": standing.reason or "", "message": standing.message}
        changes.update({field: attempt, **({"ended": str(decided.at)} if standing.state.terminal else {})})
        return replace(self, fields={**self.fields, **changes, "decided": ""})

    @property
    def hook(self) -> HookStatus | None:
        data = self.json("hook")
        return HookStatus(data["status"], data["tries"], data.get("error")) if data else None

    @property
    def created_at(self) -> float:
        return float(self.fields["created"])

    @property
    def ended_at(self) -> float | None:
        return self._time("ended")

    @property
    def beat_at(self) -> float | None:
        """When its lease was last renewed. It stays after the lease has been let go."""
        return self._time("beat")

    @property
    def retry_at(self) -> float | None:
        """When jobguard will send the job again. None if the queue does that, or nobody."""
        return self._time("retry_at")

    def _time(self, field: str) -> float | None:
        return float(self.fields[field]) if field in self.fields else None

    @property
    def ending(self) -> Ending:
        """How the job ended or, while a retry is pending, how its last attempt did."""
        if self.state.terminal or not self.attempts:
            return Ending(self.state, self.fields["reason"] or None, self.fields["message"])
        attempt = self.json(f"attempt:{self.attempts}")
        return Ending(attempt["state"], attempt.get("reason"), attempt.get("message", ""))

    def log_fields(self) -> Fields:
        """While a retry is pending they are those of the attempt that has ended."""
        ending = self.ending if self.state == State.QUEUED else Ending(self.state, self.fields["reason"] or None, "")
        return Fields(self.id, self.attempts or None, State(ending.state).value, ending.reason)

    @property
    def mention(self) -> str:
        """Its id, for a log message."""
        return mention(self.id, self.log_fields)

    @property
    def settler_notes(self) -> dict[str, Any]:
        """What the last attempt's worker has left for a settler to know."""
        settler_notes: dict[str, Any] = self.json("remarks") or {}
        return settler_notes if settler_notes.get("attempt") == self.attempts else {}

    def json(self, field: str) -> Any:
        # NaN and the infinities stay text, so that to_dict() is valid JSON.
        return json.loads(self.fields[field], parse_constant=str) if self.fields.get(field) else None

    def log_of(self, number: int) -> tuple[str, int] | None:
        """The id of that attempt's log, and how many bytes it has had. None if none was stored."""
        log_id, _, size = self.fields.get(f"log:{number}", "").partition(" ")
        return (log_id, int(size)) if log_id else None

    def attempt_data(self, number: int) -> dict[str, Any] | None:
        data: dict[str, Any] | None = self.json(f"attempt:{number}")
        if data is not None:
            data.update(progress=self.json(f"progress:{number}"), evidence=self.json(f"evidence:{number}"))
            if data["state"] == State.RUNNING:
                data["state"] = State.STOPPING if self.state == State.STOPPING else State.RUNNING
                # What the attempt holds now is saved more often than the rest of its evidence.
                owner, _, memory = self.fields.get("memory", "").partition(" ")
                if owner == str(number) and (seen := data["evidence"]) and not self.decided:
                    seen.update(memory=int(memory), peak_memory=max(int(memory), seen.get("peak_memory") or 0))
        return data

    @property
    def previous(self) -> Attempt | None:
        """The attempt before the latest, as that is to see it. If it made no report it has the last before it."""
        if (data := self.attempt_data(self.attempts - 1)) is None:
            return None
        # The first attempt is always kept, and "earlier" stands for those after it that have been dropped.
        names = (f"progress:{number}" for number in (*range(self.attempts - 1, 1, -1), "earlier", 1))
        return attempt_from({**data, "progress": self.json(next(filter(self.fields.get, names), ""))})

    @cached_property
    def record(self) -> JobRecord:
        fields = self.fields
        numbers = sorted(int(name[8:]) for name in fields if name.startswith("attempt:"))
        attempts = tuple(attempt_from(data) for number in numbers if (data := self.attempt_data(number)))
        last = attempts[-1] if attempts else Attempt(0, self.state)
        cancel = self.json("cancel")
        of_the_run = (*(self.json("earlier_warnings") or ()), fields.get("warning"))
        silent = self.now - float(fields["beat"]) if self.is_held else 0
        return JobRecord(
            id=self.id,
            name=self.name,
            queue=self.queue,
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
            warnings=last.evidence.warnings + tuple(dict.fromkeys(filter(None, of_the_run))),
            hook=self.hook,
            created_at=moment(self.created_at),
            ended_at=moment(self.ended_at),
            remembered=self.json("remembered") or {},
            tags=self.tags,
            changes=tuple(map(_change_from, self.json("changes") or ())),
        )


def _change_from(data: Mapping[str, Any]) -> Change:
    at = moment(data["at"])
    assert at is not None
    return Change(data["kind"], layer_from(data["options"]), data.get("by"), data.get("host"), at)


def _cancel_from(data: Mapping[str, Any]) -> CancelRequest:
    at = moment(data["at"])
    assert at is not None
    return CancelRequest(data.get("by"), data.get("reason"), data.get("host"), at)
