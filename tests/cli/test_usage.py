import json

import pytest
import redis

from jobguard._model.states import State
from jobguard._store import digests, listing, walking
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.cli.support import is_one_line
from tests.support.rigs import absent_owner
from tests.support.waiting import PATIENCE
from tests.sweeps.driving import end, started
from tests.test_stored_format import FIXTURE, load

GIB = 1 << 30


@pytest.fixture
def record(server, client):
    """Store a job whose times, in seconds before now, are of our choosing."""
    admin, now = redis.Redis.from_url(server.url), listing.clock(client._store)

    def store(job_id, created, *attempts, tags=(), name="train", **fields):
        lease = started(server.url, job_id, *tags, name=name)
        fields.update(created=now - created, attempts=len(attempts))
        for number, (start, stop, state, more) in enumerate(attempts, 1):
            fields[f"evidence:{number}"] = json.dumps(more.pop("evidence", {}))
            if "saved" in more:
                fields[f"saved:{number}"] = now - more.pop("saved")
            times = {"started_at": now - start, **({"ended_at": now - stop} if stop else {})}
            fields[f"attempt:{number}"] = json.dumps({"number": number, "state": state, "host": "a", **times, **more})
        if stop:
            end(lease, State(state))
            fields["ended"] = now - stop
        admin.hset(f"jobguard:v1:run:{lease.run}", mapping=fields)
        # These are of the run as it was before this.
        admin.hdel(f"jobguard:v1:run:{lease.run}", "summary:1")
        admin.delete(f"jobguard:v1:digest:{lease.run}")

    store.now = now
    return store


def test_only_the_work_after_a_save_is_lost_and_a_share_counts_as_one(record, client):
    oom = {"reason": "limit", "saved": 700, "gpus": [0, 1], "evidence": {"peak_memory": GIB - 9, "memory_limit": GIB}}
    record("a", 1000, (900, 600, "oom", oom), (500, 100, "succeeded", {"gpus": [0], "gpu_share": 0.25, "host": "b"}))

    (row,) = client._reader.usage("1h", "name").rows

    assert (row.jobs, row.attempts, row.run_time, row.gpu_time, row.waiting_time) == (1, 2, 700, 700, 200)
    assert [(loss.state, loss.run_time, loss.gpu_time) for loss in row.losses] == [("oom", 100, 200)]
    assert (row.memory.size, row.memory.is_lower_bound, row.memory.suggested_limit) == (GIB, True, 2 * GIB)
    hosts = client._reader.usage("1h", "host")
    assert ([(row.key, row.run_time) for row in hosts.rows], hosts.total.jobs) == ([("a", 300), ("b", 400)], 1)


def test_attempts_are_clipped_to_the_span_and_a_running_one_counts_until_now(record, client):
    evidence = {"output": '"gpu_memory":{"0":1}', "gpu_memory": {"0": 5, "1": 7}, "peak_gpu_memory": 7}
    record("a", 9000, (8000, 7000, "failed", {}), (6000, None, "running", {"evidence": evidence}))

    total = client._reader.usage(3600, "name").total

    assert (total.attempts, total.run_time, total.gpu_time, total.lost_time, total.waiting_time) == (
        1,
        3600,
        7200,
        0,
        0,
    )
    assert total.gpu_memory.size == 7


@pytest.mark.parametrize(("span", "waited"), [("1h", 100), (950, 50)])
def test_a_lone_success_counts_the_same_whether_or_not_the_span_has_all_of_it(record, client, span, waited):
    evidence = {"peak_memory": GIB, "gpu_memory": {"0": 5}, "peak_gpu_memory": 7}
    record("a", 1000, (900, 600, "succeeded", {"gpus": [0, 1], "evidence": evidence}))

    (row,) = client._reader.usage(span, "host").rows

    assert (row.key, row.jobs, row.attempts, row.run_time, row.gpu_time, row.lost_time) == ("a", 1, 1, 300, 600, 0)
    assert (row.memory.size, row.gpu_memory.size) == (GIB, 7)
    assert waited - (listing.clock(client._store) - record.now) <= row.waiting_time <= waited + 0.001


def test_a_job_did_not_wait_while_it_lay_ended(record, client):
    changes = json.dumps([{"kind": "resume", "options": {}, "at": record.now - 210}])
    record("a", 210, (900, 800, "crashed", {}), (200, 100, "succeeded", {}), resumed_after=1, changes=changes)

    total = client._reader.usage("1h", "name").total

    assert (total.run_time, total.lost_time, total.waiting_time) == (200, 100, 10)


def test_the_records_of_release_1_count_and_a_lost_worker_ran_until_its_last_heartbeat(server, client):
    load(server, FIXTURE)
    client.wait("running", PATIENCE)

    total = client._reader.usage("3650d", "name").total

    assert (total.jobs, total.attempts, total.memory.is_lower_bound) == (7, 7, True)
    assert 0 < total.lost_time < total.run_time < 5


def test_each_run_counts_once_however_the_reads_are_cut(record, client, monkeypatch):
    for name, size in ((walking, "_PAGE"), (walking, "_KEYS_AT_ONCE"), (digests, "_RUNS_AT_ONCE")):
        monkeypatch.setattr(name, size, 2)
    for number in range(330):
        record(f"job-{number}", 20, (20, 10, "succeeded", {}), name=f"task-{number % 3}")
    for number in range(9):
        record(f"live-{number}", 20, (20, None, "running", {}), name=f"task-{number % 3}")

    assert [(row.jobs, row.attempts) for row in client._reader.usage("1h", "name").rows] == [(113, 113)] * 3


def test_a_digest_gives_what_its_record_does_and_expires(server, client):
    admin, lease = redis.Redis.from_url(server.url), started(server.url, "job", "sweep", name='a "name"\n')
    end(lease, State.CRASHED)
    key = f"jobguard:v1:digest:{lease.run}"

    def read():
        return list(digests.read(client._store, [lease.run], "usage"))

    assert admin.ttl(key) > 0
    digested = read()
    assert digested[0][:2] == ['a "name"\n', ["sweep"]]
    admin.delete(key)
    assert read() == digested
    admin.delete(f"jobguard:v1:run:{lease.run}")
    assert read() == [None]


def test_a_vast_limit_is_a_whole_number(record, client):
    record("job", 20, (20, 10, "succeeded", {"evidence": {"peak_memory": GIB, "memory_limit": 2**50}}))

    limit = client._reader.usage("1h", "name").rows[0].memory.limit

    assert type(limit) is int
    assert limit == pytest.approx(2**50)


def test_real_attempts_are_summed_up_as_their_records_say(make_rig):
    rig = make_rig("rq")
    rig.start_worker(JOBGUARD_GPUS="0", JOBGUARD_HOST="gpu node")
    job_id = rig.submit(jobs.fail_until_attempt, 2, retry_on={"failed": 1}, needs_gpus=0.5, max_memory="1GiB")
    attempts = rig.wait(job_id).attempts
    lost, rest = ((one.ended_at - one.started_at).total_seconds() for one in attempts)

    (row,) = rig.client._reader.usage("1h", "host").rows

    assert (row.key, row.jobs, row.attempts, row.memory.limit) == ("gpu node", 1, 2, GIB)
    assert row.memory.size == max(one.evidence.peak_memory for one in attempts)
    assert (row.run_time, row.gpu_time, row.lost_time) == pytest.approx(
        (lost + rest, (lost + rest) / 2, lost), abs=0.002
    )


def test_the_command_has_a_job_under_each_of_its_tags_and_once_in_the_total(record, cli):
    assert "No job ran" in cli("usage").stderr
    seen = {"peak_memory": 4 * GIB, "memory_limit": 16 * GIB}
    record("a", 3000, (3000, 1200, "succeeded", {"evidence": seen}), tags=["x", "[bold]\x1b[2Jy"])

    report = json.loads(cli("usage", "--by", "tag", "--json").stdout)
    rows = [line.split() for line in cli("usage", "--by", "tag").stdout.splitlines()]

    assert [row["run_time"] for row in (*report["rows"], report["total"])] == [1800] * 3
    assert ["[bold]y", "4", "GiB", "16", "GiB", "5", "GiB"] in rows
    assert is_one_line(cli("usage", "--since", "lately"))


def test_a_worker_that_was_lost_as_its_job_was_stopping_ran_until_its_last_heartbeat_too(server, client):
    (lease := Lease(absent_owner(server.url), Job("a", "train"), Delivery("key"), Policy())).start()
    client.cancel("a")
    raw, key = server.client(), f"{PREFIX}run:{lease.run}"
    attempt = json.loads(raw.hget(key, "attempt:1"))
    began = attempt["started_at"] - 5000
    long_ago = {"attempt:1": json.dumps({**attempt, "started_at": began}), "created": began, "beat": began + 100}
    raw.hset(key, mapping={**long_ago, "doubted": 0, "looked": began + 86400})

    assert client.get("a").state == "killed-by-user"
    assert client._reader.usage("1d", "name").total.run_time == pytest.approx(100, abs=0.01)
