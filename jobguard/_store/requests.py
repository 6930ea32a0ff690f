"""The values that callers hand to the store."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from jobguard._model.options import NAMES, Layer
from jobguard._model.states import Ending, State


@dataclass(frozen=True)
class Job:
    id: str
    name: str | None = None
    queue: str | None = None
    scope: str | None = None
    realm: str | None = None
    """Tells its application from another that has the same scope."""
    group_id: str | None = None
    tags: Sequence[str] | None = None
    sent: str | None = None
    """Names one send of a tagged task by a process that can't tell whether it is guarded."""
    is_unannounced: bool | None = None
    """Its sender has told the store nothing of it."""
    parent_id: str | None = None
    """With `is_unannounced`, the task that has sent it."""
    made_at: float | None = None
    """When its queue says that it was made, if that was before the store could hear of it."""


@dataclass(frozen=True)
class Follows:
    """The attempt after which a retry was sent."""

    run: str
    number: int


@dataclass(frozen=True)
class Delivery:
    """One message for a job. A broker's second copy has the same key, and a deliberate rerun another."""

    key: str
    follows: Follows | None = None
    message: bytes | None = None
    """What the adapter needs to send the job again, or to settle it with no worker's help."""
    held: str | None = None
    """Matches a cancel that reached the job while the queue held it back, and so knew no key."""


@dataclass(frozen=True)
class Policy:
    """What is to follow an ending. It is stored, because whoever finds a worker lost has to apply it."""

    retry_on: Mapping[str, int] = field(default_factory=dict)
    backoff: float = 0
    queue_retries: int = 0
    """How many more times the queue itself runs the job after a bad ending."""
    lineage: str | None = None
    """The same for a job and the queue's own retries of it, and another for a new job with its id."""
    hook: bool | None = False
    """Whether there is an `on_end`. None while the job's code hasn't been loaded."""
    delays: Sequence[float] | None = None
    """The wait before each retry after one state. The last holds for the rest. Release 1 reads `backoff` instead."""
    requeues: bool = False
    """A shutdown costs no retry."""
    grown: Mapping[str, int] | None = None
    """The memory options that follow if the job runs out of RAM now."""


@dataclass(frozen=True)
class Overrides:
    """Options that the job was given after it had been sent. They beat all others."""

    at: str = "0"
    """When they last changed, as Redis wrote it."""
    options: Layer = field(default_factory=dict)

    @classmethod
    def parse(cls, at: str, text: str) -> Overrides:
        return cls(at, layer_from(json.loads(text)))

    def as_stored(self) -> dict[str, str]:
        return {"overrides": json.dumps(layer_for_lua(self.options)), "overrides_at": self.at}

    def is_later_than(self, other: Overrides) -> bool:
        return float(self.at) > float(other.at)


def layer_from(stored: Mapping[str, object]) -> Layer:
    """Options that a later version has added are passed over."""
    return {name: None if value == "none" else value for name, value in stored.items() if name in NAMES}


def layer_for_lua(layer: Layer) -> Layer:
    return {name: "none" if value is None else value for name, value in layer.items()}


@dataclass(frozen=True)
class Admitting:
    """Has the store check that the caller's host may take the job."""

    room: str
    """The job's waiting room, whose other workers a retry may prefer."""
    since: str | None = None
    """For a job that waits in no room: since when, by Redis's clock."""


@dataclass(frozen=True)
class Cancelling:
    """A job that is to be cancelled, with what its queue says of it."""

    job: Job
    just_taken: bool = False
    """A worker has the job but may not be guarding it, so the request is noted and no ending is claimed."""
    queue_holds_it: bool = False
    supersedes: str | None = None
    """An ended run whose id has been enqueued again."""


@dataclass(frozen=True)
class Cancel:
    via: str
    text: str
    by: str | None = None
    reason: str | None = None
    host: str | None = None
    grace: float | None = None
    signal: int | None = None
    """A signal that the request named, which the job gets in place of SIGTERM."""
    batch: str | None = None
    """The same for all the jobs of one bulk cancel."""
    tag: str | None = None
    group_id: str | None = None
    """These two are set if that was for every job with this tag, or of this Celery group."""

    @property
    def cause(self) -> Ending:
        return Ending(State.KILLED_BY_USER, self.via, self.text)
