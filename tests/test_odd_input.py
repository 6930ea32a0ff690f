"""One job's bad input, and a moment's fault of the host, hold up no other job."""

import contextlib
import signal

import psutil
import pytest
import rq
from hypothesis import given, settings
from hypothesis import strategies as st

import jobguard
from devtools.servers import RedisServer, skip_if_unavailable
from jobguard._engine.disposition import policy_for
from jobguard._job import reports
from jobguard._model import options
from jobguard._model.states import Ending
from jobguard._queues.rq import jobs as rq_jobs
from jobguard._store.lease import Lease
from jobguard._store.outages import is_outage
from jobguard._store.requests import Cancel, Delivery, Job, Policy
from jobguard._store.store import PREFIX, store_for
from tests.apps import jobs
from tests.support.rigs import absent_owner, finish
from tests.support.waiting import until
from tests.test_progress import made, recipes

TEXTS = st.text(st.characters(exclude_categories=()) | st.sampled_from('\udce9\0"\\/'), min_size=1, max_size=20)
NUMBERS = st.floats() | st.integers() | st.just(10**400)

REFUSES_FORKS = """
import os

fork = os.fork


def fork_unless_refused():
    if os.path.exists("at-the-limit"):
        raise BlockingIOError(11, "Resource temporarily unavailable")
    return fork()


os.fork = fork_unless_refused
"""
HAS_FEW_DESCRIPTORS = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))"
REFUSES_THREADS = """
import os
import threading

start = threading.Thread.start


def start_unless_refused(thread):
    if os.path.exists(f"no-{thread.name}"):
        open(f"refused-{thread.name}", "w").close()
        raise RuntimeError("can't start new thread")
    start(thread)


threading.Thread.start = start_unless_refused
"""


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with skip_if_unavailable(), RedisServer(tmp_path_factory.mktemp("odd")) as server:
        yield server.url


@settings(max_examples=150)
@given(job_id=TEXTS, name=TEXTS, text=TEXTS, number=NUMBERS, intervals=st.lists(NUMBERS | TEXTS, max_size=3))
def test_the_scripts_take_any_id_name_text_and_number(url, job_id, name, text, number, intervals):
    store, job = store_for(url), Job(job_id, name, text, f"celery:{name}", text, text)
    store.redis.flushall()
    lease = Lease(absent_owner(url), job, Delivery(text), Policy(queue_retries=0, lineage=text, backoff=number))
    notes = {"attempt": 1, "retry": {"max": number, "interval": intervals}}

    store.enqueued(job, text)
    assert lease.start() == "go"
    store.cancel(job, Cancel("cancel", text, text, text, text, number))
    assert finish(lease, Ending("failed", "retry", text), settler_notes=notes)

    stored = store.read(job_id)
    assert (stored.record.state, len(stored.settler_notes["retry"]["interval"])) == ("failed", len(intervals))
    assert [record.id for record in jobguard.Client(url).list_jobs(state="failed")] == [stored.id]


def start_anew(url, policy):
    store_for(url).redis.flushall()
    lease = Lease(absent_owner(url), Job("job", "train", "gpu", "rq:gpu"), Delivery("key"), policy)
    assert lease.start() == "go"
    return lease


@given(
    retry_on=st.dictionaries(st.sampled_from(["failed", "oom", "aborted"]), st.integers(0, 3) | NUMBERS),
    backoff=NUMBERS | st.timedeltas(),
)
def test_the_scripts_take_any_retry_options_that_are_accepted(url, retry_on, backoff):
    accepted, store = {}, store_for(url)
    for name, value in {"retry_on": retry_on, "retry_backoff": backoff}.items():
        with contextlib.suppress(jobguard.ConfigError):
            accepted.update(options.parse_layer({name: value}))
    resolved = options.resolve(accepted)
    lease = start_anew(url, policy_for(resolved, store.settings))
    long_ago = {"beat": lease.stored.now - 60, "doubted": lease.stored.now - 30, "looked": lease.stored.now + 60}
    store.redis.hset(f"{PREFIX}run:{lease.run}", mapping=long_ago)  # so that Lua has to apply the policy itself

    assert store.read("job").record.state == ("queued" if resolved.retry_on.get("aborted") else "aborted")


@given(step=recipes, total=recipes, info=st.dictionaries(TEXTS, recipes, max_size=3))
def test_the_scripts_take_any_progress_and_readers_get_it_back(url, step, total, info):
    lease = start_anew(url, Policy())
    lease.note(progress=reports.encode(made(step), made(total), made(info)))

    assert finish(lease, Ending("succeeded", None, "Finished."))
    assert jobguard.Client(url).get("job").progress is not None


@given(
    most=st.integers(1) | st.just(10**400),
    interval=st.integers(0) | st.lists(st.integers(0) | st.floats(0), min_size=1),
)
def test_the_scripts_take_any_retry_that_an_rq_job_returns(url, most, interval):
    retry, lease = rq.Retry(most, interval), start_anew(url, Policy())

    notes = {"attempt": 1, "retry": rq_jobs.retry_fields(retry)}
    assert finish(lease, Ending("failed", "retry", "The job returned Retry."), settler_notes=notes)

    stored = rq_jobs.retry_from(store_for(url).read("job").settler_notes["retry"])
    assert (stored.max, len(stored.intervals)) == (min(most, 10**13), len(retry.intervals))


def test_a_server_that_fails_every_script_is_an_outage_and_no_jobs_fault(server):
    store = store_for(server.url)
    store.redis.hset(f"{PREFIX}id:odd", "of", "another type")
    with pytest.raises(jobguard.StoreUnavailable) as of_one_job:
        store.read("odd")
    store.redis.set(f"{PREFIX}leases", "of another type")
    with pytest.raises(jobguard.StoreUnavailable) as of_all:
        store.sweep()

    assert (is_outage(of_one_job.value), is_outage(of_all.value)) == (False, True)


@pytest.mark.core
def test_a_job_whose_record_redis_cannot_take_fails_and_the_next_runs(rig):
    rig.server.client().hset(f"{PREFIX}id:odd", "of", "another type")
    rig.submit(jobs.count, "odd", job_id="odd")
    following = rig.submit(jobs.count, "next")

    rig.start_worker()

    assert rig.result(following) == "next"
    assert "can't take this job's record" in rig.failure("odd")
    assert rig.lines("ran") == ["next"]


def test_a_celery_job_whose_id_is_not_utf_8_runs(make_rig):
    rig = make_rig("celery", result_backend=None)
    rig.start_worker()

    rig.submit(jobs.count, "odd", job_id="scan-\udce9.tiff")

    assert rig.wait(r"scan-\udce9.tiff").state == "succeeded"


@pytest.mark.parametrize("start_method", ["auto", "fork"])
def test_a_host_that_cannot_fork_for_a_while_fails_no_job(full_rig, start_method):
    rig = full_rig
    (rig.folder / "refusing.py").write_text(REFUSES_FORKS)
    flags = ["-c", "refusing"] if rig.kind == "rq" else ["--include", "refusing"]
    worker = rig.start_worker(*flags, JOBGUARD_START_METHOD=start_method)
    rig.wait(rig.submit(jobs.echo))
    rig.release("at-the-limit")
    job_ids = [rig.submit(jobs.count, number) for number in range(4)]  # a process may be waiting for the first

    worker.logged("can't start a process")
    (waiting,) = rig.client.list_jobs(state="running")
    rig.client.cancel(waiting.id)
    assert rig.wait(waiting.id).state == "killed-by-user"
    (rig.folder / "at-the-limit").unlink()

    assert [rig.wait(job_id).state for job_id in job_ids if job_id != waiting.id] == ["succeeded"] * 3
    assert rig.settled(waiting.id) == "stopped"


def test_nor_does_a_shutdown_while_it_waits(full_rig):
    rig = full_rig
    worker = start_refusing(rig, REFUSES_FORKS)
    rig.wait(rig.submit(jobs.echo))
    rig.release("at-the-limit")
    job_ids = [rig.submit(jobs.count, number) for number in range(4)]
    worker.logged("can't start a process")

    worker.signal(signal.SIGTERM)

    worker.logged("The job had not started")
    (rig.folder / "at-the-limit").unlink()
    rig.start_worker()
    assert [rig.result(job_id) for job_id in job_ids] == sorted(rig.lines("ran")) == [0, 1, 2, 3]


@pytest.mark.parametrize("start_method", ["auto", "fork"])
def test_nor_does_one_that_ends_celerys_pool_process_as_it_waits(celery_rig, start_method):
    rig = celery_rig
    worker = start_refusing(rig, f"import tests.apps.wide_signal_spread\n{REFUSES_FORKS}")
    (pool,) = psutil.Process(worker.pid).children()
    rig.wait(rig.submit(jobs.echo))
    rig.release("at-the-limit")
    job_ids = [rig.submit(jobs.count, number, start_method=start_method) for number in range(4)]
    worker.logged("can't start a process")

    pool.terminate()
    worker.logged("It is requeued if its worker shuts down now")
    worker.signal(signal.SIGTERM)

    worker.wait()
    (rig.folder / "at-the-limit").unlink()
    rig.start_worker()
    assert [rig.result(job_id) for job_id in job_ids] == sorted(rig.lines("ran")) == [0, 1, 2, 3]


def start_refusing(rig, source, *threads):
    (rig.folder / "refusing.py").write_text(source)
    for name in threads:
        rig.release(f"no-jobguard-{name}")
    return rig.start_worker(*(["-c", "refusing"] if rig.kind == "rq" else ["--include", "refusing"]))


def allow_once_refused(rig, thread):
    until((rig.folder / f"refused-jobguard-{thread}").exists, f"a try to start the {thread} thread")
    (rig.folder / f"no-jobguard-{thread}").unlink()


def test_a_host_that_cannot_start_a_thread_for_a_while_fails_no_job(full_rig):
    rig = full_rig
    worker = start_refusing(rig, REFUSES_THREADS, "heartbeat", "step")
    job_id = rig.submit(jobs.echo)

    allow_once_refused(rig, "heartbeat")
    allow_once_refused(rig, "step")

    assert (rig.noted("on_end")["state"], rig.settled(job_id)) == ("succeeded", "ok")
    assert "Traceback" not in worker.log


def test_an_rq_job_is_held_back_with_room_for_neither_a_process_nor_a_thread(make_rig):
    rig = make_rig("rq")
    rig.release("at-the-limit")
    rig.release("no-jobguard-rq-heartbeat")
    (rig.folder / "refusing.py").write_text(REFUSES_FORKS + REFUSES_THREADS)
    rig.start_worker("-c", "refusing", "--job-monitoring-interval", 1)
    job_id = rig.submit(jobs.echo)

    allow_once_refused(rig, "rq-heartbeat")
    (rig.folder / "at-the-limit").unlink()

    assert rig.wait(job_id).state == "succeeded"


def test_a_job_with_a_gpu_limit_does_not_wait_for_room_for_a_thread(make_rig):
    rig = make_rig("rq")
    worker = start_refusing(rig, REFUSES_THREADS, "gpu")

    assert rig.wait(rig.submit(jobs.echo, max_gpu_memory="1GiB")).state == "succeeded"
    worker.logged("max_gpu_memory is held only where NVML")


def test_a_crowd_of_processes_leaves_the_guardian_descriptors_to_hold_the_limit_with(make_rig):
    rig = make_rig("rq")
    rig.env["JOBGUARD_CGROUPS"] = "off"
    start_refusing(rig, HAS_FEW_DESCRIPTORS)

    record = rig.wait(rig.submit(jobs.hog_in_a_crowd, 90, max_memory="150MiB"))

    assert (record.state, record.reason) == ("oom", "limit")


def test_a_guardian_waits_for_room_for_its_workers_successor(make_rig):
    rig = make_rig("rq")
    worker = start_refusing(rig, REFUSES_THREADS, "successor")
    rig.submit(jobs.cooperate)
    rig.noted("started")

    worker.process.kill()
    allow_once_refused(rig, "successor")

    assert rig.noted("on_end")["state"] == "aborted"
