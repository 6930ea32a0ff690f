"""A guard either takes effect or says that it doesn't, however it is combined with other wrappers."""

import json
import sys

import pytest

import jobguard
from jobguard.rq import guard
from tests.dropin.apps import acts, rq_jobs
from tests.dropin.rq_side import Decorated, UnderGuardedWorker
from tests.dropin.sides import deployed, start_workers

pytestmark = [pytest.mark.core, pytest.mark.xdist_group("dropin-rq-wrapping")]


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    """Both have decorated functions. The first has a stock worker."""
    with deployed(tmp_path_factory, Decorated, UnderGuardedWorker) as pair:
        yield start_workers(pair, TEST_DECORATE="yes")


@pytest.fixture(scope="module", params=[0, 1], ids=["stock-worker", "GuardedWorker"])
def side(request, sides):
    return sides[request.param]


def test_rqs_job_decorator_stacks_with_guard_in_either_order(side):
    program = """
import json
from tests.dropin.apps import rq_stacked as app
print(json.dumps([function.delay(5).id for function in (app.unguarded, app.job_outside, app.guard_outside)]))
"""
    sender = side.run([sys.executable, "-c", program])
    assert sender.wait() == 0, sender.log
    unguarded, *stacked = json.loads(sender.log)

    assert side.outcome(unguarded) == ("finished", [5, side.kind == "GuardedWorker"])
    for job_id in stacked:
        assert side.outcome(job_id) == ("finished", [5, True])
        assert side.job(job_id).timeout == 90
        assert side.check_record(job_id, "succeeded").attempts[0].evidence.memory_limit == 1 << 30


def test_a_decorated_job_is_supervised_once(side):
    job_id = side.start(acts.count_ancestors_up_to, side.worker.pid)

    side.check_record(job_id, "succeeded")

    # The guardian, and under a stock worker its work horse.
    assert side.outcome(job_id) == ("finished", 1 if side.kind == "GuardedWorker" else 2)


def test_a_guard_under_another_name_is_refused_as_it_is_enqueued(sides):
    side, _ = sides
    other_name = guard(acts.count_calls)

    with pytest.raises(jobguard.ConfigError, match=r"as tests\.dropin\.apps\.acts\.count_calls, which is the func"):
        side.queue.enqueue(other_name, job_id="refused")

    assert side.job("refused") is None


def test_a_guarded_helper_of_a_plain_job_runs_unguarded_with_a_warning_under_a_stock_worker(sides):
    stock_worker, guarded_worker = sides
    sent = [side.send(rq_jobs.call_guarded_helper) for side in sides]

    assert [side.outcome(job_id) for side, job_id in zip(sides, sent, strict=True)] == [("finished", "helped")] * 2
    assert stock_worker.started(sent[0])["attempt"] is None
    assert stock_worker.is_unknown(sent[0])
    stock_worker.worker.logged("rq_jobs.act runs unguarded, because it was called by the job")
    guarded_worker.check_record(sent[1], "succeeded")
    assert "runs unguarded" not in guarded_worker.worker.log
