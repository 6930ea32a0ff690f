"""A job inherits what its worker has set up, unless a fork would break that."""

import contextlib
import http.server
import os
import shutil
import sqlite3
import subprocess
import threading
from itertools import product

import pytest

from tests.apps import jobs
from tests.process.apps import acts, resources
from tests.process.rigs import POOLS
from tests.support.processes import ROOT
from tests.support.waiting import PATIENCE, hold_for, is_alive, is_readable, until
from tests.training.driving import needs

pytestmark = pytest.mark.xdist_group("process-inheritance")

INHERITED = "Jobs inherit what worker_process_init"
REPEATED = "Each job's process runs worker_process_init"
WORKS_AND_IS_OWN = {"works": True, "is_own": True}


@pytest.mark.core
@pytest.mark.parametrize("where", ["prefork", "solo"])
def test_a_model_from_worker_process_init_is_loaded_once_and_inherited(rig):
    loaded_by = [rig.answer(acts.recall, "model loaded by") for _ in range(3)]

    assert loaded_by == [rig.pool_pid()] * 3
    assert rig.lines("init") == [rig.pool_pid()]
    assert INHERITED in rig.worker.log


@pytest.mark.parametrize("where", ["threads"])
def test_on_the_threads_pool_each_jobs_process_runs_worker_process_init(rig):
    for _ in range(2):
        job_id = rig.succeed(acts.recall, "model loaded by").id

        assert rig.result(job_id) == rig.pid(job_id)


@pytest.mark.parametrize(
    ("where", "kind"),
    [
        pytest.param("prefork", "polars_pool", marks=needs("polars")),
        ("prefork", "child_process"),
        ("prefork", "raw_redis_client"),
        ("prefork", "loop_on_demand"),
        ("prefork", "scratch_folder"),
        ("prefork", "own_folder"),
        ("solo", "thread_pool"),
    ],
)
def test_each_job_sets_up_for_itself_what_a_fork_would_break(own_worker, where, kind):
    rig = own_worker(where, TEST_AT_INIT=kind)

    assert [rig.answer(resources.use, kind) for _ in range(2)] == [WORKS_AND_IS_OWN] * 2
    assert REPEATED in rig.worker.log
    assert rig.plain_answer(resources.use, kind) == WORKS_AND_IS_OWN
    assert rig.answer(resources.use, kind) == WORKS_AND_IS_OWN
    crashed = rig.start(jobs.segfault, hooks={"on_failure": [resources.use, kind]})
    assert rig.noted(f"{crashed}-on_failure") == WORKS_AND_IS_OWN


@pytest.mark.core
def test_a_redis_py_client_of_the_apps_own_redis_is_inherited_and_connects_anew(own_worker):
    rig = own_worker("solo", TEST_AT_IMPORT="redis_py_client")

    assert rig.answer(resources.use, "redis_py_client") == {"works": True, "is_own": False}


@pytest.mark.parametrize("when", ["TEST_AT_INIT", "TEST_AT_IMPORT"])
def test_set_up_that_runs_in_the_jobs_process_already_sees_only_its_gpus(own_worker, when):
    rig = own_worker("solo", JOBGUARD_GPUS="4,6", **{when: "gpus_at_start"})

    jobs_in_turn = [
        rig.succeed(resources.use, "gpus_at_start", **needs) for needs in ({"needs_gpus": 1}, {"needs_gpus": 2}, {})
    ]

    assert [rig.result(record.id)["works"] for record in jobs_in_turn] == ["4", "4,6", "all"]


def test_the_jobs_limits_leave_out_what_worker_process_init_takes(own_worker):
    rig = own_worker("prefork", TEST_AT_INIT="costly_thread_pool")

    record = rig.succeed(acts.be_costly, 1, 0.3, max_memory="100MiB", max_runtime=4)

    assert rig.pid(record.id) in rig.lines("init")


@pytest.mark.core
def test_task_postrun_commits_the_rows_that_the_body_wrote(own_worker):
    rig = own_worker("prefork", TEST_AT_INIT="database")

    job_ids = [rig.succeed(resources.use, "database").id for _ in range(3)]

    with contextlib.closing(sqlite3.connect(rig.folder / "rows.db")) as database:
        assert [job_id for (job_id,) in database.execute("SELECT job FROM rows")] == job_ids
    assert REPEATED in rig.worker.log


class Mirror(http.server.BaseHTTPRequestHandler):
    """Answers with the path, and keeps the connection open.

    It holds back its answer to the first job until that connection is closed, or brings another request.
    """

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path != "/None" and not self.server.asked.is_set():  # "None" comes from the set-up
            self.server.asked.set()
            is_readable(self.connection, within=PATIENCE)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(self.path)}\r\n\r\n{self.path}".encode())


@pytest.fixture
def mirror():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked = threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@needs("requests")
@pytest.mark.parametrize(("where", "opened"), [("prefork", "TEST_AT_INIT"), *product(POOLS, ["TEST_AT_IMPORT"])])
def test_a_job_never_gets_the_answer_to_a_cancelled_jobs_request(mirror, own_worker, where, opened):
    rig = own_worker(where, TEST_SERVICE=f"http://127.0.0.1:{mirror.server_port}", **{opened: "http_session"})
    cancelled = rig.start(resources.use, "http_session")
    until(mirror.asked.is_set, "the first job's request")
    rig.client.cancel(cancelled)
    assert rig.wait(cancelled).state == "killed-by-user"

    assert rig.answer(resources.use, "http_session") == WORKS_AND_IS_OWN


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_no_idle_process_holds_the_gpu_until_a_plain_task_needs_it(own_worker, tmp_path):
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", tmp_path / "libcuda.so.1", ROOT / "tests/training/cuda.c"], check=True)
    rig = own_worker("prefork", TEST_AT_INIT="cuda", LD_LIBRARY_PATH=tmp_path)

    assert [rig.answer(resources.use, "cuda") for _ in range(2)] == [WORKS_AND_IS_OWN] * 2
    # The worker gets its next process ready a moment after a job, and that one must not load the model either.
    hold_for(1, lambda: not any(map(is_alive, rig.lines("init"))))
    assert REPEATED in rig.worker.log
    assert rig.plain_answer(resources.use, "cuda") == WORKS_AND_IS_OWN
    assert rig.answer(resources.use, "cuda") == WORKS_AND_IS_OWN


@pytest.mark.parametrize("where", POOLS)
def test_jobs_inherit_what_a_plain_task_has_left(rig):
    for version in (1, 2):
        rig.plain_answer(acts.keep, "vocabulary", version)

        assert rig.answer(acts.recall, "vocabulary") == version


@pytest.mark.parametrize(
    ("where", "kind"), [("prefork", "thread_pool"), ("solo", "connection"), ("threads", "thread_pool")]
)
def test_after_a_plain_task_has_left_what_a_fork_breaks_jobs_come_from_the_state_before(own_worker, where, kind):
    rig = own_worker(where)
    rig.plain_answer(acts.keep, "vocabulary", "before")
    assert rig.answer(acts.recall, "vocabulary") == "before"

    assert rig.plain_answer(resources.use_lazily, kind) == WORKS_AND_IS_OWN
    rig.plain_answer(acts.keep, "vocabulary", "after")

    assert rig.answer(acts.recall, "vocabulary") == "before"
    assert rig.answer(resources.use_lazily, kind) == WORKS_AND_IS_OWN


def test_a_plain_task_that_inspects_the_workers_hangs_no_later_job(own_worker):
    rig = own_worker("prefork")

    for _ in range(3):
        assert rig.plain_answer(acts.ask_the_workers) == ["worker-0@test"]
        assert [rig.answer(jobs.echo, number) for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("where", "kind"), [("prefork", "thread_pool"), ("solo", "event_loop"), ("threads", "thread_pool")]
)
def test_threads_started_at_import_make_each_job_import_the_application_anew(own_worker, where, kind):
    rig = own_worker(where, TEST_AT_IMPORT=kind)

    assert rig.answer(resources.use, kind) == WORKS_AND_IS_OWN


def test_a_new_interpreter_gets_what_the_workers_start_has_set(own_worker):
    rig = own_worker("prefork", TEST_AT_IMPORT="thread_pool")
    names = ("worker_init", "celeryd_after_setup", "index")

    plain, guarded = rig.plain_answer(resources.start_of_worker), rig.answer(resources.start_of_worker)

    assert "a new interpreter" in rig.worker.log
    assert [guarded[name] for name in names] == [plain[name] for name in names] == ["worker-0@test", 1, 0]


def test_a_job_under_guarded_worker_sees_what_a_thread_of_the_workers_has_changed(own_worker):
    rig = own_worker("rq", TEST_AT_IMPORT="ticking_thread")

    for token in ("token-1", "token-2"):
        rig.release(token)
        until(lambda t=token: t in (rig.lines("seen") or [[]])[-1])

        assert rig.answer(resources.use, "ticking_thread")["works"][-1] == token


@pytest.mark.parametrize("where", ["solo", "threads"])
def test_where_tasks_share_the_imports_threads_each_job_has_its_own(own_worker, where):
    rig = own_worker(where, TEST_AT_IMPORT="ticking_thread")

    assert rig.answer(resources.use, "ticking_thread")["is_own"]


def test_jobs_are_forked_again_once_a_thread_of_the_imports_has_ended(own_worker):
    rig = own_worker("solo", TEST_AT_IMPORT="passing_thread")
    rig.worker.logged(" ready.")
    rig.release("downloaded")
    until(lambda: not os.path.exists(f"/proc/{rig.worker.pid}/task/{rig.noted('passing')}"))

    assert not rig.answer(resources.use, "passing_thread")["is_own"]


@pytest.mark.parametrize("kind", ["gpu_lock", "gpu_lock_and_thread"])
def test_a_lock_that_worker_process_init_has_taken_is_inherited_and_not_waited_for(own_worker, kind):
    rig = own_worker("prefork", TEST_AT_INIT=kind)

    assert [rig.answer(resources.use, kind) for _ in range(2)] == [{"works": True, "is_own": False}] * 2
    assert ("can't be run again" in rig.worker.log) == (kind == "gpu_lock_and_thread")


def test_a_job_does_not_run_without_a_set_up_that_has_worked_in_the_pool(own_worker):
    rig = own_worker("prefork", TEST_AT_INIT="only_once")

    record = rig.finish(acts.nothing)

    assert (record.state, record.reason, rig.settled(record.id)) == ("failed", "not-started", "failed")
    assert "worker_process_init worked in the pool, but raised FileExistsError" in record.message
    assert "body" not in rig.called(record.id)


def test_a_fork_that_fails_as_the_worker_is_copied_anew_costs_no_job(own_worker):
    rig = own_worker("prefork")
    rig.plain_answer(acts.refuse_one_fork)

    assert rig.answer(jobs.echo, 1) == 1
    assert "Could not copy the worker anew" in rig.worker.log


@pytest.mark.core
@pytest.mark.parametrize(("where", "opened"), [("prefork", "TEST_AT_INIT"), ("rq", "TEST_AT_IMPORT")])
def test_each_job_reads_an_inherited_file_from_where_the_worker_had_got_to(own_worker, where, opened):
    rig = own_worker(where, **{opened: "data_file"})

    answers = [rig.answer(resources.use, "data_file", task=task) for task in ("guarded", "guarded", "forked")]

    assert answers == [{"works": True, "is_own": False}] * 3


def test_a_file_that_a_fork_hook_has_opened_anew_is_read_from_its_start(own_worker):
    rig = own_worker("rq", TEST_AT_IMPORT="reopened_data_file")

    assert rig.answer(resources.use, "reopened_data_file") == {"works": True, "is_own": False}


@needs("tqdm")
def test_a_job_that_dies_as_it_draws_a_progress_bar_hangs_no_later_one(own_worker):
    rig = own_worker("prefork", TEST_AT_INIT="progress_bar")

    assert rig.finish(resources.die_while_drawing).state == "crashed"

    assert rig.answer(resources.use, "progress_bar") == {"works": True, "is_own": False}


@pytest.mark.core
@pytest.mark.parametrize("where", ["solo", "rq"])
def test_a_thread_pool_works_in_a_job_that_has_to_be_a_copy_of_the_worker(own_worker, where):
    rig = own_worker(where, TEST_AT_IMPORT="thread_pool")

    assert rig.answer(resources.use, "thread_pool", task="forked") == {"works": True, "is_own": False}


def test_a_librarys_thread_from_the_imports_makes_each_job_import_the_application_anew(own_worker):
    rig = own_worker("solo", TEST_AT_IMPORT="native_thread")

    assert rig.answer(resources.use, "native_thread") == WORKS_AND_IS_OWN


@pytest.mark.core
def test_the_worker_is_not_copied_while_a_plain_tasks_signal_handler_holds_a_lock(own_worker):
    rig = own_worker("threads", concurrency=2, TEST_AT_IMPORT="lock_in_prerun")
    rig.plain_answer(acts.keep, "vocabulary", 1)
    rig.start(jobs.echo, "loads", task="plain")
    rig.noted("loading")

    assert rig.answer(jobs.echo, 1) == 1


def test_a_log_that_one_job_has_rotated_is_not_rotated_again_by_each_later_one(own_worker):
    rig = own_worker("solo", TEST_AT_IMPORT="rotating_logs")

    job_ids = [rig.succeed(resources.use, "rotating_logs").id for _ in range(6)]

    for name in ("size", "time"):
        assert sorted(word for log in rig.folder.glob(f"{name}.log*") for word in log.read_text().split()) == sorted(
            job_ids
        )


@pytest.mark.core
def test_an_app_that_sets_up_its_own_logging_has_no_streams_redirected(own_worker):
    rig = own_worker("prefork", TEST_AT_IMPORT="own_logging")

    assert rig.answer(resources.use, "own_logging") == rig.plain_answer(resources.use, "own_logging")
