import re
from importlib import resources

import pytest

from jobguard._model.states import Ending
from jobguard._store import overview
from tests.apps import jobs
from tests.support.rigs import finish
from tests.support.waiting import until


def scrape(client):
    parser = pytest.importorskip("prometheus_client.parser")
    response = client.get("/metrics")
    assert response.status_code == 200
    families = parser.text_string_to_metric_families(response.text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_an_empty_store_gives_zeros_to_alert_on(visit):
    samples = scrape(visit())

    assert set(samples.values()) == {0}
    assert {("jobguard_ended_jobs_total", "oom"), ("jobguard_jobs", "running")} <= set(samples)


def test_states_endings_and_histograms_are_counted_with_no_job_id(visit, records):
    records.queued("id-1")
    records.running("id-2")
    records.running("id-3", queue="other")
    records.ended("id-4", "oom", "limit", share=1.02)
    records.ended("id-5", "oom", "gpu", share=0.2)
    records.ended("id-6", "succeeded", None, share=0.8)

    samples = scrape(visit())

    assert [samples["jobguard_jobs", state] for state in ("queued", "running", "stopping")] == [1, 2, 0]
    assert samples["jobguard_endings_total", "limit", "oom"] == samples["jobguard_endings_total", "", "succeeded"] == 1
    assert samples["jobguard_ended_jobs_total", "oom"] == 2
    bounds = ("0.25", "0.5", "0.75", "0.9", "1.0", "+Inf")
    assert [samples["jobguard_peak_memory_ratio_bucket", bound] for bound in bounds] == [1, 1, 1, 2, 2, 3]
    assert samples["jobguard_peak_memory_ratio_sum",] == pytest.approx(2.02)
    assert samples["jobguard_attempt_duration_seconds_bucket", "600.0"] == 3
    assert "id-" not in str(samples)


def test_silent_workers_and_unsettled_endings_show(visit, records, server):
    silent = records.running("silent", beating=False)
    server.client().zincrby("jobguard:v1:leases", -10, silent.run)
    orphan = records.running("orphan", beating=False)
    finish(orphan, Ending("failed", "exception", "It broke."))
    orphan.release()
    client = visit()

    samples = scrape(client)

    assert samples["jobguard_unresponsive_jobs",] == samples["jobguard_unsettled_endings",] == 1
    until(lambda: scrape(client)["jobguard_oldest_unsettled_seconds",] > samples["jobguard_oldest_unsettled_seconds",])


def test_a_scrape_finds_a_lost_worker_when_nothing_else_looks(visit, celery_rig):
    worker = celery_rig.start_worker()
    celery_rig.submit(jobs.hold)
    celery_rig.noted("started")

    worker.kill_all()

    client = visit()
    samples = until(lambda: (found := scrape(client))["jobguard_ended_jobs_total", "aborted"] and found)
    assert (samples["jobguard_jobs", "running"], samples["jobguard_unsettled_endings",]) == (0, 1)


def test_a_scrape_fails_while_redis_is_down(visit, server):
    server.kill()

    response = visit().get("/metrics")

    assert (response.status_code, response.mimetype) == (503, "text/plain")


def test_the_buckets_are_those_that_the_store_counts_under():
    source = "".join(file.read_text() for file in (resources.files("jobguard._store") / "lua").glob("*.lua"))

    in_lua = {name.lower(): bounds for name, bounds in re.findall(r"local (\w+)_BUCKETS = \{(.*)\}", source)}

    assert in_lua == {name: ", ".join(map(str, bounds)) for name, bounds in overview.BUCKETS.items()}
