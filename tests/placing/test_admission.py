"""A job starts only where what it needs is free, sees only that, and waits at no cost meanwhile."""

import os
import signal
import sys

import pytest

from devtools.servers import Proxy
from jobguard._engine.placer import Placer
from jobguard._model.placing import Needs, Want
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.room import room_of
from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.placing.driving import booked, hold, holding, start_workers, submit, waiting
from tests.support.nvml import StandIn
from tests.support.processes import script
from tests.support.rigs import absent_owner
from tests.support.waiting import is_alive, until

GIB = 1 << 30


@pytest.mark.core
def test_each_job_sees_its_own_devices_and_the_next_waits_for_one(full_rig):
    rig = full_rig
    start_workers(rig, 3, JOBGUARD_GPUS="2,5,7", JOBGUARD_HOST="node")
    pair, single = holding(rig, "pair", needs_gpus=2), holding(rig, "single", needs_gpus=1)
    hold(rig, "next", needs_gpus=1, max_runtime=60)

    record = waiting(rig, "next", "single has GPU 7")

    assert (pair["gpus"], pair["visible"], pair["order"], single["visible"]) == ([2, 5], "2,5", "PCI_BUS_ID", "7")
    assert record.waiting == "Waiting for 1 GPU. On node, pair has GPUs 2,5, single has GPU 7."
    assert (record.state, record.attempts) == ("queued", ())
    assert [one.waiting for one in rig.client.list_jobs(state="queued")] == [record.waiting]
    assert rig.result(submit(rig, "seen"))["visible"] == "all"  # so it holds no slot
    assert rig.result(submit(rig, "seen", needs_gpus=0))["visible"] == ""
    rig.release("single")
    assert rig.noted("has-next")["gpus"] == [7]
    (attempt,) = rig.client.get("next").attempts
    assert (attempt.gpus, attempt.host) == ((7,), "node")
    for name in ("pair", "next"):
        rig.release(name)
        assert rig.result(name) == name
    until(lambda: not booked(rig), "the ledger to be empty")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_so_does_one_that_names_its_start_method(full_rig, start_method):
    start_workers(full_rig, 1, JOBGUARD_GPUS="3")

    assert full_rig.result(submit(full_rig, "seen", needs_gpus=1, start_method=start_method))["visible"] == "3"


def test_both_queues_and_the_command_line_share_one_ledger(make_rig):
    celery, rq, env = make_rig("celery"), make_rig("rq"), {"JOBGUARD_GPUS": "0,1"}
    start_workers(celery, 2, **env)
    start_workers(rq, 1, **env)
    assert (holding(celery, "a", needs_gpus=1)["gpus"], holding(rq, "b", needs_gpus=1)["gpus"]) == ([0], [1])
    flags = ["-u", rq.server.url, "--id", "c", "--needs-gpus", "1"]

    command = rq.run([script("jobguard"), "run", *flags, "--", "sh", "-c", "echo sees $CUDA_VISIBLE_DEVICES"], **env)

    command.logged("a has GPU 0, b has GPU 1.")
    waiting(rq, "c", "b has GPU 1")
    rq.release("b")
    assert command.wait() == 0
    assert "sees 1" in command.log
    assert rq.client.get("c").attempts[0].gpus == (1,)


@pytest.mark.parametrize("how", ["cancel", "signal"])
def test_a_command_that_waits_can_be_stopped(make_rig, how):
    rig = make_rig("rq")
    rig.client.drain("node")
    flags = ["-u", rig.server.url, "--id", "c"]
    command = rig.run([script("jobguard"), "run", *flags, "--", "touch", "ran"], JOBGUARD_HOST="node")
    command.logged("node takes no jobs")

    rig.client.cancel("c") if how == "cancel" else command.signal(signal.SIGTERM)

    assert command.wait() == 143
    assert (rig.client.get("c").state.terminal, (rig.folder / "ran").exists()) == (True, False)


def test_a_cancel_between_two_attempts_of_a_command_stands(make_rig):
    rig = make_rig("rq")
    flags = ["-u", rig.server.url, "--id", "c", "--needs-memory", "1MiB", "--retry-on", "failed=1"]
    command = rig.run([sys.executable, "-m", "tests.apps.slow_retry", "run", *flags, "--", "false"])
    command.logged("between attempts")

    rig.client.cancel("c")
    rig.release("again")

    assert command.wait() == 1  # the last attempt's own status
    record = rig.client.get("c")
    assert (record.state, len(record.attempts)) == ("killed-by-user", 1)


def test_a_command_that_waits_outlasts_an_outage_of_redis(make_rig):
    rig = make_rig("rq")
    rig.client.drain("node")
    flags = ["-u", rig.server.url, "--id", "c"]
    command = rig.run([script("jobguard"), "run", *flags, "--", "true"], JOBGUARD_HOST="node")
    command.logged("node takes no jobs")
    waiting(rig, "c", "node takes no jobs")
    command.freeze()
    raw = rig.server.client()
    raw.zadd(f"{PREFIX}expiries", {raw.get(f"{PREFIX}id:c"): 0})  # as Redis would find it on its return

    assert rig.client.get("c").state == "queued"
    command.thaw()
    rig.client.undrain("node")
    assert command.wait() == 0


def test_shares_are_packed_and_held_as_the_jobs_limit(full_rig, gpus):
    rig = full_rig
    start_workers(rig, 3, **gpus.env, JOBGUARD_GPUS="1,2")
    first, second = holding(rig, "a", needs_gpus=0.5), holding(rig, "b", needs_gpu_memory="4GiB")

    record = rig.wait(submit(rig, "fill_gpu", 5 * GIB, needs_gpus=0.25))

    assert first["gpus"] == second["gpus"] == list(record.attempts[0].gpus) == [1]
    assert (record.state, record.reason, record.attempts[0].evidence.gpu_memory_limit) == ("oom", "gpu", 4 * GIB)
    assert rig.result(submit(rig, "seen", needs_gpus=1))["gpus"] == [2]


def test_a_device_that_is_too_small_broken_or_filled_by_a_stranger_is_passed_over(full_rig, gpus):
    rig = full_rig
    gpus.resize(0, 8 * GIB)
    gpus.lose(1)
    gpus.use(os.getpid(), 10 * GIB, gpu=2)
    start_workers(rig, 2, **gpus.env)
    assert holding(rig, "a", needs_gpus=1, needs_gpu_memory="12GiB")["gpus"] == [3]
    hold(rig, "b", needs_gpus=1, needs_gpu_memory="12GiB")
    waiting(rig, "b", "no job's is filling GPU 2")

    gpus.use(os.getpid(), 0, gpu=2)

    assert rig.noted("has-b")["gpus"] == [2]


def test_only_what_a_stranger_leaves_is_shared_though_the_first_job_has_used_none_of_it(make_rig, gpus):
    rig = make_rig("rq")
    gpus.use(os.getpid(), 8 * GIB, gpu=0)
    start_workers(rig, 2, **gpus.env, JOBGUARD_GPUS="0")
    holding(rig, "a", needs_gpus=0.5)

    waiting(rig, hold(rig, "b", needs_gpus=0.5), "no job's is filling GPU 0")
    assert rig.result(submit(rig, "seen", needs_memory="1GiB"))["gpus"] == []  # a worker has looked past it
    assert rig.client.get("b").state == "queued"
    gpus.use(os.getpid(), 0, gpu=0)

    assert rig.noted("has-b")["gpus"] == [0]


def test_a_kept_process_hands_no_stranger_on_to_its_next_job(make_rig, gpus):
    rig, kept = make_rig("rq"), {"needs_gpus": 0.5, "max_jobs_per_process": 5}
    gpus.use(os.getpid(), 8 * GIB, gpu=0)
    start_workers(rig, 1, **gpus.env, JOBGUARD_GPUS="0")
    rig.release("a")
    first = holding(rig, "a", **kept)
    rig.wait("a")
    gpus.use(os.getpid(), 0, gpu=0)
    gpus.use(first["pid"], 7 * GIB, gpu=0)
    assert holding(rig, "b", **kept)["pid"] == first["pid"]
    start_workers(rig, 1, **gpus.env, JOBGUARD_GPUS="0")

    assert holding(rig, "c", needs_gpus=0.5)["gpus"] == [0]


def test_containers_that_count_from_zero_are_told_apart_by_uuid(make_rig, tmp_path_factory):
    rig, views = make_rig("rq"), []
    for serial in (0, 0, 1):
        views.append(StandIn(tmp_path_factory.mktemp("container")))
        views[-1].number_from(serial)
        start_workers(rig, 1, **views[-1].env)

    assert [holding(rig, name, needs_gpus=1)["gpus"] for name in "ab"] == [[0], [0]]
    waiting(rig, hold(rig, "c", needs_gpus=1), "has GPU 0")
    assert sorted(len(worker.gpus[0].holders) for worker in rig.client.list_workers()) == [1, 1, 1]


@pytest.mark.core
def test_ram_is_set_aside_and_a_waiting_job_can_be_cancelled(full_rig):
    rig = full_rig
    start_workers(rig, 2, JOBGUARD_HOST_MEMORY="10GiB")
    assert holding(rig, "a", needs_memory="6GiB")["visible"] == "all"
    waiting(rig, hold(rig, "b", needs_memory="6GiB"), "a has 6 GiB of RAM")

    assert rig.client.cancel("b").state == "killed-by-user"

    assert rig.settled("b") == "stopped"
    assert rig.result(submit(rig, "seen", needs_memory="4GiB"))
    assert not rig.lines("has-b")


def test_a_job_that_no_host_could_hold_stays_queued_until_one_comes(full_rig):
    rig = full_rig
    start_workers(rig, 1, JOBGUARD_GPUS="0", JOBGUARD_HOST="small")
    job_id = submit(rig, "seen", needs_gpus=2)
    waiting(rig, job_id, "no known host could ever hold. The largest, small, has 1 GPU")

    start_workers(rig, 1, JOBGUARD_GPUS="0,1", JOBGUARD_HOST="large")

    assert rig.result(job_id)["host"] == "large"


def test_a_job_that_is_too_large_hides_no_smaller_one_of_about_its_size(full_rig):
    rig = full_rig
    *too_large, fitting = (submit(rig, "seen", needs_memory=f"{size}GiB") for size in (100, 110, 70))

    start_workers(rig, 1, JOBGUARD_HOST_MEMORY="80GiB", JOBGUARD_HOST="small")

    assert rig.result(fitting)["host"] == "small"
    start_workers(rig, 1, JOBGUARD_HOST_MEMORY="120GiB", JOBGUARD_HOST="large")
    assert [rig.result(job_id)["host"] for job_id in too_large] == ["large"] * 2


def test_nor_does_one_that_a_stranger_keeps_out_and_it_starts_once_that_has_left(make_rig, gpus):
    rig = make_rig("rq")
    gpus.resize(0, 48 * GIB)
    gpus.use(os.getpid(), 12 * GIB, gpu=0)
    _, kept_out = (submit(rig, "seen", needs_gpu_memory=f"{size}GiB") for size in (60, 45))

    start_workers(rig, 1, **gpus.env, JOBGUARD_GPUS="0")

    waiting(rig, kept_out, "no job's is filling GPU 0")
    assert rig.result(submit(rig, "seen", needs_gpu_memory="33GiB"))["gpus"] == [0]
    gpus.use(os.getpid(), 0, gpu=0)
    assert rig.result(kept_out)["gpus"] == [0]


def test_a_large_job_is_not_starved_and_only_what_ends_in_time_fills_the_gap(full_rig):
    rig = full_rig
    start_workers(rig, 3, JOBGUARD_GPUS="0,1")
    holding(rig, "long", needs_gpus=1, max_runtime="1h")
    waiting(rig, hold(rig, "large", needs_gpus=2), "long has GPU 0")
    rig.result(submit(rig, "seen", needs_gpus=1))  # it overtakes, once
    waiting(rig, "large", "kept for this job")

    waiting(rig, hold(rig, "small", needs_gpus=1), "kept for large")
    assert rig.result(submit(rig, "seen", needs_gpus=1, max_runtime="1m"))["gpus"] == [1]
    rig.release("long")

    assert rig.noted("has-large")["gpus"] == [0, 1]
    assert not rig.lines("has-small")


def test_waiting_jobs_go_by_their_celery_priority(celery_rig):
    rig = celery_rig
    start_workers(rig, 2, JOBGUARD_GPUS="0")
    holding(rig, "first", needs_gpus=1)
    for name, priority in (("low", 6), ("high", 0)):
        waiting(rig, hold(rig, name, needs_gpus=1, priority=priority), "first has")

    rig.release("first")

    rig.noted("has-high")
    assert not rig.lines("has-low")


@pytest.mark.core
def test_a_kept_process_has_its_gpu_until_another_job_needs_it(full_rig):
    rig, reuse = full_rig, {"needs_gpus": 1, "max_jobs_per_process": 10}
    start_workers(rig, 1, JOBGUARD_GPUS="0,1")
    first, second = (rig.result(submit(rig, "seen", **reuse)) for _ in range(2))
    assert first == second
    until(lambda: [one.kept for one in rig.client.list_workers()[0].gpus[0].holders] == [True])
    check = f"! kill -0 {first['pid']}"
    flags = ["-u", rig.server.url, "--needs-gpus", "2"]

    command = rig.run([script("jobguard"), "run", *flags, "--", "sh", "-c", check], JOBGUARD_GPUS="0,1")

    assert command.wait() == 0
    third = rig.result(submit(rig, "seen", **reuse))
    assert rig.result(submit(rig, "seen", needs_gpus=2))["gpus"] == [0, 1]
    assert not is_alive(third["pid"])
    until(lambda: not booked(rig), "the ledger to be empty")


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_each_slot_keeps_its_process_whichever_gpu_the_claim_had_chosen(celery_rig, pool):
    rig, reuse = celery_rig, {"needs_gpus": 1, "max_jobs_per_process": None}
    rig.start_worker(pool=pool, concurrency=3, JOBGUARD_GPUS="0,1,2")
    homes = {(one["pid"], *one["gpus"]) for one in [holding(rig, name, **reuse) for name in "abc"]}
    for name in "abc":
        rig.release(name)

    answers = [rig.result(job_id) for job_id in [submit(rig, "seen", **reuse) for _ in range(15)]]

    assert {(one["pid"], *one["gpus"]) for one in answers} <= homes


def test_a_gpu_is_free_only_once_the_processes_of_a_dead_workers_job_are_gone(make_rig):
    rig = make_rig("rq")
    (doomed,) = start_workers(rig, 1, JOBGUARD_GPUS="0")
    rig.submit(jobs.cooperate, "go", "saved", needs_gpus=1, grace=120, job_id="saving")
    rig.noted("started")
    start_workers(rig, 1, JOBGUARD_GPUS="0")
    hold(rig, "next", needs_gpus=1)

    doomed.signal(signal.SIGKILL)
    rig.noted("told")
    rig.outlast_a_lost_worker()

    waiting(rig, "next", "saving has GPU 0")
    rig.release("saved")
    rig.noted("has-next")


def test_a_gpu_of_a_container_that_was_killed_comes_free(full_rig):
    rig = full_rig
    (doomed,) = start_workers(rig, 1, JOBGUARD_GPUS="0")
    holding(rig, "a", needs_gpus=1)
    start_workers(rig, 1, JOBGUARD_GPUS="0")
    hold(rig, "b", needs_gpus=1)

    doomed.kill_all()

    rig.noted("has-b")


def test_a_frozen_worker_that_was_given_up_keeps_its_gpu_until_its_job_is_gone(make_rig):
    rig = make_rig("rq")
    (frozen,) = start_workers(rig, 1, JOBGUARD_GPUS="0", JOBGUARD_LOST_AFTER="3")
    pid = holding(rig, "a", needs_gpus=1, grace=0)["pid"]
    start_workers(rig, 1, JOBGUARD_GPUS="0")
    hold(rig, "b", needs_gpus=1)

    frozen.signal(signal.SIGSTOP)
    assert rig.wait("a").state == "aborted"
    rig.outlast_a_lost_worker()

    waiting(rig, "b", "a has GPU 0")
    frozen.signal(signal.SIGCONT)
    rig.noted("has-b")
    assert not is_alive(pid)


@pytest.mark.parametrize("loss", ["flush", "restart"])
def test_no_device_is_booked_twice_when_redis_loses_its_data(make_rig, loss):
    rig = make_rig("rq")
    start_workers(rig, 3, JOBGUARD_GPUS="0,1")
    holding(rig, "running", needs_gpus=1)
    kept = rig.result(submit(rig, "seen", needs_gpus=1, max_jobs_per_process=5))

    rig.server.client().flushall()
    if loss == "restart":
        rig.server.stop()
        rig.server.start()
    hold(rig, "pair", needs_gpus=2)

    assert holding(rig, "single", needs_gpus=1)["gpus"] == kept["gpus"] == [1]
    assert not is_alive(kept["pid"])
    waiting(rig, "pair", "running has GPU 0")
    assert rig.client.get("running").attempts[0].gpus == (0,)


def test_no_device_is_booked_twice_when_a_hosts_workers_are_cut_off_and_return_one_by_one(make_rig):
    rig = make_rig("rq")
    with Proxy(rig.server.port) as slow, Proxy(rig.server.port) as quick:
        rig.start_worker(url=f"redis://127.0.0.1:{slow.port}/0", JOBGUARD_GPUS="0")
        rig.submit(jobs.cooperate, "go", "saved", needs_gpus=1, grace=120, job_id="saving")
        rig.noted("started")
        rig.start_worker(url=f"redis://127.0.0.1:{quick.port}/0", JOBGUARD_GPUS="0")
        waiting(rig, hold(rig, "next", needs_gpus=1), "saving has GPU 0")
        slow.drop()
        quick.drop()
        assert rig.wait("saving").state == "aborted"
        (host,) = rig.server.client().keys(f"{PREFIX}host:*")
        opened = rig.server.client().hget(host, "opens_at")

        quick.resume()
        until(lambda: rig.server.client().hget(host, "opens_at") != opened, "the first worker to doubt the ledger")
        slow.resume()

        waiting(rig, "next", "saving has GPU 0")
        assert not rig.lines("has-next")
        rig.release("saved")
        rig.noted("has-next")


def test_a_dead_workers_kept_process_is_gone_before_its_gpu_is_given_again(make_rig):
    rig = make_rig("rq")
    (doomed,) = start_workers(rig, 1, JOBGUARD_GPUS="0")
    pid = rig.result(submit(rig, "exit_slowly", needs_gpus=1, max_jobs_per_process=5))
    start_workers(rig, 1, JOBGUARD_GPUS="0")

    doomed.signal(signal.SIGKILL)

    holding(rig, "next", needs_gpus=1)
    assert not is_alive(pid)


@pytest.mark.core
def test_a_job_that_waits_for_a_kept_process_to_go_is_not_lost_to_a_shutdown(full_rig, make_rig):
    rig, neighbour = full_rig, make_rig("rq" if full_rig.kind == "celery" else "celery")
    (leaving,) = start_workers(rig, 1, JOBGUARD_GPUS="0")
    (holder,) = start_workers(neighbour, 1, JOBGUARD_GPUS="0")
    neighbour.result(submit(neighbour, "seen", needs_gpus=1, max_jobs_per_process=5))
    until(lambda: [one.kept for one in rig.client.list_workers()[0].gpus[0].holders] == [True])
    holder.freeze()
    job_id = submit(rig, "seen", needs_gpus=1)
    rig.reached(job_id, lambda record: record.state == "running")

    leaving.signal(signal.SIGTERM)

    assert leaving.wait() == 0
    holder.thaw()
    rig.start_worker(JOBGUARD_GPUS="0")
    assert rig.result(job_id)["gpus"] == [0]
    assert [attempt.reason for attempt in rig.wait(job_id).attempts] == ["worker-shutdown", None]


def test_a_worker_whose_code_gives_a_waiting_job_other_needs_places_it_by_those(full_rig):
    rig = full_rig
    start_workers(rig, 2, JOBGUARD_HOST="old", JOBGUARD_GPUS="0", JOBGUARD_NEEDS_GPUS="1")
    holding(rig, "first")
    job_id = submit(rig, "seen")
    waiting(rig, job_id, "first has")

    start_workers(rig, 1, JOBGUARD_HOST="new", JOBGUARD_GPUS="0,1", JOBGUARD_NEEDS_GPUS="2")

    assert rig.result(job_id)["gpus"] == [0, 1]


@pytest.mark.parametrize("pool", ["solo", "prefork"])
def test_a_retry_is_placed_anew(celery_rig, pool):
    rig = celery_rig
    rig.start_worker(pool=pool, JOBGUARD_GPUS="3")

    record = rig.wait(submit(rig, "fail_once_with", "flaky", needs_gpus=1, retry_on={"failed": 1}))

    assert [(attempt.state, attempt.gpus) for attempt in record.attempts] == [("failed", (3,)), ("succeeded", (3,))]


def test_a_worker_that_looks_before_its_first_report_does_not_close_the_ledger(server):
    store, raw = store_for(server.url), server.client()
    placers = [Placer(store, name, lambda: None) for name in ("old", "new")]
    lease = Lease(absent_owner(server.url), Job("a", "train", "q", "rq:q"), Delivery("key"), Policy())
    placers[0].rooms.park(lease, 0, {}, Want(Needs(memory=1)))
    placers[0].patrol()
    opens_at = raw.hget(f"{PREFIX}host:{store.settings.host}", "opens_at")
    placers[1].rooms.attended = [room_of(None, "q")]

    placers[1].next({"rq:q": 0})
    placers[1].patrol()

    assert raw.hget(f"{PREFIX}host:{store.settings.host}", "opens_at") == opens_at


def test_a_kept_process_that_holds_more_than_its_share_gives_way(make_rig, gpus):
    rig = make_rig("rq")
    start_workers(rig, 1, **gpus.env, JOBGUARD_GPUS="0")
    options = {"needs_gpus": 0.25, "max_gpu_memory": "12GiB", "max_jobs_per_process": 5}
    kept = rig.result(submit(rig, "seen", **options))
    gpus.use(kept["pid"], 10 * GIB, gpu=0)
    until(lambda: rig.client.list_workers()[0].gpus[0].used, "the worker to see that")
    assert rig.result(submit(rig, "seen", **options))["pid"] == kept["pid"]

    job_id = submit(rig, "seen", needs_gpus=1)

    until(lambda: not is_alive(kept["pid"]), "the kept process to go")
    gpus.use(kept["pid"], 0, gpu=0)
    assert rig.result(job_id)["gpus"] == [0]


def test_a_job_that_a_real_stranger_keeps_out_costs_only_one_kept_process(make_rig, gpus):
    rig = make_rig("rq")
    gpus.use(os.getpid(), 8 * GIB, gpu=0)
    start_workers(rig, 1, **gpus.env, JOBGUARD_GPUS="0")
    waiting(rig, submit(rig, "seen", needs_gpus=1), "no job's is filling GPU 0")

    pids = {rig.result(submit(rig, "seen", needs_gpus=0.25, max_jobs_per_process=10))["pid"] for _ in range(4)}

    assert len(pids) <= 2


def test_a_job_that_is_too_large_hides_no_other_while_small_ones_keep_the_worker_busy(make_rig):
    rig = make_rig("rq")
    first = start_workers(rig, 1, JOBGUARD_HOST_MEMORY="1GiB")[0]
    rig.wait(submit(rig, "seen", needs_memory="1GiB"))  # so that the next worker has no wait for the ledger to open
    _, fitting, *small = (submit(rig, "seen", needs_memory=f"{size}GiB") for size in (60, 40, 4, 4, 4, 4))
    waiting(rig, small[-1], "no known host could ever hold")
    first.kill_all()

    rig.start_worker(JOBGUARD_HOST_MEMORY="48GiB")

    assert rig.wait(fitting).ended_at < rig.wait(small[-1]).ended_at
