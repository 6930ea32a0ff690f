"""A Celery worker loses its broker for a moment, and still knows what it is running."""

import signal

import psutil
import pytest

from devtools.servers import Proxy
from tests.apps import jobs
from tests.support.waiting import until

HEARS_NO_FIRST_ACCEPTANCE = """
from billiard.pool import ApplyResult
accept = ApplyResult._ack
ApplyResult._ack = lambda *args: setattr(ApplyResult, "_ack", accept)
"""
REFUSES_FIRST_ACKNOWLEDGEMENT = """
import redis
from kombu.message import Message
from tests.apps.jobs import note
ack = Message.ack
def refuse(self):
    Message.ack = ack
    note("refused")
    raise redis.ResponseError("MISCONF")
Message.ack = refuse
"""
FAILS_AT_LENGTH = """
from celery.concurrency.prefork import TaskPool
from tests.apps import jobs
stop = TaskPool.stop
TaskPool.stop = lambda pool: (jobs.note("pool stops"), stop(pool))
def fail_at_length():
    jobs.hold()
    raise ValueError("x" * 200_000)
"""
NOTES_A_FULL_PIPE = """
from billiard.connection import Connection
from tests.apps import jobs
send = Connection.send_offset
def noting(self, data, offset):
    sent = send(self, data, offset)
    if offset + sent < len(data):
        jobs.note("half")
    return sent
Connection.send_offset = noting
"""
LOGS_AS_IT_FORKS = """
import io, os, sys, threading
from celery.signals import worker_before_create_process
is_writing, has_forked = threading.Event(), threading.Event()
class Slow(io.FileIO):
    def write(self, data):
        is_writing.set()
        has_forked.wait()
        return super().write(data)
sys.__stderr__ = io.TextIOWrapper(io.BufferedWriter(Slow(2, "w")))
os.register_at_fork(after_in_parent=has_forked.set, after_in_child=lambda: setattr(Slow, "write", io.FileIO.write))
@worker_before_create_process.connect
def log(**_):
    is_writing.clear(), has_forked.clear()
    threading.Thread(target=lambda: print("a line", file=sys.__stderr__, flush=True)).start()
    is_writing.wait()
"""
HALTS_IN_A_LONG_RESULT = """
import fcntl, termios
from billiard.connection import Connection
from tests.apps import jobs
from tests.support.waiting import until
send = Connection._send
def halting(self, data):
    send(self, data)
    if len(data) == 4:  # its length goes alone
        until(lambda: not any(fcntl.ioctl(self.fileno(), termios.FIONREAD, bytes(4))), "the worker to read it")
        jobs.note("half")
        jobs._wait_for("rest")
Connection._send = halting
"""


@pytest.fixture
def proxy(celery_rig):
    with Proxy(celery_rig.server.port) as proxy:
        yield proxy


def through(proxy):
    """Only the broker. The records stay in reach."""
    return {"broker_url": f"redis://127.0.0.1:{proxy.port}/0"}


@pytest.mark.core
def test_a_celery_worker_that_holds_a_message_outlives_its_connection(celery_rig, proxy):
    rig = celery_rig
    worker = rig.start_worker(concurrency=3, settings={**through(proxy), "task_acks_late": True})
    held = rig.submit(jobs.hold, task="plain")
    rig.noted("started")

    proxy.drop()
    worker.logged("Cannot connect")
    proxy.resume()

    assert rig.result(rig.submit(jobs.echo, "meanwhile")) == "meanwhile"
    rig.release()
    assert rig.result(held) == "released"  # and it is acknowledged on the channel that was lost
    assert rig.result(rig.submit(jobs.echo, "next")) == "next"


@pytest.mark.core
@pytest.mark.parametrize("is_accepted", [True, False], ids=["running", "not yet known to run"])
def test_no_job_waits_behind_a_long_one_after_a_celery_worker_has_reconnected(celery_rig, proxy, is_accepted):
    rig = celery_rig
    (rig.folder / "deaf.py").write_text("" if is_accepted else HEARS_NO_FIRST_ACCEPTANCE)
    worker = rig.start_worker(concurrency=2, settings=through(proxy), TEST_PRELOAD="deaf")
    long_one = rig.submit(jobs.hold)
    rig.noted("started")

    for outages in (1, 2):
        proxy.drop()
        until(lambda: worker.log.count("Connection to broker lost") >= outages)  # noqa: B023
        proxy.resume()
        assert [rig.result(rig.submit(jobs.echo, number)) for number in range(3)] == [0, 1, 2]

    rig.submit(jobs.hold)
    rig.noted("started", 8)
    last = rig.submit(jobs.echo, "for another worker")
    another = rig.start_worker(settings=through(proxy))
    assert (rig.result(last), rig.client.get(long_one).state) == ("for another worker", "running")

    another.signal(signal.SIGTERM)
    another.wait()
    rig.client.cancel(long_one)
    assert rig.result(rig.submit(jobs.echo, "in its slot")) == "in its slot"


@pytest.mark.core
def test_nor_does_a_shutdown_forget_a_task_that_is_not_yet_known_to_run(celery_rig):
    """Nobody would read how it ended, and with a large result its process could never exit."""
    rig = celery_rig
    (rig.folder / "deaf.py").write_text(HEARS_NO_FIRST_ACCEPTANCE + FAILS_AT_LENGTH)
    worker = rig.start_worker(TEST_PRELOAD="deaf")
    rig.submit(jobs.call, "deaf:fail_at_length", task="plain")
    rig.noted("started")

    worker.signal(signal.SIGTERM)
    rig.noted("pool stops")
    rig.release()

    assert worker.wait() == 0


@pytest.mark.core
def test_nor_one_that_is_half_written_to_its_process(celery_rig):
    rig = celery_rig
    (rig.folder / "noting.py").write_text(NOTES_A_FULL_PIPE + FAILS_AT_LENGTH)
    worker = rig.start_worker(TEST_PRELOAD="noting")
    rig.result(rig.submit(jobs.echo, task="plain"))  # so its process is up
    pool = rig.frozen_pool(worker)
    job_id = rig.submit(jobs.echo, "x" * 200_000)
    rig.noted("half")

    worker.signal(signal.SIGTERM)
    rig.noted("pool stops")
    pool.resume()

    assert worker.wait() == 0
    rig.start_worker()
    assert [attempt.state for attempt in rig.wait(job_id).attempts] == ["succeeded"]


@pytest.mark.core
def test_nor_does_a_reconnection(celery_rig, proxy):
    rig = celery_rig
    (rig.folder / "noting.py").write_text(NOTES_A_FULL_PIPE)
    worker = rig.start_worker(settings=through(proxy), TEST_PRELOAD="noting")
    rig.result(rig.submit(jobs.echo, task="plain"))
    pool = rig.frozen_pool(worker)
    job_id = rig.submit(jobs.echo, "x" * 200_000)
    rig.noted("half")

    proxy.drop()
    proxy.resume()
    worker.logged("Connection to broker lost")
    pool.resume()

    assert rig.result(rig.submit(jobs.echo, "next")) == "next"
    assert [attempt.state for attempt in rig.wait(job_id).attempts] == ["succeeded"]


def test_a_shutdown_reads_a_result_that_was_half_read_when_the_broker_went(celery_rig, proxy):
    rig = celery_rig
    (rig.folder / "halting.py").write_text(HALTS_IN_A_LONG_RESULT + FAILS_AT_LENGTH)
    worker = rig.start_worker(settings=through(proxy), TEST_PRELOAD="halting")
    rig.release()
    rig.submit(jobs.call, "halting:fail_at_length", task="plain")
    rig.noted("half")
    proxy.drop()
    worker.logged("Cannot connect")

    worker.signal(signal.SIGTERM)
    rig.noted("pool stops")
    rig.release("rest")

    assert worker.wait() == 0


def test_a_pools_process_that_is_forked_as_a_thread_logs_still_starts(celery_rig):
    rig = celery_rig
    (rig.folder / "logging_thread.py").write_text(LOGS_AS_IT_FORKS)
    rig.start_worker(TEST_PRELOAD="logging_thread")

    assert rig.result(rig.submit(jobs.echo, 7, task="plain")) == 7


@pytest.mark.core
def test_the_process_of_a_job_is_not_taken_for_idle_as_the_pool_shrinks(celery_rig, proxy):
    rig = celery_rig
    worker = rig.start_worker("--autoscale=3,0", settings=through(proxy), AUTOSCALE_KEEPALIVE="0.2")
    job_ids = [rig.submit(jobs.hold) for _ in range(2)]
    rig.noted("started", 2)

    proxy.drop()
    worker.logged("Connection to broker lost")
    proxy.resume()

    assert rig.result(rig.submit(jobs.echo, "third")) == "third"
    until(lambda: len(psutil.Process(worker.pid).children()) <= 2, "the pool to shrink")
    rig.release()
    assert [rig.wait(job_id).state for job_id in job_ids] == ["succeeded"] * 2


@pytest.mark.core
def test_nor_is_a_slot_lost_with_a_result_that_was_half_read(celery_rig, proxy):
    rig = celery_rig
    (rig.folder / "halting.py").write_text(HALTS_IN_A_LONG_RESULT)
    worker = rig.start_worker(settings=through(proxy), TEST_PRELOAD="halting")
    rig.submit(jobs.fail, "long " * 5000)
    rig.noted("half")

    proxy.drop()
    worker.logged("Connection to broker lost")
    proxy.resume()
    rig.release("rest")

    assert rig.result(rig.submit(jobs.echo, "next")) == "next"


def test_a_job_whose_message_cannot_be_acknowledged_leaves_its_slot(celery_rig):
    rig = celery_rig
    (rig.folder / "refusing.py").write_text(REFUSES_FIRST_ACKNOWLEDGEMENT)
    rig.start_worker(TEST_PRELOAD="refusing")

    assert rig.result(rig.submit(jobs.count, "once", delay=1)) == "once"
    assert (rig.lines("refused"), rig.lines("ran")) == ([None], ["once"])
