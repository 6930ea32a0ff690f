"""Limits that change while a job lives: by `set_limits`, and by `grow_memory_to`."""

import getpass
import json
import signal
import subprocess
import sys

import pytest

import jobguard
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.keeping.driving import changes, endings, submit
from tests.placing import driving as placing
from tests.support.nvml import StandIn
from tests.support.processes import clean_environment, script
from tests.support.waiting import hold_for

pytestmark = pytest.mark.core

MIB = jobs.MIB


def has_limit(rig, job_id, limit):
    return rig.reached(job_id, lambda record: record.attempts and record.attempts[-1].evidence.memory_limit == limit)


def test_a_running_job_is_given_more_time_and_the_record_says_by_whom(rig):
    rig.start_worker()
    job_id = submit(rig, "watch_the_clock", 1000, max_runtime=100)
    assert 0 < rig.noted("left") <= 100

    record = rig.client.set_limits(job_id, max_runtime="1h", stall_timeout=None)

    assert 1000 < rig.result(job_id) < 3600
    assert changes(record) == changes(rig.wait(job_id)) == [("limit", {"max_runtime": 3600, "stall_timeout": None})]
    assert record.changes[0].by == getpass.getuser()
    json.dumps(record.to_dict())


def test_a_new_limit_ends_the_job_and_holds_for_its_retry(rig):
    rig.start_worker()
    job_id = rig.submit(jobs.hold, retry_on={"timeout": 1})
    rig.noted("started")

    rig.client.set_limits(job_id, max_runtime=0.2)

    assert endings(rig.wait(job_id)) == [("timeout", "runtime")] * 2


def test_a_job_that_has_not_started_takes_its_new_limits_with_it(rig):
    job_id = submit(rig, "outlast", 1, task="declared", max_runtime=0.2)

    assert rig.client.set_limits(job_id, max_runtime=None, max_memory="200MiB").state == "queued"

    rig.start_worker()
    assert rig.result(job_id) == "outlasted"
    assert rig.wait(job_id).attempts[0].evidence.memory_limit == 200 * MIB


@pytest.mark.parametrize("cgroups", ["off", "on"])
def test_memory_is_raised_and_then_lowered(full_rig, cgroups):
    rig = full_rig
    rig.start_worker(JOBGUARD_CGROUPS=cgroups)
    job_id = submit(rig, "use", 160, "fill", max_memory="80MiB")
    rig.noted("started")

    rig.client.set_limits(job_id, max_memory="300MiB")
    has_limit(rig, job_id, 300 * MIB)
    rig.release("fill")
    rig.noted("full")
    rig.client.set_limits(job_id, max_memory="100MiB")

    record = rig.wait(job_id)
    assert (record.state, record.reason, record.attempts[0].evidence.memory_limit) == ("oom", "limit", 100 * MIB)


def test_a_raised_limit_stands_when_the_workers_process_dies(make_rig):
    rig = make_rig("rq")
    worker = rig.start_worker()
    job_id = rig.submit(jobs.ignore_sigterm, task="declared", grace=600)
    rig.noted("started")
    rig.client.set_limits(job_id, max_memory="300MiB")
    has_limit(rig, job_id, 300 * MIB)

    worker.signal(signal.SIGKILL)
    rig.reached(job_id, lambda record: record.state == "stopping")
    rig.client.set_limits(job_id, grace=0)

    record = rig.wait(job_id)
    assert (record.reason, record.forced, record.attempts[0].evidence.memory_limit) == ("worker-lost", True, 300 * MIB)


def test_a_job_that_is_stopping_is_given_more_grace(full_rig):
    rig = full_rig
    rig.start_worker()
    job_id = submit(rig, "stop_slowly", grace=100)
    rig.noted("started")
    rig.client.cancel(job_id)
    rig.noted("told")

    rig.client.set_limits(job_id, grace=1000)

    rig.noted("grace")
    rig.client.set_limits(job_id, grace=0)
    assert rig.wait(job_id).forced


def test_more_memory_than_the_host_has_free_is_refused(full_rig):
    rig = full_rig
    placing.start_workers(rig, 2, JOBGUARD_HOST_MEMORY="1GiB")
    placing.holding(rig, "neighbour", needs_memory="600MiB")
    placing.holding(rig, "job", max_memory="100MiB")
    queued = rig.submit(jobs.echo)

    with pytest.raises(jobguard.ConfigError, match=r"more than .* has free.*424"):
        rig.client.set_limits("job", max_memory="500MiB", max_runtime=1)
    with pytest.raises(jobguard.ConfigError, match="any host"):
        rig.client.set_limits(queued, max_memory="2GiB")

    assert rig.client.get("job").changes == ()
    assert changes(rig.client.set_limits("job", max_memory="400MiB")) == [("limit", {"max_memory": 400 * MIB})]


def test_ram_that_is_in_use_is_not_free_either(make_rig):
    rig = make_rig("rq")
    rig.start_worker(JOBGUARD_HOST_MEMORY="8TiB")
    job_id = rig.submit(jobs.hold)
    rig.reached(job_id, lambda record: record.attempts and record.attempts[0].evidence.free_memory)

    with pytest.raises(jobguard.ConfigError, match="has free"):
        rig.client.set_limits(job_id, max_memory="7TiB")


def test_gpu_memory_is_held_to_a_new_limit_but_not_raised_into_a_neighbours_share(make_rig, tmp_path):
    rig = make_rig("celery")
    placing.start_workers(rig, 2, **StandIn(tmp_path, gpus=1).env)
    size = rig.client.list_workers()[0].gpus[0].memory
    placing.holding(rig, "neighbour", needs_gpus=0.5)
    job_id = placing.submit(rig, "fill_gpu", size // 8, needs_gpus=0.25)
    rig.noted("has-never")

    with pytest.raises(jobguard.ConfigError, match=r"max_gpu_memory.*has free"):
        rig.client.set_limits(job_id, max_gpu_memory=size * 3 // 4)
    rig.client.set_limits(job_id, max_gpu_memory=size // 16)

    assert endings(rig.wait(job_id)) == [("oom", "gpu")]


def test_what_cannot_be_changed_gets_a_clear_error(make_rig):
    rig = make_rig("rq")
    rig.start_worker()
    done, live = rig.submit(jobs.echo), rig.submit(jobs.hold)
    rig.noted("started", 2)

    bad = [({}, "No limit"), ({"needs_gpus": 1}, "can't be changed"), ({"max_runtime": "soon"}, "not valid")]
    for limits, words in bad:
        with pytest.raises(jobguard.ConfigError, match=words):
            rig.client.set_limits(live, **limits)
    with pytest.raises(jobguard.ConfigError, match="has ended as succeeded"):
        rig.client.set_limits(done, grace=1)
    with pytest.raises(jobguard.JobNotFound):
        rig.client.set_limits("unknown", grace=1)
    with pytest.raises(jobguard.ConfigError, match="grace can't be lifted"):
        rig.client.set_limits(done, grace=None)

    raw, stored = rig.server.client(), rig.client._store.read(live)
    as_release_1 = {name: value for name, value in stored.json("attempt:1").items() if name != "host_memory"}
    raw.hset(f"{PREFIX}run:{stored.run}", "attempt:1", json.dumps(as_release_1))
    with pytest.raises(jobguard.ConfigError, match="older jobguard"):
        rig.client.set_limits(live, grace=1)


def test_the_limits_of_jobguard_run_change_too(make_rig):
    rig = make_rig("rq")
    flags = ["-u", rig.server.url, "--id", "command", "--retry-on", "timeout=1"]
    command = rig.run([script("jobguard"), "run", *flags, "--", "sh", "-c", "echo began; sleep 150"])
    command.logged("began")

    rig.client.set_limits("command", max_runtime=0.2)

    assert endings(rig.wait("command")) == [("timeout", "runtime")] * 2


def test_each_retry_after_running_out_of_ram_gets_more(rig):
    rig.start_worker()
    rig.release()
    job_id = submit(rig, "use", 180, max_memory="70MiB", grow_memory_to="260MiB", retry_on={"oom": 3})

    assert rig.result(job_id) == 45
    record = rig.wait(job_id)
    assert [attempt.evidence.memory_limit // MIB for attempt in record.attempts] == [70, 140, 260]
    assert [change.kind for change in record.changes] == ["grow", "grow"]


@pytest.mark.parametrize("needs", [None, "100MiB"])
def test_a_job_that_has_grown_waits_for_a_host_that_has_that_much(full_rig, needs):
    rig = full_rig
    placing.start_workers(rig, 1, JOBGUARD_HOST="small", JOBGUARD_HOST_MEMORY="150MiB")
    rig.release()
    job_id = submit(
        rig, "use", 120, max_memory="100MiB", needs_memory=needs, grow_memory_to="1GiB", retry_on={"oom": 1}
    )
    placing.waiting(rig, job_id, "200")
    hold_for(0.5, lambda: rig.client.get(job_id).state == "queued")

    placing.start_workers(rig, 1, JOBGUARD_HOST="large", JOBGUARD_HOST_MEMORY="1GiB")

    assert rig.result(job_id) == 30
    assert [attempt.host for attempt in rig.wait(job_id).attempts] == ["small", "large"]


def test_a_celery_task_that_takes_anothers_place_has_its_own_limits_and_retries(celery_rig):
    rig = celery_rig
    job_id = submit(rig, "replace_with_declared", "segfault", retry_on={"crashed": 1})
    rig.client.set_limits(job_id, max_memory="200MiB")
    rig.start_worker()
    rig.reached(job_id, lambda record: record.attempts and record.attempts[-1].reason == "replaced")

    rig.client.set_limits(job_id, max_runtime=3600)
    rig.start_worker("-Q", "later")

    attempts = rig.wait(job_id).attempts
    assert [attempt.state for attempt in attempts] == ["crashed", "succeeded", "crashed", "succeeded"]
    assert [attempt.evidence.memory_limit >> 20 for attempt in attempts] == [200, 200, 100, 100]
    assert [attempt.evidence.runtime_limit for attempt in attempts] == [None, None, 3600, 3600]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_jobguard_run_grows_and_remembers(server, is_recorded):
    code = (
        "import jobguard, time; tries = jobguard.recall('tries', 0) + 1; jobguard.remember(tries=tries);"
        "kept = b'x' * (150 << 20); time.sleep(0 if tries > 1 else 100); print('tries', tries)"
    )
    flags = ["--max-memory", "120MiB", "--retry-on", "oom=1", *(["-u", server.url] if is_recorded else [])]
    command = [script("jobguard"), "run", *flags, "--", sys.executable, "-c", code]

    done = subprocess.run(
        command, env=clean_environment(JOBGUARD_GROW_MEMORY_TO="1GiB"), capture_output=True, check=False
    )

    assert (done.returncode, done.stdout) == (0, b"tries 2\n"), done.stderr
