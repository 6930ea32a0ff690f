"""Every private or undocumented name that this adapter uses of RQ.

The rest of the adapter reaches them through the functions here, and a worker checks `RELIED_ON` as it starts. To use
another such name, add a function and a row. A process that only reads records imports this module too, so it patches
nothing on import.
"""

from __future__ import annotations

import gc
import inspect
import logging
import signal
import threading
from collections.abc import Callable
from datetime import datetime, timezone
from functools import cache
from typing import Any, TypeAlias

import rq
from redis import Redis
from redis.client import Pipeline
from rq import Queue, Worker, executions, intermediate_queue, utils, worker_registration
from rq.job import Job, JobStatus
from rq.registry import BaseRegistry, DeferredJobRegistry, ScheduledJobRegistry
from rq.timeouts import BaseDeathPenalty, JobTimeoutException, UnixSignalDeathPenalty
from rq.version import VERSION

from jobguard._model.log_fields import mention
from jobguard._model.reliance import Library, Relied, instances_of, require
from jobguard._store import internals as store_internals

log = logging.getLogger("jobguard")

AnyWorker: TypeAlias = Any
"""A worker of any class. Their methods take different arguments from one version of RQ to the next."""
Serializer: TypeAlias = Any
Keywords: TypeAlias = dict[str, Any]

RQ = Library("RQ", VERSION)

_HAS_RATE_LIMITS = hasattr(rq, "RateLimit")

_READY = getattr(rq.registry, "ReadyJobRegistry", None)  # a later RQ has a job there once its dependencies are met
WAITING_REGISTRIES = (DeferredJobRegistry, *([_READY] if _READY else []), ScheduledJobRegistry)
"""In the order in which a job may pass through them on the way to its queue."""


def _for_rate_limits(owner: str, names: tuple[str, ...]) -> Relied:
    """Names that only an RQ with `RateLimit` has to have."""
    return Relied(RQ, owner if _HAS_RATE_LIMITS else lambda worker: dict.fromkeys(names), names)


# An owner that is a function is given the worker.
RELIED_ON = (
    Relied(
        RQ,
        lambda worker: worker,
        (
            *("prepare_execution", "perform_job", "maintain_heartbeats", "cleanup_execution"),
            *("handle_job_success", "handle_job_failure", "handle_exception", "_stopped_job_id", "_stop_requested"),
            *("_exc_handlers", "_is_horse", "_state", "_ordered_queues", "pubsub_thread", "shutdown_requested_date"),
            "handle_work_horse_killed",
        ),
    ),
    Relied(
        RQ,
        instances_of("rq.job:Job"),
        ("_result", "_failure_callback", "_success_callback_name", "_failure_callback_name", "_stopped_callback_name"),
    ),
    Relied(RQ, instances_of("rq.job:Job"), ("_status",)),
    Relied(RQ, "rq:Queue", ("_enqueue_job",)),
    _for_rate_limits("rq:Queue", ("_enqueue_rate_limited_job",)),
    _for_rate_limits("rq.job:Job", ("has_rate_limit", "should_enqueue_at_front")),
    _for_rate_limits(
        "rq.rate_limit:RateLimitRegistry", ("all", "from_job", "rate_limited_key", "release_stale_and_enqueue")
    ),
    Relied(RQ, instances_of("rq.timeouts:TimerDeathPenalty"), ("_exception", "_target_thread_id", "_timer")),
    Relied(RQ, "rq.worker_registration", ("register",)),
    Relied(store_internals.REDIS_PY, instances_of("redis.client:PubSubWorkerThread"), ("_running",)),
    Relied(RQ, "rq.job:Job", ("redis_job_namespace_prefix", "execution_registry", "started_job_registry")),
    Relied(RQ, "rq.job:Job", ("dependents_key", "dependencies_key")),
    Relied(
        RQ,
        "rq:Queue",
        ("redis_queue_namespace_prefix", "redis_queues_keys", "intermediate_queue", "intermediate_queue_key", "lpop"),
    ),
    Relied(RQ, "rq.intermediate_queue:IntermediateQueue", ("get_intermediate_queue_key", "get_first_seen_key")),
    Relied(RQ, "rq.registry:BaseRegistry", ("key_template",)),
    Relied(RQ, "rq.registry:StartedJobRegistry", ("remove_executions",)),
    Relied(RQ, "rq.executions:ExecutionRegistry", ("get_execution_ids",)),
    Relied(RQ, "rq.executions:Execution", ("fetch", "delete", "heartbeat")),
    Relied(RQ, "rq.utils", ("utcformat", "utcparse", "now")),
    *store_internals.RELIED_ON,
)


def check(worker: object) -> None:
    """Raise `ConfigError` naming whatever the installed libraries lack."""
    require(RELIED_ON, worker)


def job_prefix(job: Job | type[Job]) -> str:
    return job.redis_job_namespace_prefix


def job_key(job_id: str, job_class: type[Job] = Job) -> str:
    """The key of the job's hash. For an empty id, the prefix of them all."""
    return f"{job_prefix(job_class)}{job_id}"


@cache
def job_class_with(prefix: str) -> type[Job]:
    return type("Job", (Job,), {"redis_job_namespace_prefix": prefix})


@cache
def queue_class_with(prefix: str) -> type[Queue]:
    return type("Queue", (Queue,), {"redis_queue_namespace_prefix": prefix})


def dependency_keys(job: Job) -> tuple[str | bytes, ...]:
    """RQ gives these a job's `ttl` or `failure_ttl` too, but lifts that only from the job itself as it starts."""
    return job.dependents_key, job.dependencies_key


def queue_key(name: str) -> str:
    return f"{Queue.redis_queue_namespace_prefix}{name}"


def registry_key(registry: type[BaseRegistry], queue_name: str) -> str:
    return registry.key_template.format(queue_name)


def queue_keys(client: Redis) -> list[str]:
    keys: Any = client.smembers(Queue.redis_queues_keys)
    return [key.decode() for key in keys]


def queue_names(client: Redis) -> list[str]:
    return [key.removeprefix(queue_key("")) for key in queue_keys(client)]


def has_queue(client: Redis, name: str) -> bool:
    return bool(client.sismember(Queue.redis_queues_keys, queue_key(name)))


def intermediate_key(queue: Queue) -> str:
    """The list that a job passes through between leaving its queue and starting."""
    return str(queue.intermediate_queue_key)


def intermediate_key_for(key_of_queue: str) -> str:
    return intermediate_queue.IntermediateQueue.get_intermediate_queue_key(key_of_queue)


def intermediate_job_ids(client: Redis, queue: Queue) -> list[str]:
    job_ids: Any = client.lrange(intermediate_key(queue), 0, -1)
    return [job_id.decode() for job_id in job_ids]


def first_seen_key(queue: Queue, job_id: str) -> str:
    """Where RQ's clean-up notes when it first found the job in the intermediate list."""
    return str(queue.intermediate_queue.get_first_seen_key(job_id))


_OURS = "_jobguard_takes_jobs"


def given_queue_class(worker: AnyWorker) -> type[Queue]:
    """The one that the worker was given, without the subclasses below."""
    return next(base for base in worker.queue_class.__mro__ if _OURS not in vars(base))  # type: ignore[no-any-return]


def pops_as_rq_does(queue_class: type[Queue]) -> bool:
    return next(base for base in queue_class.__mro__ if "lpop" in vars(base)) is Queue


def popping_with(queue_class: type[Queue], pop: Callable[..., object]) -> type[Queue]:
    """A subclass with which a worker of several queues takes its jobs through `pop`."""
    return type(queue_class.__name__, (queue_class,), {"lpop": staticmethod(pop), _OURS: True})


def dequeuing_with(queue_class: type[Queue], dequeue: Callable[..., object]) -> type[Queue]:
    """A subclass whose `dequeue_any` calls `dequeue` with the stock one, the queues and the timeout."""

    def dequeue_any(queues: list[Queue], timeout: int | None, *args: Any, **kwargs: Any) -> object:
        return dequeue(lambda some, wait: queue_class.dequeue_any(some, wait, *args, **kwargs), queues, timeout)

    return type(queue_class.__name__, (queue_class,), {"dequeue_any": staticmethod(dequeue_any), _OURS: True})


def remove_executions(job: Job, pipeline: Pipeline) -> None:
    """Add to the pipeline what takes the job off RQ's lists of what is running."""
    job.started_job_registry.remove_executions(job, pipeline=pipeline)
    for execution_id in job.execution_registry.get_execution_ids():
        try:
            executions.Execution.fetch(execution_id, job.id, job.connection).delete(job=job, pipeline=pipeline)
        except ValueError:
            log.debug("Execution %s of job %s has already expired.", execution_id, mention(job.id))


def executions_key(job: Job) -> str:
    return str(job.execution_registry.key)


def remove_other_executions(job: Job, own: executions.Execution | None) -> None:
    with job.connection.pipeline() as pipeline:
        for execution_id in job.execution_registry.get_execution_ids():
            if not own or execution_id != own.id:
                executions.Execution(execution_id, job.id, job.connection).delete(job=job, pipeline=pipeline)
        pipeline.execute()


def format_time(moment: datetime) -> str:
    """As RQ stores it in a job's hash."""
    return utils.utcformat(moment)


def parse_time(text: str) -> datetime:
    return utils.utcparse(text).replace(tzinfo=timezone.utc)  # RQ 2.0 gives no zone


@cache
def _takes_execution(function: Callable[..., object]) -> bool:
    return "execution" in inspect.signature(function).parameters


def execution_argument(method: str, execution: object) -> Keywords:
    """RQ 3 passes the execution to the worker's methods, where RQ 2 keeps it on the worker."""
    return {"execution": execution} if _takes_execution(getattr(Worker, method)) else {}


def now() -> datetime:
    return utils.now()


def mark_ended(job: Job) -> None:
    """RQ 2.0 reads times back with no zone, and then can't subtract them."""
    job.started_at, job.ended_at = (job.started_at or now()).replace(tzinfo=timezone.utc), now()


def set_result(job: Job, value: object) -> None:
    job._result = value


def counters_of(job: Job) -> Keywords:
    """What RQ changes in memory as it writes an ending, before it knows that the write has worked."""
    names = ("retries_left", "number_of_retries", "repeats_left", "repeat_intervals")
    return {name: value for name, value in vars(job).items() if name in names}


def mark_failed(job: Job) -> None:
    """In this process alone, as `perform_job` does before the failure hooks. Sentry reports only such a job."""
    job._status = JobStatus.FAILED


def send_finished_webhooks(job: Job) -> None:
    """`perform_job` sends these after `handle_job_success`. An older RQ has none."""
    if getattr(job, "webhooks", None):
        job.send_webhooks(JobStatus.FINISHED)


def has_success_callback(job: Job) -> bool:
    """Without importing it."""
    return bool(job._success_callback_name)


def callback_timeouts(job: Job) -> list[int]:
    """Of the callbacks that the job has."""
    named = job._success_callback_name, job._failure_callback_name, job._stopped_callback_name
    timeouts = job.success_callback_timeout, job.failure_callback_timeout, job.stopped_callback_timeout
    return [seconds for name, seconds in zip(named, timeouts, strict=True) if name]


def forget_failure_callback(job: Job) -> None:
    """Only the cached function, and never the stored name."""
    job._failure_callback = None  # type: ignore[assignment]


def enqueue_as_it_is(queue: Queue, job: Job, pipeline: Pipeline, at_front: bool) -> None:
    """Whatever its dependencies, which have been met once already."""
    queue._enqueue_job(job, pipeline=pipeline, at_front=at_front)


def enqueue_under_rate_limit(queue: Queue, job: Job, pipeline: Pipeline, at_front: bool) -> None:
    """As RQ's scheduler does with a retry that has waited."""
    queue._enqueue_rate_limited_job(job, pipeline=pipeline, at_front=at_front or job.should_enqueue_at_front())


def release_rate_limit(job: Job) -> None:
    rq.rate_limit.RateLimitRegistry.from_job(job).release_stale_and_enqueue(job.id)


def rate_limited_keys(client: Redis) -> list[str]:
    limits = rq.rate_limit.RateLimitRegistry.all(client) if _HAS_RATE_LIMITS else []
    return [limit.rate_limited_key for limit in limits]


def unread_meta(job: Job) -> bytes | None:
    """The stored `meta`, if RQ could not read it and `job.meta` is still its placeholder."""
    raw = job.meta.get("unserialized") if isinstance(job.meta, dict) and len(job.meta) == 1 else None
    return raw if isinstance(raw, bytes) else None


def disarm_timeout(worker: AnyWorker) -> None:
    """Call off the death penalty that `perform_job` has entered around the job, in this thread."""
    signal.alarm(0)
    if worker.death_penalty_class is UnixSignalDeathPenalty:
        return
    # RQ keeps the penalty in no variable. But an object refers to its class, so the collector can find it.
    here = threading.get_ident()
    for penalty in gc.get_referrers(worker.death_penalty_class):
        if not issubclass(type(penalty), BaseDeathPenalty):
            continue
        fields = vars(penalty)
        if fields.get("_exception") is not JobTimeoutException or fields.get("_target_thread_id", here) != here:
            continue
        timer = fields.get("_timer")
        try:
            penalty.cancel_death_penalty()
        except Exception as error:  # one that is over, and that an earlier job's traceback still holds
            log.debug("A death penalty could not be cancelled: %r", error)
            continue
        fields["cancel_death_penalty"] = lambda: None  # RQ calls it too, and a second call raises
        if isinstance(timer, threading.Timer):
            timer.join()  # so that it doesn't pass for a thread of the job's


def mark_stopped(worker: AnyWorker, job_id: str | None) -> None:
    """`handle_job_failure` then records that job as stopped."""
    worker._stopped_job_id = job_id


def has_stop_job_command(worker: AnyWorker) -> bool:
    return bool(worker._stopped_job_id)


def is_asked_to_stop(worker: AnyWorker) -> bool:
    return bool(worker._stop_requested or worker.shutdown_requested_date)


def set_state_locally(worker: AnyWorker, state: str) -> None:
    """With no call to Redis. RQ's signal handlers go by it."""
    worker._state = state


def stop_listening(worker: AnyWorker) -> None:
    if worker.pubsub_thread:
        worker.pubsub_thread._running.clear()


def register_worker(worker: AnyWorker, pipeline: Pipeline) -> None:
    worker_registration.register(worker, pipeline)


def become_horse(worker: AnyWorker) -> None:
    worker._is_horse = True


def stock_class_of(worker: AnyWorker) -> type:
    """RQ's own class among the worker's bases, which any interpreter can import."""
    return next(base for base in type(worker).__mro__ if base.__module__.partition(".")[0] == "rq")


def worker_fields(worker: AnyWorker) -> Keywords:
    """All but what holds a connection. The queue class is the one that the worker was given."""
    connected = ("connection", "queues", "_ordered_queues", "pubsub", "pubsub_thread", "scheduler")
    fields = {name: None if name in connected else value for name, value in vars(worker).items()}
    return {**fields, "queue_class": given_queue_class(worker)}


def rebuild_worker(kind: type, fields: Keywords) -> AnyWorker:
    worker: AnyWorker = object.__new__(kind)
    worker.__dict__.update(fields)
    return worker


def stand_in_worker(job: Job, queue: Queue, *, like: AnyWorker | None) -> AnyWorker:
    """A worker that acts under the name of the lost one that had this job."""
    worker: AnyWorker = Worker(
        [queue],
        name=job.worker_name or "jobguard",
        connection=job.connection,
        job_class=type(job),
        serializer=job.serializer,
        prepare_for_work=False,
    )
    if like:
        worker._exc_handlers, worker.default_result_ttl = like._exc_handlers, like.default_result_ttl
        worker.disable_default_exception_handler = like.disable_default_exception_handler
    worker.execution = executions.Execution(id="lost", job_id=job.id, connection=job.connection)
    return worker


def execution_fields(execution: object) -> Keywords:
    return {name: value for name, value in vars(execution).items() if name not in ("connection", "_job")}


def resume_execution(worker: AnyWorker, job: Job, fields: Keywords) -> object:
    """In a work horse: make current the execution that the worker has prepared."""
    execution = executions.Execution(id=fields["id"], job_id=job.id, connection=job.connection)
    vars(execution).update(fields, _job=job)
    worker.execution = execution
    return execution


def end_execution(worker: AnyWorker) -> None:
    """Forget it in this process."""
    getattr(worker, "executions", {}).clear()
    worker.execution = None


def renew_execution(worker: AnyWorker, job: Job, ttl: int) -> None:
    with worker.connection.pipeline() as pipeline:
        worker.execution.heartbeat(job.started_job_registry, ttl, pipeline)
        pipeline.execute()


def clean_up_execution(worker: AnyWorker, job: Job, execution: object) -> None:
    with worker.connection.pipeline() as pipeline:
        worker.cleanup_execution(job, pipeline=pipeline, **execution_argument("cleanup_execution", execution))
        pipeline.execute()
