"""Listing and draining hosts, and keeping jobs away from one that is broken."""

import importlib.metadata
import signal

import pytest

import jobguard
from jobguard._model.placing import Machine, Want
from jobguard._model.states import Ending
from jobguard._store import fleet
from jobguard._store.lease import Admission, Lease
from jobguard._store.requests import Admitting, Delivery, Follows, Job, Policy
from jobguard._store.room import Rooms, room_of
from jobguard._store.store import PREFIX, Store, new_token
from tests.apps import jobs
from tests.placing.driving import booked, hold, holding, start_workers, submit, waiting
from tests.support.rigs import absent_owner, finish
from tests.support.waiting import is_alive, until


def test_a_worker_is_listed_with_its_jobs_and_its_devices(full_rig, gpus):
    rig = full_rig
    (worker,) = start_workers(
        rig, 1, **gpus.env, CUDA_VISIBLE_DEVICES="GPU-0003,1", JOBGUARD_HOST="node", JOBGUARD_HOST_MEMORY="64GiB"
    )
    gpus.use(holding(rig, "a", needs_gpus=0.5, needs_memory="1GiB")["pid"], 1 << 30, gpu=1)

    (listed,) = until(lambda: [one for one in rig.client.list_workers() if one.gpus[0].used])

    assert (listed.host, listed.state, listed.jobs, len(listed.queues)) == ("node", "ready", ("a",), 1)
    assert (listed.memory, listed.memory_reserved, listed.version) == (
        64 << 30,
        1 << 30,
        importlib.metadata.version("jobguard"),
    )
    assert listed.to_dict()["gpus"] == [
        {
            "number": 1,
            "uuid": "GPU-0001-0",
            "memory": 16 << 30,
            "used": 1 << 30,
            "holders": [{"job_id": "a", "share": 0.5, "kept": False}],
        },
        {"number": 3, "uuid": "GPU-0003-0", "memory": 16 << 30, "used": 0, "holders": []},
    ]
    worker.freeze()
    raw = rig.server.client()
    raw.zincrby(f"{PREFIX}workers", -20, *raw.zrange(f"{PREFIX}workers", 0, 0))
    assert rig.client.list_workers()[0].state == "unresponsive"


@pytest.mark.core
def test_a_drain_lets_jobs_finish_starts_none_and_outlives_the_worker(full_rig):
    rig = full_rig
    (worker,) = start_workers(rig, 1, JOBGUARD_HOST="node")
    holding(rig, "running")

    rig.client.drain("node", reason="new driver")
    hold(rig, "next")
    rig.release("running")

    assert rig.result("running") == "running"
    assert "(new driver)" in waiting(rig, "next", "node takes no jobs").waiting
    worker.signal(signal.SIGTERM)
    worker.wait()
    (worker,) = start_workers(rig, 1, JOBGUARD_HOST="node")
    worker.logged("This worker takes no more jobs")
    assert [(one.state, one.jobs) for one in rig.client.list_workers()] == [("draining", ())]
    assert not rig.lines("has-next")
    rig.client.undrain("node")
    rig.noted("has-next")


def test_a_drain_now_stops_jobs_and_kept_processes_and_a_retry_goes_elsewhere(full_rig):
    rig = full_rig
    start_workers(rig, 3, JOBGUARD_HOST="old", JOBGUARD_GPUS="0")
    stopped = rig.submit(jobs.cooperate, retry_on={"aborted": 1})
    rig.noted("started")
    holding(rig, "stubborn", on_shutdown="finish")
    kept = rig.result(submit(rig, "seen", needs_gpus=1, max_jobs_per_process=5))
    start_workers(rig, 1, JOBGUARD_HOST="new")

    rig.client.drain("old", now=True)

    first, second = rig.reached(stopped, lambda record: len(record.attempts) == 2).attempts
    assert (first.state, first.reason, first.host, second.host) == ("aborted", "worker-shutdown", "old", "new")
    assert "old was drained by" in first.message
    assert rig.lines("checkpoint")
    until(lambda: not is_alive(kept["pid"]) and not booked(rig), "the kept process to go")
    rig.release("stubborn")
    assert rig.result("stubborn") == "stubborn"


def test_a_broken_host_is_avoided_then_cordoned_and_comes_back_by_a_trial(full_rig):
    rig, raw = full_rig, full_rig.server.client()
    start_workers(rig, 1, JOBGUARD_HOST="good")
    holding(rig, "blocker")
    (broken,) = start_workers(rig, 1, JOBGUARD_HOST="bad", JOBGUARD_RETRY_BACKOFF="0")
    job_ids = [submit(rig, "crash_on", "bad", retry_on={"crashed": 5}) for _ in range(3)]
    for job_id in job_ids:
        rig.reached(job_id, lambda record: record.attempts and record.attempts[0].state == "crashed")

    rig.release("blocker")

    assert [rig.wait(job_id).attempts[-1].host for job_id in job_ids] == ["good"] * 3
    bad, good = rig.client.list_workers()
    assert (bad.state, good.state) == ("cordoned", "ready")
    assert all(f"[{job_id}] ended as crashed" in bad.reason for job_id in job_ids)
    broken.logged("3 jobs failed here and then succeeded elsewhere")
    holding(rig, "blocker-2")
    trial = submit(rig, "seen")
    raw.hset(f"{PREFIX}host:bad", "trial_at", 0)
    assert rig.result(trial)["host"] == "bad"
    until(lambda: rig.client.list_workers()[0].state == "ready", "the cordon to be lifted")


def test_a_retry_does_not_wait_long_for_another_host(full_rig):
    rig = full_rig
    start_workers(rig, 1, JOBGUARD_HOST="busy")
    holding(rig, "blocker")
    start_workers(rig, 1, JOBGUARD_HOST="idle")

    record = rig.wait(submit(rig, "fail_once_with", "CUDA error: unspecified launch failure", retry_on={"failed": 1}))

    first, second = record.attempts
    assert (record.state, first.host, second.host) == ("succeeded", "idle", "idle")
    assert (second.started_at - first.ended_at).total_seconds() >= 10


class Hosts:
    """The store's side alone, with no worker."""

    def __init__(self, url, monkeypatch):
        self.url, self.client, self._monkeypatch = url, jobguard.Client(url), monkeypatch

    def store(self, host):
        self._monkeypatch.setenv("JOBGUARD_HOST", host)
        return Store(self.url)

    def report(self, host, *rooms, is_stopping=False):
        profile = fleet.Profile(host, host, rooms, rooms, Machine((), 1), "1", is_stopping)
        fleet.report(self.store(host), host, profile, has_reported=False)
        self.store(host).redis.zincrby(f"{PREFIX}workers", 3600, host)  # or it would fall silent in a slow test

    def lease(self, host, job_id, follows=None):
        owner = absent_owner(self.url)
        owner.store = self.store(host)
        policy = Policy({"failed": 9, "crashed": 9, "aborted": 9}, delays=[0])
        return Lease(owner, Job(job_id, "train", "q", "test:q"), Delivery(new_token(), follows), policy)

    def run(self, job_id, *attempts, reason=None, **more):
        follows = None
        for host, state in attempts:
            lease = self.lease(host, job_id, follows)
            assert lease.start() == Admission.GO
            follows = Follows(lease.run, lease.number)
            finish(lease, Ending(state, None if state == "succeeded" else reason, "It ended."), **more)
            lease.written()
        return follows

    def states(self):
        return {worker.host: worker.state for worker in self.client.list_workers()}


@pytest.fixture
def hosts(server, monkeypatch):
    hosts = Hosts(server.url, monkeypatch)
    hosts.report("a", "q")
    hosts.report("b", "q")
    return hosts


def blame_a(hosts, job_ids, state="failed"):
    for job_id in job_ids:
        hosts.run(job_id, ("a", state), ("b", "succeeded"))


@pytest.mark.parametrize(("crashes", "seconds"), [("a", 10), ("aa", 60), ("aaa", 360), ("aaaa", 600), ("aaba", 10)])
def test_a_retry_waits_longer_for_another_host_each_time_that_this_one_has_failed_it(hosts, crashes, seconds):
    follows = hosts.run("1", *((host, "crashed") for host in crashes))
    rooms = Rooms(hosts.store("a"))
    rooms.attended = [room_of(None, "q")]
    hosts.report("b", *rooms.attended)

    assert rooms.park(hosts.lease("a", "1", follows), 0, {}, Want()) == Admission.GO

    ((_, waiter),) = rooms.look({"test:q": 0}).waiters
    assert (waiter.shuns, waiter.shuns_for) == ("a", seconds)


def test_it_takes_three_different_jobs_and_undrain_lifts_it(hosts):
    hosts.run("1", ("a", "failed"), ("a", "failed"), ("a", "failed"), ("b", "succeeded"))
    blame_a(hosts, "2")
    assert hosts.states() == {"a": "ready", "b": "ready"}

    blame_a(hosts, "3")

    assert hosts.states() == {"a": "cordoned", "b": "ready"}
    lease = hosts.lease("a", "4")
    lease.admitting = Admitting("q")
    assert lease.start() == Admission.CLOSED
    hosts.client.undrain("a")
    assert lease.start() == Admission.GO


@pytest.mark.parametrize(("after_error", "state"), [(False, "ready"), (True, "cordoned")])
def test_a_retry_that_a_job_asks_for_counts_only_after_an_exception(hosts, after_error, state):
    for job_id in "123":
        hosts.run(job_id, ("a", "failed"), ("b", "succeeded"), reason="retry", after_error=after_error)

    assert hosts.states()["a"] == state


def test_jobs_that_fail_everywhere_cordon_nobody(hosts):
    for job_id in "1234":
        hosts.run(job_id, ("a", "crashed"), ("b", "crashed"), ("a", "crashed"))

    assert set(hosts.states().values()) == {"ready"}


def test_a_host_on_which_the_task_also_succeeds_is_not_cordoned(hosts):
    blame_a(hosts, "12")
    hosts.run("fine", ("a", "succeeded"))
    blame_a(hosts, "34")

    assert hosts.states()["a"] == "ready"


def test_one_death_of_a_worker_counts_once_however_many_jobs_it_had(hosts):
    blame_a(hosts, "123", "aborted")

    assert hosts.states()["a"] == "ready"


def test_the_last_host_of_a_queue_is_never_cordoned(hosts):
    hosts.report("a", "q", "only here")
    blame_a(hosts, "123")
    assert hosts.states()["a"] == "ready"
    hosts.report("a", "q")
    blame_a(hosts, "4")
    assert hosts.states()["a"] == "cordoned"

    fleet.forget(hosts.store("b"), "b")
    hosts.report("a", "q")

    assert hosts.states() == {"a": "ready"}


def test_a_trial_is_one_job_and_one_that_fails_puts_off_the_next(hosts, server):
    blame_a(hosts, "123")
    server.client().hset(f"{PREFIX}host:a", "trial_at", 0)
    trial, other = hosts.lease("a", "trial"), hosts.lease("a", "other")
    trial.admitting = other.admitting = Admitting("q")

    assert (trial.start(), other.start()) == (Admission.GO, Admission.CLOSED)
    finish(trial, Ending("crashed", None, "It ended."))
    trial.written()

    assert (other.start(), hosts.states()["a"]) == (Admission.CLOSED, "cordoned")


def test_a_host_that_has_been_mended_is_not_cordoned_for_what_failed_there_before(hosts):
    failed = {job_id: hosts.run(job_id, ("a", "failed")) for job_id in "123"}
    hosts.client.undrain("a")

    for job_id, follows in failed.items():
        (lease := hosts.lease("b", job_id, follows)).start()
        finish(lease, Ending("succeeded", None, "It ended."))

    assert hosts.states()["a"] == "ready"


def test_a_jobs_own_limit_of_gpu_memory_counts_against_no_host(hosts):
    for job_id in "123":
        hosts.run(job_id, ("a", "failed"), ("b", "succeeded"), reason="gpu", over_gpu_limit=True)

    assert hosts.states()["a"] == "ready"


def test_a_worker_that_is_shutting_down_does_not_make_another_host_dispensable(hosts):
    blame_a(hosts, "123")
    hosts.report("a", "q", is_stopping=True)
    assert hosts.states()["a"] == "cordoned"

    hosts.report("b", "q", is_stopping=True)
    hosts.report("a", "q")

    assert hosts.states()["a"] == "ready"
