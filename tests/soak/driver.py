"""Running a soak. The seed fixes the jobs, the cancels and the order of the faults, though not their timing."""

import contextlib
import itertools
import random
import threading
import time
from collections import Counter, defaultdict
from datetime import timezone

import psutil
from kombu.exceptions import OperationalError
from redis import RedisError

import jobguard
from devtools.servers import Proxy
from tests.apps import jobs as apps
from tests.soak import checker, faults, jobs, ledger, workers
from tests.soak.sentinel import behind_sentinel
from tests.support.rigs import restore_overdue
from tests.support.setups import set_up
from tests.support.waiting import is_alive

_BACKLOG = 25
_RETRIES = [{}, {}, {"aborted": 2}, {"aborted": 1, "crashed": 1, "failed": 1}]
_NEEDS_GPUS = [None] * 10 + [2, 1, 1, 0.75, 0.5, 0.25]
_NEEDS_GIBIBYTES = [0] * 17 + [1, 2, 3]
_PLAIN, _REQUEUED = 0.15, 0.06  # their shares of the wide mix
_QUIET_LIMIT = 60  # seconds with no fault and no job ending, after which what is left counts as stuck


def _lives(process):
    pid, created = process
    with contextlib.suppress(psutil.Error):
        return abs(psutil.Process(pid).create_time() - created) < 0.02 and is_alive(pid)
    return False


class Soak:
    def __init__(self, rig, plan, *, rabbit=None, sentinel=None):
        self.rig, self.plan, self.rabbit, self.sentinel = rig, plan, rabbit, sentinel
        self.mix, self.random = random.Random(plan.seed), random.Random(f"faults {plan.seed}")
        self.needs, self.wider = random.Random(f"needs {plan.seed}"), random.Random(f"wide {plan.seed}")
        self.slots = [workers.Slot(*numbered, Proxy(rig.server.port)) for numbered in enumerate(plan.workers)]
        self.submitted, self.open = [], {}
        self.sends_until = time.monotonic() + plan.seconds
        self.calm = threading.Event()
        self.ledger = ledger.Reader(rig.folder)
        self.errors = []
        self.numbers = itertools.count()

    def log(self, event, job=None, **details):
        ledger.write(self.rig.folder, event, job, **details)

    def run(self):
        (self.rig.folder / "locks").mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            for slot in self.slots:
                stack.enter_context(slot.proxy)
                workers.start(self, slot)
            chaos = threading.Thread(target=self._chaos)
            chaos.start()
            try:
                self._drive(until_all_sent=True)
            finally:
                self.calm.set()
                chaos.join()
            assert not self.errors, self.errors
            assert not self._left_to_send(), "the workers stopped taking jobs"
            self._drive(until_all_sent=False)
            return self._gather()

    def _left_to_send(self):
        return self.plan.count - len(self.submitted) if time.monotonic() < self.sends_until else 0

    def _chaos(self):
        """One fault at a time for each worker. Faults of different workers, and of the servers, overlap."""
        deck, active = [], {}
        own, shared = faults.chosen(self)
        next_fault = time.monotonic() + self.plan.fault_every
        try:
            while active or not self.calm.is_set():
                time.sleep(0.05)
                for target, (fault, repair_at, details) in list(active.items()):
                    if time.monotonic() < repair_at:
                        continue
                    if (lasts := next(fault, None)) is not None:
                        active[target] = fault, time.monotonic() + lasts, details
                    else:
                        self.log("fault", until=time.time(), **details)
                        del active[target]
                for number, slot in enumerate(self.slots):
                    if number not in active and not slot.worker.running:
                        self.log("gone", pid=slot.worker.pid)
                        workers.start(self, slot)
                if time.monotonic() >= next_fault and not self.calm.is_set():
                    deck = deck or self.random.sample(own + shared, len(own + shared))
                    number = self.random.randrange(len(self.slots))
                    target = deck[-1] if deck[-1] in shared else number
                    if target not in active:
                        began, strike, slot = time.time(), deck.pop(), self.slots[number]
                        slot.killed = None
                        fault = strike(self, slot)
                        if (lasts := next(fault, None)) is None:
                            continue
                        worker = slot.worker.pid if target == number else None
                        details = {"name": strike.__name__, "from": began, "killed": slot.killed, "worker": worker}
                        active[target] = fault, time.monotonic() + lasts, details
                        next_fault = time.monotonic() + self.random.uniform(0, 2 * self.plan.fault_every)
        except Exception as error:
            self.errors.append(error)
            raise

    def _drive(self, *, until_all_sent):
        moved = restored = time.monotonic()
        while self._left_to_send() if until_all_sent else self.open:
            if self.errors or time.monotonic() - moved > _QUIET_LIMIT * (3 if until_all_sent else 1):
                return
            with contextlib.suppress(jobguard.StoreUnavailable):
                recent = sum(time.monotonic() - sent < 15 for sent, _ in self.open.values())
                for _ in range(min(_BACKLOG - recent, self._left_to_send())):
                    self._submit()
                if self._observe():
                    moved = time.monotonic()
            if time.monotonic() - restored > 2:
                restored = time.monotonic()
                self._restore()
            time.sleep(0.1)

    def _restore(self):
        if self.rig.kind == "celery" and not self.rabbit:
            with contextlib.suppress(OperationalError, RedisError):
                restore_overdue(self.rig)

    def _submit(self):
        kind = self.mix.choices(list(jobs.KINDS), [share for _, _, share in jobs.KINDS.values()])[0]
        retry_on = self.mix.choice(_RETRIES)
        cancel_in = self.mix.uniform(0, 3) if self.mix.random() < 0.12 else None
        number = next(self.numbers)
        job, options = f"job-{number}", {**jobs.KINDS[kind][1], "retry_on": retry_on}
        if self.rig.kind == "celery" and not self.rabbit and number % 4 == 3:
            options["priority"] = 3  # a list of its own, which is taken from in another way
        if needs_gpus := self.needs.choice(_NEEDS_GPUS):
            options["needs_gpus"] = needs_gpus
        task, gibibytes, remembers = "soaked", 0, self.plan.wide and self.plan.all_current
        if not self.plan.all_current:
            options.pop("needs_gpus", None)
        if remembers:
            if gibibytes := self.wider.choice(_NEEDS_GIBIBYTES):
                options["needs_memory"] = f"{gibibytes}GiB"
            if self.wider.random() < _REQUEUED and not jobs.KINDS[kind][1]:
                kind = "requeued"
                options.update(jobs.KINDS[kind][1])
        # A stock RQ worker would run a plain job with no supervision, and a `GuardedWorker` treats it as any other.
        if self.plan.wide and "stock" not in self.plan.workers and self.wider.random() < _PLAIN:
            task = "plain"
        if task == "plain" and self.rig.kind == "celery":
            if self._send("tests.soak.plain:run", job, job_id=job, task=task):
                self.log("submit plain", job)
            return
        arguments = kind, self.plan.jobs_per_process > 1, options.get("needs_gpus"), gibibytes, remembers
        if self._send("tests.soak.jobs:run", *arguments, job_id=job, task=task, **options):
            asks = {"has_needs": bool(options.get("needs_gpus") or gibibytes), "priority": options.get("priority")}
            self.log("submit", job, kind=kind, retry_on=retry_on, has_hook=task != "plain", **asks)
            self.open[job] = time.monotonic(), cancel_in

    def _send(self, *arguments, job_id, **options):
        try:
            self.rig.submit(apps.call, *arguments, job_id=job_id, **options)
        except Exception:  # a server is down, and whether the job was sent is anyone's guess
            time.sleep(1)
            return False
        self.submitted.append(job_id)
        return True

    def _observe(self):
        ended = 0
        for job, (sent, cancel_in) in list(self.open.items()):
            if cancel_in is not None and time.monotonic() - sent > cancel_in:
                self.log("ask", job)
                answer = self.rig.client.cancel(job)
                just_taken = answer.state == "stopping" and not answer.attempts
                self.log("cancel", job, attempts=len(answer.attempts), just_taken=just_taken)
                self.open[job] = sent, None
            with contextlib.suppress(TimeoutError):
                record = self.rig.client.wait(job, timeout=0)
                self.log("seen", job, state=record.state, alive=self._alive(job))
                del self.open[job]
                ended += 1
        return ended

    def _alive(self, job):
        recent = self.ledger.events()[-3000:]
        return [e["process"] for e in recent if e["job"] == job and "process" in e and _lives(e["process"])]

    def _awaited(self):
        """The ended jobs whose hook has yet to run, and the plain tasks that have yet to run."""
        jobs_with = defaultdict(set)
        for event in self.ledger.events():
            if event.get("has_hook", True):
                jobs_with[event["event"]].add(event["job"])
        unhooked = (jobs_with["submit"] & jobs_with["seen"]) - jobs_with["hook"]
        return unhooked | (jobs_with["submit plain"] - jobs_with["ran"])

    def _gather(self):
        rig = self.rig
        deadline = time.monotonic() + _QUIET_LIMIT
        while self._awaited() and time.monotonic() < deadline:
            time.sleep(0.5)
            self._restore()
        self._log_strays()
        if "stock" in self.plan.workers:
            self._log_takers()
        records, queue = {}, {}
        # A job whose sending raised may have run all the same, and its ending says whether its process may be kept.
        for job in {*self.submitted, *(event["job"] for event in self.ledger.events() if event["event"] == "start")}:
            with contextlib.suppress(jobguard.JobNotFound):
                records[job] = rig.client.get(job).to_dict()
            verdict = rig.FINAL.get(rig.status(job))
            queue[job] = verdict, rig.result(job) if verdict == "ok" else None
        events = self.ledger.events()
        survivors = [event for event in events if "process" in event and _lives(event["process"])]
        return checker.Evidence(events, records, queue, survivors, self.plan.jobs_per_process)

    def _log_takers(self):
        """Which worker took each job last, and when, as RQ has it."""
        for job in map(self.rig.job, self.submitted):
            if job.worker_name and job.started_at:
                since = job.started_at.replace(tzinfo=timezone.utc).timestamp()
                self.log("taken", job.id, name=job.worker_name, since=since)

    def _log_strays(self):
        """A guardian, and the process that it keeps or has forked ahead, must not outlast their worker."""

        def strays():
            return [process for worker in self.rig.programs if not worker.running for process in worker.family()]

        deadline = time.monotonic() + _QUIET_LIMIT
        while (found := strays()) and time.monotonic() < deadline:
            time.sleep(0.5)
        for process in found:
            with contextlib.suppress(psutil.Error):
                self.log("stray", process=jobs.identity(process.pid))


def soak(make_rig, folder, setup, plan):
    """Run a soak, and return its evidence."""
    with set_up(setup, make_rig, folder) as (rig, rabbit), contextlib.ExitStack() as stack:
        sentinel = stack.enter_context(behind_sentinel(rig, is_broker=not rabbit)) if plan.sentinel else None
        return Soak(rig, plan, rabbit=rabbit, sentinel=sentinel).run()


def most_jobs_in_a_process(evidence):
    return max(len({start["job"] for start in starts}) for starts in checker.served(evidence))


def summary(evidence):
    count = Counter(event["name"] for event in evidence.events if event["event"] == "fault")
    states = Counter(record["state"] for record in evidence.records.values())
    seen = Counter(event["event"] for event in evidence.events)
    processes = len(checker.served(evidence))
    placed = Counter(event["host"] for event in evidence.events if event["event"] == "devices" and event["gpus"])
    recalls = sum(event["event"] == "recalled" and bool(event["values"]) for event in evidence.events)
    return (
        f"{seen['submit'] + seen['submit plain']} jobs in {processes} processes; attempts with GPUs {dict(placed)}; "
        f"{recalls} attempts that recalled values; endings {dict(states)}; {count.total()} faults {dict(count)}"
    )
