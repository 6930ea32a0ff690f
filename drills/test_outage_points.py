"""A short outage of Redis at each request and each answer on a job's way. `OUTAGE_POINTS=first:step` picks some."""

import contextlib
import itertools
import math
import os
import time

import pytest

from devtools.servers import Proxy
from tests.apps import jobs
from tests.support.setups import SETUPS, set_up
from tests.support.striking import hooked
from tests.support.waiting import until

OUTAGE = 0.6  # longer than an immediate second try takes, and far shorter than it takes to find a worker lost
POINTS = [int(number) for number in os.environ.get("OUTAGE_POINTS", "0:1").split(":")]
# The options of each story, and the states of its attempts.
STORIES = {
    "succeeds": ({"needs_gpus": 1, "max_jobs_per_process": 1000}, ["succeeded"]),
    "retries": ({"retry_on": {"failed": 1}}, ["failed", "succeeded"]),
    "crashes": ({}, ["crashed"]),
}
# A stock RQ worker can lose a job as it takes it. So its outages begin as it calls the job, and none meets a retry.
CASES = [*itertools.product(SETUPS, STORIES), ("rq-stock", "succeeds"), ("rq-stock", "crashes")]


class Stage:
    """One worker, which reaches Redis through a proxy."""

    def __init__(self, rig, proxy, rabbit):
        self.rig, self.proxy, self.is_stock = rig, proxy, rig.kind == "rq-stock"
        self.url = f"redis://127.0.0.1:{proxy.port}/0"
        self.through = {"result_backend": self.url, **({} if rabbit else {"broker_url": self.url})}
        self.has_struck = False
        if self.is_stock:
            rig.start_watcher()
        self.worker = self._start()

    def _start(self):
        if self.rig.kind == "celery":
            return self.rig.start_worker(settings=self.through, JOBGUARD_GPUS="0")
        held = ["-c", "tests.apps.held_calls"] if self.is_stock else []
        return self.rig.start_worker(*held, url=self.url, JOBGUARD_GPUS="0")

    def until(self, condition, what):
        def look():
            if self.proxy.is_dropped:
                self.has_struck = True
                time.sleep(OUTAGE)
                self.proxy.resume()
            if not self.worker.running:
                assert self.is_stock, "only a stock RQ worker may quit"
                self.worker = self._start()
            time.sleep(0.05)
            return condition()

        until(look, what)

    def run(self, story, job_id, point, options):
        """False if the job had no such point. The next job shows that the worker is back, and makes its connections."""
        rig, self.has_struck = self.rig, False
        (rig.folder / "call").unlink(missing_ok=True)
        self.proxy.drop_after(math.inf if self.is_stock else point)
        rig.submit(jobs.act_out, story, job_id=job_id, **options)
        if self.is_stock:
            self.until(lambda: job_id in rig.lines("taken"), f"RQ to prepare {job_id}")
            self.proxy.drop_after(point)
            rig.release("call")
        self.until(lambda: self.has_struck or job_id in hooked(rig), job_id)
        self.proxy.drop_after(math.inf)
        following = rig.submit(jobs.echo, **options)
        self.until(lambda: following in hooked(rig), f"the job after {job_id}")
        return self.has_struck


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("setup", "story"), CASES)
def test_no_outage_loses_a_job_repeats_it_or_leaves_the_records_apart(make_rig, tmp_path, setup, story):
    options, expected = STORIES[story]
    with contextlib.ExitStack() as stack:
        rig, rabbit = stack.enter_context(set_up(setup, make_rig, tmp_path, visibility_timeout=2))
        stage = Stage(rig, stack.enter_context(Proxy(rig.server.port)), rabbit)
        options, job_ids = {} if stage.is_stock else options, []
        stage.run(story, "first", math.inf, options)

        for point in itertools.count(*POINTS):
            if not stage.run(story, f"point-{point}", point, options):
                break
            job_ids.append(f"point-{point}")

        stage.until(lambda: hooked(rig) >= set(job_ids), "every job's on_end")
        print(f"{setup}, {story}: {len(job_ids)} outages")
        assert job_ids
        for job_id in job_ids:
            assert [attempt.state for attempt in rig.wait(job_id).attempts] == expected, job_id
            assert [number for ran, number in rig.lines("ran") if ran == job_id] == [1, 2][: len(expected)], job_id
            assert {end["state"] for end in rig.lines("on_end") if end["id"] == job_id} == {expected[-1]}, job_id
            if expected[-1] == "succeeded":
                assert rig.result(job_id) == job_id
            else:
                assert rig.settled(job_id) == "failed", job_id
