"""Driving the RQ application: stock, under `GuardedWorker`, and decorated under a stock worker."""

import redis
import rq
from rq import Callback

import jobguard
from tests.dropin.apps import rq_jobs
from tests.dropin.sides import Side, deployed, path_of
from tests.support.processes import script
from tests.support.waiting import until

CALLBACKS = {
    "on_success": Callback(rq_jobs.on_success),
    "on_failure": Callback(rq_jobs.on_failure),
    "on_stopped": Callback(rq_jobs.on_stopped),
}
# Imported once by the worker, rather than by each job.
PRELOAD = ("-c", rq_jobs.__name__)
HANDLERS = [
    word
    for name in ("first_handler", "second_handler")
    for word in ("--exception-handler", f"{rq_jobs.__name__}.{name}")
]


class StockRq(Side):
    READY = "Listening on"
    kind = "stock"
    worker_class = "rq.Worker"
    decorates = ""

    def __init__(self, folder, server):
        super().__init__(folder, server)
        self.connection = redis.Redis.from_url(server.url)
        self.queue = rq.Queue(connection=self.connection)
        self.env.update(TEST_DECORATE=self.decorates, TEST_REDIS_URL=server.url)

    def start_worker(self, *flags, command="worker", worker_class=None, **env):
        words = [script("rq"), command, "-u", self.server.url, "-w", worker_class or self.worker_class]
        return self.run([*words, *flags], **env)

    def send(self, function, *args, **options):
        return self.queue.enqueue(function, *args, **options).id

    def start(self, function, *args, **options):
        """Enqueue a job that calls `function`."""
        return self.send(rq_jobs.act, path_of(function), *args, **options)

    def job(self, job_id):
        return self.queue.fetch_job(job_id)

    def status(self, job_id):
        return (self.connection.hget(f"rq:job:{job_id}", "status") or b"").decode()

    def settled(self, job_id):
        final = ("finished", "failed", "stopped", "canceled")
        return until(lambda: (status := self.status(job_id)) in final and status, f"{self.kind} to settle {job_id}")

    def outcome(self, job_id):
        """RQ's final status, and the result or the last line of the stored traceback."""
        status = self.settled(job_id)
        result = self.job(job_id).latest_result()
        if status == "finished":
            return status, result.return_value
        return status, result and (result.exc_string or "").strip().rpartition("\n")[2]

    def drain(self):
        """Wait until the one worker has done all that it does for the jobs before this one."""
        self.settled(self.send("os.getpid"))

    def events(self, job_id):
        """The calls of the job's callbacks and of the worker's exception handlers."""
        self.settled(job_id)
        self.drain()
        return self.lines(f"{job_id}-events")

    def registries(self, job_id):
        kinds = ("started", "finished", "failed", "deferred", "scheduled", "canceled")
        held = {kind: getattr(self.queue, f"{kind}_job_registry").get_job_ids() for kind in kinds}
        # RQ 2.0 lists a started job with its execution's id behind it.
        return [kind for kind in kinds if any(entry.startswith(job_id) for entry in held[kind])]

    def check_record(self, job_id, state, reason=None, **expected):
        if not self.guarded:
            self.settled(job_id)  # until then jobguard reads it from RQ, as queued
        record = super().check_record(job_id, state, reason, **expected)
        if record:
            note = {"state": record.state, "reason": record.reason, "message": record.message}
            until(lambda: self.job(job_id).meta.get("jobguard") == note, f"{note} in the job's meta")
        return record

    def is_unknown(self, job_id):
        try:
            self.client.get(job_id)
        except jobguard.JobNotFound:
            return True
        return False


class UnderGuardedWorker(StockRq):
    kind = "GuardedWorker"
    guarded = True
    worker_class = "jobguard.rq.GuardedWorker"


class Decorated(StockRq):
    kind = "@guard"
    guarded = True
    decorates = "yes"


def rq_trio(tmp_path_factory):
    return deployed(tmp_path_factory, StockRq, UnderGuardedWorker, Decorated)
