"""What format 1 stored opens whole. The fixture was dumped from real workers, and never changes."""

import json
from pathlib import Path

import pytest

import jobguard
from jobguard._store.store import store_for

pytestmark = pytest.mark.core

FIXTURE = json.loads((Path(__file__).parent / "fixtures" / "store-v1.json").read_text())


@pytest.fixture
def client(server):
    raw = server.client()
    writers = {
        "string": raw.set,
        "hash": lambda key, value: raw.hset(key, mapping=value),
        "set": lambda key, value: raw.sadd(key, *value),
        "zset": raw.zadd,
        "stream": lambda key, value: [raw.xadd(key, fields, id=entry) for entry, fields in value],
    }
    for key, stored in FIXTURE["keys"].items():
        writers[stored["type"]](key, stored["value"])
    return jobguard.Client(server.url)


def assert_holds(found, expected, path=()):
    """Later versions may add fields."""
    if isinstance(expected, dict):
        for name in expected.keys() - {"unresponsive"}:
            assert_holds(found[name], expected[name], (*path, name))
    elif isinstance(expected, list):
        for number, (one, other) in enumerate(zip(found, expected, strict=True)):
            assert_holds(one, other, (*path, number))
    else:
        assert found == expected, path


def test_every_record_opens_whole(client, server):
    for job_id, expected in FIXTURE["records"].items():
        assert_holds(store_for(server.url).read(job_id, review=False).record.to_dict(), expected, (job_id,))
    assert [record.id for record in client.list_jobs(state=["succeeded", "oom"])] == ["retried", "oom", "succeeded"]


def test_jobs_that_were_live_are_seen_through(client, server, make_rig):
    rig = make_rig("celery", task_default_queue="training")
    run = FIXTURE["keys"]["jobguard:v1:id:retry-pending"]["value"]
    server.client().zadd("jobguard:v1:todo:celery:guarded", {run: 0})  # its hour of back-off is over
    server.client().hset(f"jobguard:v1:run:{FIXTURE['keys']['jobguard:v1:id:running']['value']}", "server", "")

    rig.start_worker()

    assert [attempt.state for attempt in rig.wait("retry-pending").attempts] == ["crashed", "crashed"]
    assert (rig.wait("running").state, rig.settled("running")) == ("aborted", "failed")
    assert client.cancel("queued").state == "killed-by-user"
