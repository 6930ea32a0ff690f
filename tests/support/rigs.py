"""One way to drive either queue: start real workers, submit the jobs of `tests.apps.jobs`, read both records."""

import functools
import json
import uuid
from datetime import timedelta
from types import SimpleNamespace

import psutil
import redis
import rq
from celery.result import AsyncResult

import jobguard
from jobguard._engine.disposition import dispose
from jobguard._model.dispositions import Asked
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import PREFIX, new_token, store_for
from tests.apps import celery_tasks, rq_jobs
from tests.support.processes import Program, script
from tests.support.waiting import PATIENCE, until

# A result that is collected unsubscribes. That takes 20 s once its test's Redis has gone, and on redis-py 5.3 it
# deadlocks if the collector runs while another result subscribes.
del AsyncResult.__del__


def absent_owner(url):
    """Stands where a process's heartbeat would, and neither beats nor subscribes."""
    return SimpleNamespace(store=store_for(url), owner=new_token(), server=None, drop=lambda lease: None)


def present_owner(url):
    """The same, but subscribed, so that its leases aren't found lost after 7 s of a slow test."""
    owner = absent_owner(url)
    owner.owner, _ = _subscriber(url, owner.store.redis.info("server")["run_id"])
    return owner


@functools.lru_cache(maxsize=2)
def _subscriber(url, server_id):
    name, subscription = new_token(), redis.Redis.from_url(url).pubsub()
    subscription.subscribe(f"{PREFIX}owner:{name}")
    assert subscription.get_message(timeout=PATIENCE)
    return name, subscription


def finish(lease, ending, *, asked=Asked.NOTHING, **more):
    """End an attempt that no worker runs, with what the engine would have decided."""
    return lease.finish(ending, dispose(ending, lease.policy, lease.stored.retried, asked=asked), **more)


def restore_overdue(rig):
    """What any Celery worker on the Redis transport does about every 100 s, and as it starts."""
    with rig.app.connection_for_read() as connection:
        channel = connection.default_channel
        channel.client.delete(channel.unacked_mutex_key)
        channel.qos.restore_visible(interval=1, num=100)
    return True


class Rig:
    kind = None

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.client = jobguard.Client(server.url)
        self.programs = []
        self.env = {"JOBGUARD_RETRY_BACKOFF": "0.1"}

    def close(self):
        for program in self.programs:
            program.kill_all()
            print(f"--- {program.process.args}\n{program.log[-12000:]}")

    def run(self, command, **env):
        log = self.folder / f"program-{len(self.programs)}.log"
        self.programs.append(Program(command, log, cwd=self.folder, env={**self.env, **env}))
        return self.programs[-1]

    def start_worker_with_late_clock(self):
        """See `tests.apps.late_clock`."""
        return self.start_worker_importing("tests.apps.late_clock")

    def start_worker_importing(self, module):
        return self.start_worker(*([] if self.kind == "celery" else ["-c", module]), TEST_PRELOAD=module)

    def lines(self, name):
        """What jobs have written with `jobs.note`."""
        path = self.folder / f"{name}.notes"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def noted(self, name, count=1):
        until(lambda: len(self.lines(name)) >= count, f"{count} of the note {name!r}")
        return self.lines(name)[count - 1]

    def release(self, name="go"):
        """Let the jobs that wait in `jobs.hold` go on."""
        (self.folder / name).touch()

    def wait(self, job_id):
        return self.client.wait(job_id, timeout=PATIENCE)

    def reached(self, job_id, condition):
        """The record, once it meets the condition."""
        return until(lambda: condition(record := self.client.get(job_id)) and record, "the record to change")

    def outlast_a_lost_worker(self):
        """Let as much time pass as it takes to find a killed worker lost, while looking as a reader does."""
        job_id = f"clock-{uuid.uuid4().hex}"
        Lease(absent_owner(self.server.url), Job(job_id, "clock"), Delivery("key"), Policy()).start()
        until(lambda: self.client.list_jobs(name="clock", state="aborted"), "a lost worker to be found")

    def settled(self, job_id):
        """The queue's own status, once that is final: "ok", "failed" or "stopped"."""
        return until(lambda: self.FINAL.get(self.status(job_id)), f"the queue to settle {job_id}")


class CeleryRig(Rig):
    kind = "celery"
    FINAL = {"SUCCESS": "ok", "FAILURE": "failed", "REVOKED": "stopped"}  # noqa: RUF012

    def __init__(self, folder, server, **settings):
        super().__init__(folder, server)
        self.queue = f"queue-{uuid.uuid4().hex[:8]}"
        self.settings = {"broker_url": server.url, "result_backend": server.url, "task_default_queue": self.queue}
        self.configure(**settings)

    def configure(self, **settings):
        self.settings.update(settings)
        self.app = celery_tasks.make_app(self.settings)

    def close(self):
        super().close()
        self.app.close()

    def start_worker(self, *flags, pool="prefork", concurrency=1, settings=None, wait=True, **env):
        name = f"worker-{len(self.programs)}-{self.queue}@test"
        command = [script("celery"), "-A", "tests.apps.celery_worker", "worker", "-l", "info", "-n", name]
        command += ["--without-mingle", "--without-gossip", "-P", pool, "-c", concurrency, *flags]
        worker = self.run(command, TEST_CELERY_SETTINGS=json.dumps({**self.settings, **(settings or {})}), **env)
        worker.name = name
        if wait:
            worker.logged(" ready.")
        return worker

    def frozen_pool(self, worker):
        """Stop the worker's one pool process, so that the next job is claimed and not started."""
        (pool,) = psutil.Process(worker.pid).children()
        pool.suspend()
        return pool

    def signature(self, job, *args, task="guarded", **options):
        signature = self.app.tasks[task].si(job.__name__, *args)
        return signature.set(headers={"jobguard": options}) if options else signature

    def submit(self, job, *args, job_id=None, delay=None, priority=None, task="guarded", **options):
        signature = self.signature(job, *args, task=task, **options)
        return signature.apply_async(task_id=job_id, countdown=delay, priority=priority).id

    def _meta(self, job_id):
        return self.app.backend.get_task_meta(job_id, cache=False)

    def status(self, job_id):
        return self._meta(job_id)["status"]

    def result(self, job_id):
        assert self.settled(job_id) == "ok"
        return self._meta(job_id)["result"]

    def failure(self, job_id):
        """The stored exception and traceback, as text."""
        self.settled(job_id)
        meta = self._meta(job_id)
        return f"{type(meta['result']).__name__}: {meta['result']}\n{meta['traceback']}"

    def start_watcher(self, **env):
        command = [script("jobguard"), "watch", "-A", "tests.apps.celery_worker"]
        return self.run(command, TEST_CELERY_SETTINGS=json.dumps(self.settings), **env)


class RqRig(Rig):
    kind = "rq"
    worker_class = "jobguard.rq.GuardedWorker"
    FINAL = {"finished": "ok", "failed": "failed", "stopped": "stopped", "canceled": "stopped"}  # noqa: RUF012

    def __init__(self, folder, server):
        super().__init__(folder, server)
        self.connection = redis.Redis.from_url(server.url)
        self.queue = rq.Queue(connection=self.connection)

    def start_worker(self, *flags, url=None, worker_class=None, wait=True, **env):
        command = [script("rq"), "worker", "-u", url or self.server.url, "-w", worker_class or self.worker_class]
        worker = self.run([*command, *flags], **env)
        if wait:
            worker.logged("Listening on")
        return worker

    def submit(self, job, *args, job_id=None, delay=None, task="guarded", enqueue=None, **options):
        keywords = {
            "job_id": job_id,
            "job_timeout": -1,
            "result_ttl": 86400,
            "meta": {"jobguard_options": options},
            **(enqueue or {}),
        }
        function = getattr(rq_jobs, task)
        if delay:
            return self.queue.enqueue_in(timedelta(seconds=delay), function, job.__name__, *args, **keywords).id
        return self.queue.enqueue(function, job.__name__, *args, **keywords).id

    def job(self, job_id):
        return rq.job.Job.fetch(job_id, connection=self.connection)

    def status(self, job_id):
        return (self.connection.hget(f"rq:job:{job_id}", "status") or b"").decode()

    def result(self, job_id):
        assert self.settled(job_id) == "ok"
        return self.job(job_id).return_value()

    def failure(self, job_id):
        self.settled(job_id)
        return self.job(job_id).latest_result().exc_string

    def start_watcher(self, **env):
        return self.run([script("jobguard"), "watch"], JOBGUARD_REDIS_URL=self.server.url, **env)


class StockRqRig(RqRig):
    kind = "rq-stock"
    worker_class = "rq.Worker"


RIGS = {rig.kind: rig for rig in (CeleryRig, RqRig, StockRqRig)}
