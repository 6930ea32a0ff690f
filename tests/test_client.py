"""The client: finding Redis, bad arguments, listing, and the calls that are harmless outside a job."""

import dataclasses
import json
import socket
import sys
import textwrap
import uuid

import pytest
import redis

import jobguard
from devtools.servers import Proxy, RedisServer
from jobguard._model.states import Ending, State
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from tests.apps import jobs
from tests.support.processes import Program
from tests.support.rigs import absent_owner, finish

pytestmark = pytest.mark.core


def python(tmp_path, code, **env):
    program = Program([sys.executable, "-c", textwrap.dedent(code)], tmp_path / f"{uuid.uuid4().hex}.log", env=env)
    assert program.wait() == 0, program.log
    return program.log.strip()


def ended(server, job_id, state="succeeded", name="train", queue="gpu"):
    lease = Lease(absent_owner(server.url), Job(job_id, name, queue), Delivery(job_id), Policy())
    lease.start()
    finish(lease, Ending(State(state), None, "It ended."))
    lease.written()


def test_importing_jobguard_loads_no_queue_and_no_framework(tmp_path):
    loaded = python(tmp_path, "import sys, jobguard; print(*sys.modules)").split()
    assert not {"celery", "kombu", "rq", "torch", "numpy", "flask", "apprise", "rich", "click", "pynvml"} & set(loaded)


def test_a_worker_loads_none_of_the_front_ends(tmp_path):
    loaded = python(tmp_path, "import sys, jobguard.celery, jobguard.rq; print(*sys.modules)").split()
    assert not {"flask", "apprise", "rich", "prometheus_client", "pynvml", "jobguard._cli"} & set(loaded)


def test_the_client_imports_on_a_system_without_fork_or_proc(tmp_path):
    code = """
        import os, sys, redis
        for name in ("fork", "register_at_fork", "memfd_create", "getuid"):
            delattr(os, name)
        sys.modules["fcntl"] = sys.modules["resource"] = sys.modules["psutil"] = None
        import jobguard
        print(jobguard.should_stop())
    """
    assert python(tmp_path, code) == "False"


def test_outside_a_job_the_inside_calls_are_harmless():
    assert jobguard.should_stop() is False
    assert (jobguard.raise_if_stopped(), jobguard.progress(1, 2, loss=object())) == (None, None)
    assert jobguard.current_attempt() is None


def test_progress_takes_anything_and_the_record_stays_valid_json(make_rig):
    rig = make_rig("rq")
    rig.start_worker()

    record = rig.wait(rig.submit(jobs.report_odd_progress))

    assert record.state == "succeeded"
    assert record.progress.info == {
        "loss": "NaN",
        "path": "model.pt",
        "cycle": "[[[[[[[...]]]]]]]",
        "log": "<too large>",
    }
    json.dumps(record.to_dict(), allow_nan=False)


def test_an_unknown_id_is_not_found_but_is_waited_for(server):
    client = jobguard.Client(server.url)
    with pytest.raises(jobguard.JobNotFound, match="'nope'"):
        client.get("nope")
    with pytest.raises(TimeoutError, match="still unknown"):
        client.wait("nope", timeout=0.05)


def test_records_are_frozen(server):
    ended(server, "a")
    with pytest.raises(dataclasses.FrozenInstanceError):
        jobguard.Client(server.url).get("a").state = "failed"


def test_list_jobs_filters_and_puts_the_newest_first(server):
    ended(server, "a")
    ended(server, "b", "oom")
    ended(server, "c", "oom", name="evaluate")
    ended(server, "d", "timeout", queue="cpu")
    client = jobguard.Client(redis.Redis.from_url(server.url, decode_responses=True))

    def ids(**filters):
        return "".join(record.id for record in client.list_jobs(**filters))

    assert (ids(), ids(limit=2), ids(since="1h"), ids(since=1e-6)) == ("dcba", "dc", "dcba", "")
    assert (ids(state="oom"), ids(state=[State.OOM, "timeout"], name="train"), ids(queue="cpu")) == ("cb", "db", "d")


def test_records_expire_and_leave_the_lists(server):
    ended(server, "old")
    ended(server, "new")
    raw = server.client()
    assert 29 * 86400 < raw.ttl("jobguard:v1:id:old") <= 30 * 86400
    run = "jobguard:v1:run:" + raw.get("jobguard:v1:id:old").decode()
    assert 29 * 86400 < raw.ttl(run) <= 30 * 86400

    raw.delete(run, "jobguard:v1:id:old")

    assert [record.id for record in jobguard.Client(server.url).list_jobs()] == ["new"]


def test_no_argument_of_a_job_stays_in_jobguards_keys(full_rig):
    rig = full_rig
    rig.start_worker()
    rig.reached(rig.submit(jobs.count, "top-secret"), lambda record: record.hook and record.hook.status == "done")

    raw = rig.server.client()
    assert not raw.keys("jobguard:v1:message:*") + raw.keys("jobguard:v1:result:*")
    assert all(b"top-secret" not in b"".join(raw.hvals(key)) for key in raw.keys("jobguard:v1:run:*"))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda client: client.get(None), "A job id is text"),
        (lambda client: client.cancel(""), "1 to 512 printable"),
        (lambda client: client.cancel("x" * 513), "1 to 512 printable"),
        (lambda client: client.cancel("a", grace="soon"), "grace='soon'"),
        (lambda client: client.cancel("a", reason="x" * 1001), "the limit is 1000"),
        (lambda client: client.wait("a", timeout=-1), "timeout=-1"),
        (lambda client: client.list_jobs(state="done"), "state='done'"),
        (lambda client: client.list_jobs(limit=0), "limit=0"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_stored(server, call, said):
    with pytest.raises(jobguard.ConfigError, match=said):
        call(jobguard.Client(server.url))
    assert server.client().keys() == []


def test_a_reason_stays_text(server):
    record = jobguard.Client(server.url).cancel("é {x} %s", reason="\x1b[31mred\nline \ud800", by=42)

    assert "(red line ?)" in record.message
    assert (record.id, record.cancel.by) == ("é {x} %s", "42")


@pytest.mark.parametrize("call", ["get", "cancel", "wait"])
def test_an_unreachable_redis_is_named_without_its_password(call):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
        with pytest.raises(jobguard.StoreUnavailable, match=f"127.0.0.1:{port}/3") as failure:
            getattr(jobguard.Client(f"redis://:hunter2@127.0.0.1:{port}/3"), call)("a")
    assert "hunter2" not in str(failure.value)


def test_a_redis_that_does_not_answer_or_refuses_the_password_is_unavailable_too(server, tmp_path):
    with Proxy(server.port) as proxy, RedisServer(tmp_path, password="right") as locked:
        proxy.freeze()
        never_times_out = redis.Redis("127.0.0.1", proxy.port, socket_timeout=None)
        for source in (never_times_out, f"redis://:hunter2@127.0.0.1:{locked.port}"):
            with pytest.raises(jobguard.StoreUnavailable) as failure:
                jobguard.Client(source).get("a")
            assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("url", ["127.0.0.1:1", "redis://:hunter2@127.0.0.1:port", "redis://:hunter2/x@127.0.0.1", 5])
def test_a_bad_url_is_refused_without_being_echoed(url):
    with pytest.raises(jobguard.ConfigError, match="valid example") as refusal:
        jobguard.configure(url)
    assert "hunter2" not in str(refusal.value)


def test_redis_is_found_in_the_documented_order(tmp_path):
    code = """
        import os, celery, jobguard
        def db(): print(repr(jobguard.Client()).rpartition("/")[2][0], end="")
        url = "redis://127.0.0.1:1/{}".format
        db()
        app = celery.Celery(broker=url(1)); db()
        app.conf.result_backend = url(2); db()
        app.conf.jobguard_redis_url = url(3); db()
        os.environ["JOBGUARD_REDIS_URL"] = url(4); db()
        jobguard.configure(url(5)); db()
    """
    assert python(tmp_path, code) == "012345"


def test_a_process_with_an_rq_queue_needs_no_configuration(make_rig, tmp_path):
    rig = make_rig("rq")
    job_id = rig.submit(jobs.echo)
    code = f"""
        import redis, rq, jobguard
        queue = rq.Queue(connection=redis.Redis.from_url({rig.server.url!r}))
        assert "{rig.server.port}" in repr(jobguard.Client())
        jobguard.cancel({job_id!r})
        print(jobguard.get({job_id!r}).state, jobguard.wait({job_id!r}).state, len(jobguard.list_jobs()))
    """
    assert python(tmp_path, code) == "killed-by-user killed-by-user 1"


@pytest.mark.parametrize(
    "program",
    [
        "def main():\n    queue = make()\n    show()\nmain()",
        "sys.modules['app'] = types.ModuleType('app'); sys.modules['app'].queue = make(); show()",
        "queues = {'high': make()}; show()",
        "class Settings:\n    queues = [make()]\nshow()",
        "app = types.SimpleNamespace(extensions={'rq': types.SimpleNamespace(queue=make())}); show()",
        "def main():\n    queue = make()\n    (thread := threading.Thread(target=show)).start(); thread.join()\nmain()",
        "import jobguard.rq; make().enqueue(print); show()",
    ],
    ids=["local", "module", "dict", "class", "nested", "thread", "enqueued"],
)
def test_an_rq_queue_is_found_where_programs_keep_one(server, tmp_path, program):
    prelude = f"""
        import sys, threading, types, redis, rq, jobguard
        class Lazy:
            def __getattribute__(self, name): print("woken")
        lazy = Lazy()
        def make(): return rq.Queue(connection=redis.Redis.from_url({server.url!r}))
        def show(): print(jobguard.Client())
    """
    assert python(tmp_path, textwrap.dedent(prelude) + program) == repr(jobguard.Client(server.url))


def test_a_reader_patches_no_library_and_searches_no_heap(make_rig, tmp_path):
    rig = make_rig("rq")
    job_id = rig.submit(jobs.echo)
    code = f"""
        import gc, sys, celery, celery.signals, redis, rq.job
        def patchable():
            publishing = celery.signals.before_task_publish, celery.signals.after_task_publish
            return vars(rq.job.Job)["create"], celery.Celery.task, [list(signal.receivers) for signal in publishing]
        before = patchable()
        del gc.get_objects, gc.get_referrers
        import jobguard
        queue = rq.Queue(connection=redis.Redis.from_url({rig.server.url!r}))
        print(len(jobguard.list_jobs()), jobguard.get({job_id!r}).state, jobguard.cancel({job_id!r}).state)
        assert patchable() == before
        assert not {{"jobguard.rq", "jobguard.celery"}} & set(sys.modules)
    """
    assert python(tmp_path, code) == "1 queued killed-by-user"


def test_a_cancel_claims_no_ending_for_a_job_that_a_stock_worker_runs_unguarded(make_rig):
    rig = make_rig("rq-stock")
    rig.start_worker()
    job_id = rig.submit(jobs.hold, task="plain")
    rig.noted("started")

    assert rig.client.cancel(job_id).state == "stopping"
    rig.release()

    record = rig.wait(job_id)
    assert (record.state, record.reason) == ("succeeded", "unsupervised")


def test_a_job_cancelled_through_rq_itself_is_seen_as_cancelled(make_rig):
    rig = make_rig("rq")
    job_id = rig.submit(jobs.echo)

    rig.job(job_id).cancel()

    assert rig.wait(job_id).state == "killed-by-user"


def test_a_waiting_rq_job_is_found_by_name_behind_newer_ones(make_rig):
    rig = make_rig("rq")
    wanted = rig.submit(jobs.echo, task="plain")
    for _ in range(5):
        rig.submit(jobs.echo)

    assert [record.id for record in rig.client.list_jobs(name="tests.apps.rq_jobs.plain", limit=2)] == [wanted]


@pytest.mark.parametrize("name", ["módulo.größe", "a.b%[c", "a.tab\there", "a." + "long" * 80])
def test_a_waiting_rq_job_with_an_odd_name_is_found_by_the_name_that_it_shows(make_rig, name):
    rig = make_rig("rq")
    wanted = rig.queue.enqueue(name, 1).id
    rig.submit(jobs.echo)

    assert [record.id for record in rig.client.list_jobs(name=rig.client.get(wanted).name)] == [wanted]


def test_a_later_warning_hides_no_earlier_one_and_they_are_bounded(server):
    ended(server, "warned")
    client, store = jobguard.Client(server.url), absent_owner(server.url).store
    run, many = store.read("warned").run, [f"Try {number} failed." for number in range(30)]

    for text in ("Its result is lost.", 'Its "hooks"\nwere given up.', "Its result is lost.", "Its result is lost."):
        store.warn(run, text)
    assert client.get("warned").warnings == ("Its result is lost.", 'Its "hooks"\nwere given up.')

    for text in many:
        store.warn(run, text)
    assert client.get("warned").warnings[2:] == (*many[:8], many[-1])
