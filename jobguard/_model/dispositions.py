"""The words in which the end of an attempt is decided. `jobguard._engine.disposition` does the deciding."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from jobguard._model.states import Ending

MAY_BE_SHUTDOWN = ("signal", "worker-lost")
"""How a job ends if a service manager's signal reaches it, or kills a pool process or work horse, too soon."""


class Asked(Enum):
    """What a job asked of its queue as it ended."""

    NOTHING = auto()
    SENT = auto()
    """It has sent its next attempt itself, as Celery's `retry` and `replace` do."""
    RETRY = auto()
    """It returned RQ's `Retry`, and has retries left."""
    SPENT_RETRY = auto()
    """It returned RQ's `Retry`, and has none left."""
    RESEND = auto()
    """It wants its message delivered again, as with Celery's `Reject(requeue=True)`."""
    SILENCE = auto()
    """It wants the queue to store nothing, as with Celery's `Ignore`."""
    NO_RETRY = auto()
    """Its retries are to be left unused, as after Ctrl-C in `jobguard run`."""


class Rerun(str, Enum):
    """Who runs the job again. The values are stored."""

    NONE = "none"
    RETRY = "retry"
    """jobguard does, and spends one of the job's `retry_on`."""
    RESEND = "resend"
    """jobguard does, because the job asked or is to be requeued, and spends nothing."""
    QUEUE = "queue"


class Tell(Enum):
    """What the queue is told."""

    AS_IS = auto()
    """What the job itself gave: its result, or an instruction such as a retry."""
    FAILED = auto()
    """It has failed for good."""
    STOPPED = auto()
    """A user has stopped it."""
    SCHEDULED = auto()
    """It waits for a retry that jobguard sends."""
    FAILED_FOR_NOW = auto()
    """It has failed, and one of the queue's own retries follows."""


@dataclass(frozen=True)
class Disposition:
    """What follows an ending."""

    ending: Ending
    """What the queue's record is to say."""
    tell: Tell
    rerun: Rerun = Rerun.NONE
    delay: float | None = None
    """Seconds until jobguard sends the job again."""
    own: bool = False
    """The job's own exception stands for the ending, rather than one of jobguard's."""
    ahead: bool = False
    """It goes before the jobs that have never run."""
    grown: Mapping[str, int] | None = None
    """The memory options that later attempts get."""


@dataclass(frozen=True)
class Interpretation:
    """What a job's result or exception means on its queue.

    The adapter makes it in the job's process. It holds only plain values, so that neither the worker nor the
    guardian has to unpickle anything of the user's.
    """

    ending: Ending | None = None
    """A better ending than "returned" or "raised". It counts only if nothing stopped the job."""
    asked: Asked = Asked.NOTHING
    result: bytes | None = None
    """The result in the queue's own encoding, which the store keeps in case the worker dies before the queue has it."""
    settler_notes: Mapping[str, Any] = field(default_factory=dict)
    """What else a settler would have to know then, as JSON."""
    queue_retries: int | None = None
    """How many retries the queue has left for the job, which may have changed that."""
    after_error: bool = False
    """The job has asked for its retry because of an exception, and not just to wait."""
