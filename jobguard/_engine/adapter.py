"""What a queue has to provide. Celery, RQ and `jobguard run` each have an adapter, and tests/test_adapters.py is the
suite that all three pass.

An adapter knows its queue, and decides nothing. It has four parts:

- In the worker, it takes a job from the queue, and describes it in an `Assignment`.
- For each attempt it gives the engine an `Adapter`, and a `Work` to run in the job's process. The work's `interpret`
  says what the job's result means on that queue.
- It tells the queue what the `Disposition` says, through a `Closing`, in whichever process runs the queue's code.
- For endings that nobody was there to tell, it has a `Settling`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from jobguard._engine.steps import Settling
from jobguard._model.errors import ConfigError
from jobguard._model.options import Layer, Options, changed
from jobguard._model.placing import WHOLE, Lodging
from jobguard._process import tree
from jobguard._process.messages import News, Report
from jobguard._process.plan import Limits, ShutdownFlag
from jobguard._process.supervisor import Link
from jobguard._store import outages
from jobguard._store.requests import Cancel, Delivery, Job
from jobguard._store.store import Store

T = TypeVar("T")

_SHARE_NOT_HELD = "The job is not held to its share of a GPU, since NVML doesn't give the size. Set max_gpu_memory."


@dataclass(frozen=True)
class Assignment:
    """A job that a worker has been delivered."""

    job: Job
    delivery: Delivery
    options: Options
    fault: ConfigError | None = None
    """What is wrong with its options, for which it is to fail."""
    declares: bool = False
    """More of its options are known only once its process has imported it."""
    overrides: Layer = field(default_factory=dict)
    """The options of this one job, which beat those that it declares."""
    queue_retries: int = 0
    lineage: str | None = None
    """These two are as in `Policy`."""
    worker: str | None = None
    """The name under which `list_workers` has its worker."""
    lodging: Lodging | None = None
    """What has been booked for it."""

    def changed(self, layer: Layer) -> Assignment:
        """With the options that the job has been given since it was sent."""
        return replace(self, options=changed(self.options, layer)) if layer else self

    @property
    def limits(self) -> Limits:
        """A share of a GPU is held as the job's limit, unless it has its own."""
        limits = Limits.of(self.options)
        if limits.max_gpu_memory or not self.lodging:
            return limits
        needs, spot = self.lodging.needs, self.lodging.spot
        return replace(limits, max_gpu_memory=spot.gpu_limit if needs.share else needs.gpu_memory or None)

    @property
    def visible_gpus(self) -> str | None:
        if self.lodging and self.lodging.spot.gpus:
            return ",".join(gpu.cuda_name for gpu in self.lodging.spot.gpus)
        return "" if self.options.needs_gpus == 0 else None

    @property
    def warnings(self) -> list[str]:
        is_share = self.lodging and 0 < self.lodging.spot.share < WHOLE
        return [_SHARE_NOT_HELD] if is_share and not self.limits.max_gpu_memory else []


class Adapter(Protocol):
    """A queue's part in one attempt. The engine calls it in the worker, in the thread that runs the attempt.

    If the worker dies, a thread of the guardian carries on with the attempt. That calls only `through_outage`,
    `is_shutting_down`, and the methods from `review` on.
    """

    store: Store
    shutdown: ShutdownFlag | None = None
    is_successor: bool = False
    """The process that ran the attempt has died. If it was one of a pool, the worker's main process may live on."""
    tick: float = 1.0
    """The longest time between two calls of `on_tick`."""
    places: bool = True
    """Whether a later attempt can wait for a host that has room."""
    cannot_place: str = "The job needs GPUs or RAM that its worker has not set aside for it."

    def through_outage(self, action: Callable[[], T]) -> T:
        """Repeat `action` for as long as this worker waits for Redis."""
        return outages.through_outage(action, self.is_shut_down_cold)

    def is_shutting_down(self) -> bool | None:
        """Whether the worker is. None if there is no worker to ask."""
        if self.shutdown is None:
            return None
        if self.is_successor and not tree.is_alive(self.shutdown.owner) and not self.shutdown.level:
            return None
        return bool(self.shutdown.level)

    def is_shut_down_cold(self) -> bool:
        """A successor is in no hurry, since nobody waits for it to exit."""
        return not self.is_successor and self.shutdown is not None and self.shutdown.level == ShutdownFlag.COLD

    def keeps_waiting(self, waited: float) -> bool:
        """Called while an earlier attempt at this id holds the lease."""
        return True

    def on_link(self, link: Link) -> None:
        """The job has a guardian."""
        return

    def on_news(self, news: News) -> None:
        """The guardian has said what has changed."""
        return

    def on_tick(self) -> None:
        """Called again and again while the job runs. It must not block."""
        return

    def on_ending(self) -> None:
        """The job's ending is about to be recorded."""
        return

    def on_restored(self) -> None:
        """Redis has come back without the job's record, which has been written again. Any thread may call this."""
        return

    def review(self, report: Report) -> Report:
        """Add what only the adapter can know of an ending."""
        return report

    def explain_death(self) -> Cancel | None:
        """The user's request, if that is what killed the worker's process."""
        return None

    def settling(self) -> Settling | None:
        """None if no other process could tell the queue, or send a retry."""
        return None
