"""The applications in examples/, each copied out of the project and run under real workers as its README says."""

import functools
import json
import os
import pickle
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

import jobguard
from devtools.servers import RabbitServer, RedisServer, skip_if_unavailable
from tests.support.processes import ROOT, Program, clean_environment, script
from tests.support.waiting import PATIENCE, until

pytest.importorskip("sklearn")

EXAMPLES = ROOT / "examples"
ENDLESS = 1_000_000

# Stands for the user's own code. It lives as long as its example, since importing scikit-learn takes seconds.
CALLER = """
import importlib, json, sys
from click.testing import CliRunner
cli = importlib.import_module(sys.argv[1] + ".__main__")
import jobguard
from tests.support.waiting import until

def submit_in_turn(submit=cli.service.submit, **keywords):
    "Several RQ workers take jobs side by side, and could park a later one first."
    job_id = submit(**keywords)
    if keywords.get("needs_gpus"):
        until(lambda: (record := jobguard.get(job_id)).waiting or record.attempts, "the job to be parked")
    return job_id

cli.service.submit = submit_in_turn
calls = {
    "submit": cli.service.submit,
    "command": lambda words: CliRunner().invoke(cli.main, words, catch_exceptions=False).output,
}
for line in sys.stdin:
    name, keywords = json.loads(line)
    print(json.dumps(calls[name](**keywords)), flush=True)
"""


class Example:
    def __init__(self, package, folder, redis_url, broker_url=""):
        self.package, self.folder = package, folder
        shutil.copytree(EXAMPLES / package, folder / package)
        self.client = jobguard.Client(redis_url)
        self.env = {
            "REDIS_URL": redis_url,
            "BROKER_URL": broker_url,
            "DATA_DIR": folder / "data",
            "JOBGUARD_RETRY_BACKOFF": "0.1",
            "OMP_NUM_THREADS": 1,
            "OPENBLAS_NUM_THREADS": 1,
        }
        self.workers = []
        self.caller = subprocess.Popen(
            [sys.executable, "-c", CALLER, package],
            cwd=folder,
            env=clean_environment(**self.env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        with self.caller:
            self.caller.kill()
        for worker in self.workers:
            worker.kill_all()
            print(worker.log[-6000:])

    def worker(self):
        """The running worker, or else a new one, started with the README's command."""
        if not self.workers or not self.workers[-1].running:
            readme = (EXAMPLES / self.package / "README.md").read_text()
            program, *words = re.search(r"^(?:celery|rq) .*worker.*$", readme, re.MULTILINE)[0].split()
            log = self.folder / f"worker-{len(self.workers)}.log"
            self.workers.append(Program([script(program), *words], log, cwd=self.folder, env=self.env))
        return self.workers[-1]

    def start_gpu_workers(self):
        """With the README's command. The shell stays, since RQ's are started in the background."""
        readme = (EXAMPLES / self.package / "README.md").read_text()
        command = re.search(r"^.*JOBGUARD_GPUS=0,1 .*$", readme, re.MULTILINE)[0]
        env = {**self.env, "PATH": f"{script('')}{os.pathsep}{os.environ['PATH']}"}
        self.workers.append(
            Program(["sh", "-c", f"{command}; wait"], self.folder / "gpus.log", cwd=self.folder, env=env)
        )

    def call(self, name, **keywords):
        print(json.dumps([name, keywords]), file=self.caller.stdin, flush=True)
        answer = self.caller.stdout.readline().strip()
        assert answer, f"{name} raised"
        return json.loads(answer)

    def command(self, *words):
        return self.call("command", words=words)

    def submit(self, **keywords):
        self.worker()
        return self.call("submit", **keywords)

    def cancel(self, job_id):
        self.command("cancel", job_id, "--user", "user:42", "--reason", "wrong dataset")
        return self.wait(job_id)

    def wait(self, job_id):
        return self.client.wait(job_id, timeout=PATIENCE)

    def reached(self, job_id, condition):
        """The record, once its progress meets the condition."""

        def look():
            record = self.client.get(job_id)
            assert not record.state.terminal, record.message
            return record.progress and condition(record.progress) and record

        return until(look, "the training to get there")

    def checkpoint_path(self, job_id):
        return self.folder / "data" / "checkpoints" / f"{job_id}.pickle"

    def checkpoint(self, job_id):
        with open(self.checkpoint_path(job_id), "rb") as file:
            return _CheckpointReader(file).load()

    def row(self, job_id):
        with closing(sqlite3.connect(self.folder / "data" / "jobs.sqlite3", timeout=PATIENCE)) as database:
            return database.execute("SELECT status, detail FROM jobs WHERE id = ?", [job_id]).fetchone()

    def assert_table_follows(self, record):
        if self.package == "celery_app":
            until(lambda: self.row(record.id)[0] != "processing", "on_end to update the row")
            assert self.row(record.id) == (record.state, record.message)


class _CheckpointReader(pickle.Unpickler):
    """Reads a checkpoint without importing its example, which would tie this process to one Redis."""

    def find_class(self, module, name):
        return type(name, (), {}) if name == "Checkpoint" else super().find_class(module, name)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Each example starts once and serves all its tests, because a start takes longer than most of them."""
    with ExitStack() as stack:

        @functools.cache
        def start(kind):
            folder = tmp_path_factory.mktemp(kind)
            servers = [RedisServer, RabbitServer] if kind == "celery-rabbitmq" else [RedisServer]
            with skip_if_unavailable():
                urls = [stack.enter_context(server(folder)).url for server in servers]
            return stack.enter_context(closing(Example("rq_app" if kind == "rq" else "celery_app", folder, *urls)))

        yield start


@pytest.fixture
def example(request, start):
    running = start(request.param)
    yield running
    # A test that failed would leave its endless job in the way of the next.
    for record in running.client.list_jobs(state=["queued", "running"]):
        running.client.cancel(record.id, grace=0)


def on(*kinds):
    return pytest.mark.parametrize("example", kinds, indirect=True)


@pytest.mark.parametrize("name", ["training.py", "sweep.py"])
def test_both_examples_have_the_same_code_where_it_knows_of_no_queue(name):
    assert (EXAMPLES / "celery_app" / name).read_text() == (EXAMPLES / "rq_app" / name).read_text()


@pytest.mark.parametrize("package", ["celery_app", "rq_app"])
def test_a_sweep_packs_its_halves_and_its_last_trial_waits_for_a_gpu(package, tmp_path, server):
    with closing(Example(package, tmp_path, server.url, server.url)) as example:
        example.start_gpu_workers()
        trials = [line.split()[0] for line in example.command("sweep", "--epochs", str(ENDLESS)).splitlines()]
        whole, half, other_half, last = trials

        def gpu_of(job_id):
            (number,) = example.reached(job_id, lambda progress: True).attempts[0].gpus
            return number

        assert gpu_of(half) == gpu_of(other_half) != gpu_of(whole)
        until(lambda: f"{last}: Waiting for 1 GPU" in example.command("gpus"), "the last trial to wait")
        assert re.search(rf"^GPU {gpu_of(whole)} of .*: {whole} has 100%$", example.command("gpus"), re.MULTILINE)
        assert f"{half} has 50%" in example.command("gpus")
        assert f"{whole} has GPU {gpu_of(whole)}" in example.command("status", last)

        (freed,) = example.cancel(whole).attempts[0].gpus

        assert gpu_of(last) == freed
        assert f"attempt 1: running, GPU {freed}," in example.command("status", last)
        single = example.command("submit", "--needs-gpus", "0.25").strip()
        until(lambda: "Waiting for 0.25 of a GPU" in example.command("status", single), "the share to wait")


@on("celery-redis", "rq")
def test_a_training_submitted_from_the_command_line_learns_the_digits(example):
    example.worker()
    job_id = example.command("submit", "--epochs", "10").strip()
    record = example.wait(job_id)

    assert "attempt 1: succeeded, epoch 10 of 10" in example.command("status", job_id, "--wait")
    assert record.state == "succeeded"
    assert (record.progress.step, record.progress.total) == (10, 10)
    assert record.progress.info["accuracy"] == example.checkpoint(record.id).accuracy > 0.9
    example.assert_table_follows(record)


@on("celery-redis", "celery-rabbitmq", "rq")
def test_a_cancel_leaves_a_checkpoint_and_keeps_a_waiting_job_from_starting(example):
    job_id = example.submit(epochs=ENDLESS)
    example.reached(job_id, lambda progress: progress.step > 0)
    waiting = example.cancel(example.submit(epochs=ENDLESS))
    record = example.cancel(job_id)

    assert (record.state, record.forced) == ("killed-by-user", False)
    assert (record.cancel.by, record.cancel.reason) == ("user:42", "wrong dataset")
    assert example.checkpoint(job_id).epoch == record.progress.step
    assert (waiting.state, waiting.attempts) == ("killed-by-user", ())
    example.assert_table_follows(record)
    example.assert_table_follows(waiting)


@on("celery-rabbitmq", "rq")
def test_after_a_timeout_it_resumes_to_the_weights_of_an_uninterrupted_run(example):
    job_id = example.submit(epochs=ENDLESS, hidden=32, max_runtime="0.5s", retry_on={"timeout": 100})
    example.reached(job_id, lambda progress: 0 < progress.info["started_from"] < progress.step)
    record = example.cancel(job_id)
    resumed = example.checkpoint(job_id)
    straight = example.checkpoint(example.wait(example.submit(epochs=resumed.epoch, hidden=32)).id)

    assert record.attempts[0].state == "timeout"
    steps = [(one.progress.info["started_from"], one.progress.step) for one in record.attempts if one.progress]
    assert [start for start, _ in steps[1:]] == [end for _, end in steps[:-1]]
    assert [layer.tolist() for layer in resumed.model.coefs_] == [layer.tolist() for layer in straight.model.coefs_]


@on("celery-rabbitmq", "rq")
def test_after_oom_it_halves_its_batch_until_that_fits(example):
    record = example.wait(example.submit(epochs=2, hidden=16384, batch_size=1024, max_memory="120MiB"))

    *killed, last = record.attempts
    assert {attempt.state for attempt in killed} == {"oom"}
    assert last.state == "succeeded"
    batches = [attempt.progress.info["batch_size"] for attempt in record.attempts]
    assert batches == [1024, 512, 256, 128][: len(batches)]
    assert example.checkpoint(record.id).model.batch_size == batches[-1]
    example.assert_table_follows(record)


@on("celery-redis")
def test_after_a_shutdown_the_next_worker_resumes_from_the_same_epoch(example):
    job_id = example.submit(epochs=ENDLESS)
    example.reached(job_id, lambda progress: progress.step > 0)
    worker = example.worker()
    worker.signal(signal.SIGTERM)
    worker.wait()
    example.worker()
    example.reached(job_id, lambda progress: progress.info["started_from"] > 0)

    first, second = example.cancel(job_id).attempts
    assert (first.state, first.reason) == ("aborted", "worker-shutdown")
    assert second.progress.info["started_from"] == first.progress.step


@on("rq")
def test_after_a_killed_worker_the_next_resumes_from_the_periodic_checkpoint(example):
    job_id = example.submit(epochs=ENDLESS, hidden=32)
    until(example.checkpoint_path(job_id).exists, "a periodic checkpoint")
    example.worker().kill_all()
    saved = example.checkpoint(job_id).epoch
    example.worker()
    example.reached(job_id, lambda progress: progress.info["started_from"] > 0)

    first, second = example.cancel(job_id).attempts
    assert (first.state, first.reason) == ("aborted", "worker-lost")
    assert second.progress.info["started_from"] == saved


@on("celery-rabbitmq")
def test_after_a_killed_worker_the_next_updates_the_job_table(example):
    job_id = example.submit(epochs=ENDLESS, retry_on={})
    example.reached(job_id, lambda progress: progress.step > 0)
    example.worker().kill_all()
    assert example.row(job_id) == ("processing", "")
    successor = example.worker()
    record = example.wait(job_id)

    assert (record.state, record.reason) == ("aborted", "worker-lost")
    example.assert_table_follows(record)
    assert re.search(rf"{job_id} +aborted", example.command("table"))
    successor.logged("Connected to amqp://")
