import json
from dataclasses import replace

import pytest

from jobguard._job import reports
from jobguard._model.placing import Machine
from jobguard._model.states import State
from jobguard._store import fleet, ranking
from jobguard._store.listing import Selection
from jobguard._store.requests import Job
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.cli.support import HOLD, is_one_line
from tests.sweeps.driving import end, started


def reported(url, job_id, *tags, **info):
    lease = started(url, job_id, *tags)
    lease.note(progress=json.dumps({"step": 1, "total": None, "info": info}).encode())
    end(lease)


def test_tags_of_a_command_are_found_and_shown_as_text(cli):
    cli("run", "--id", "one", "--tag", "sweep", "--tag", "[red]x\x1b[2J", "true", JOBGUARD_HOST="gpu-1")
    cli("run", "--id", "other", "true", JOBGUARD_HOST="gpu-2")

    _, row = cli("ls", "--tag", "sweep").stdout.splitlines()
    assert (row.split()[0], row.split()[-1]) == ("one", "sweep,[red]x")
    assert [record["id"] for record in json.loads(cli("ls", "--host", "gpu-2", "--json").stdout)] == ["other"]
    assert "sweep, [red]x\n" in cli("why", "one").stdout
    assert is_one_line(cli("run", "--tag", "", "true"))


def test_ls_sorts_the_whole_tag_by_a_reported_value(cli, server, client):
    losses = {"best": -0.5, "worst": 10, "diverged": float("nan"), "middle": 2.5, "text": "1"}
    for job_id, loss in losses.items():
        reported(server.url, job_id, "sweep", loss=loss)
    reported(server.url, "foreign", loss=-9)
    end(started(server.url, "silent", "sweep"), State.FAILED)

    def listed(*flags):
        rows = cli("ls", "--tag", "sweep", "--sort", "loss", *flags).stdout.splitlines()[1:]
        return [(row.split()[0], row.split()[-1]) for row in rows]

    assert listed("-n", "4") == [("best", "-0.5"), ("middle", "2.5"), ("worst", "10"), ("silent", "-")]
    assert listed("-n", "1", "--desc", "--state", "succeeded") == [("worst", "10")]
    assert "They have: loss." in cli("ls", "--show", "los").stderr


def test_a_bulk_cancel_shows_its_matches_and_asks_on_a_terminal(make_rig, cli, client):
    rig = make_rig("rq")
    waiting, other = rig.submit(jobs.echo, tags=["sweep"]), rig.submit(jobs.echo)
    cli.start("run", "--id", "held", "--tag", "sweep", "sh", "-c", HOLD).logged("ready")

    with cli.on_terminal("cancel", "--tag", "sweep", NO_COLOR="1") as screen:
        screen.shows("Cancel these 2 jobs?")
        screen.type("\n")
        assert "1 running, 1 waiting" in screen.finish()
        assert waiting in screen.text
    assert (screen.program.wait(), client.get("held").state) == (1, "running")
    for slip in ((), ("held", "--tag", "sweep"), ("--tag", "a", "--tag", "sweep"), ("--state", "oom")):
        assert cli("cancel", *slip).returncode == 2

    result = cli("cancel", "--tag", "sweep", "--wait", "--json")

    assert json.loads(result.stdout) == {"matched": 2, "cancelled": 2, "stopping": []}
    assert [client.get(one).state for one in ("held", waiting, other)] == ["killed-by-user"] * 2 + ["queued"]


def test_logs_follow_goes_through_a_retry_and_draws_the_unfinished_line(cli):
    script = f"[ -e go ] && exec seq 20000; echo first; printf 'half a line'; ({HOLD}) >/dev/null; echo; exit 1"
    cli.start("run", "--id", "twice", "--retry-on", "failed=1", "sh", "-c", script).logged("first")
    piped = cli.start("logs", "twice", "--follow")
    with cli.on_terminal("logs", "twice", "--follow", "--attempt", "1") as screen:
        screen.shows("half a line")
        piped.logged("first")
        cli.release()
        assert "Attempt 1 ended as failed" in screen.finish()

    assert piped.wait() == 0
    lines = piped.log.splitlines()
    assert lines[:2] + lines[4:-1] == ["first", "half a line", *map(str, range(1, 20001))]
    assert "Attempt 2 has started" in lines[3]
    assert cli("logs", "twice").stdout.splitlines() == lines[4:-1]


def test_logs_follow_reads_the_tail_of_an_attempt_that_stores_no_log(cli):
    cli.start("run", "--id", "bare", "sh", "-c", f"{HOLD}; printf end", JOBGUARD_LOG_BUDGET="0").logged("ready")
    follower = cli.start("logs", "bare", "--follow")
    follower.logged("ready")
    cli.release()

    assert follower.wait() == 0
    assert follower.log.splitlines()[:-1] == ["ready", "end"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_ranking_takes_only_a_finite_number_of_that_very_name(server, has_ended):
    infos = {
        "plain": {"note": '"loss":0', "loss": -2.5e-7},
        "nested": {"last": {"loss": -9}, "loss": 3},
        "longer name": {'a"loss': -9, "val_loss": -9},
        "not finite": {"loss": float("-inf")},
        "text": {"loss": "-9"},
    }
    for job_id, info in infos.items():
        lease = started(server.url, job_id, "sweep")
        lease.note(progress=reports.encode(1, None, info))
        end(lease) if has_ended else lease.beat()

    best = ranking.best(lease.heartbeat.store, Selection(tag="sweep"), "loss", 10, highest=False)

    assert [stored.id for stored in best] == ["plain", "nested"]
    assert server.client().hlen("jobguard:v1:values:5:sweeploss") == (2 if has_ended else 0)


def test_values_that_are_not_on_file_are_ranked_with_those_that_are_and_old_ones_are_dropped(server):
    raw = server.client()
    for job_id, loss, has_ended in (("filed", 2, True), ("unfiled", 1, True), ("live", 3, False), ("expired", 0, True)):
        lease = started(server.url, job_id, "é")
        lease.note(progress=reports.encode(1, None, {"loss": loss}))
        end(lease) if has_ended else lease.beat()
        if job_id == "unfiled":
            assert raw.hdel("jobguard:v1:values:2:éloss", lease.run)
    raw.delete(f"jobguard:v1:run:{lease.run}")

    best = ranking.best(lease.heartbeat.store, Selection(tag="é"), "loss", 3, highest=False)

    assert [stored.id for stored in best] == ["unfiled", "filed", "live"]
    (later := started(server.url, "later", "é")).note(progress=reports.encode(1, None, {"loss": 0}))
    end(later)
    assert not raw.hexists("jobguard:v1:values:2:éloss", lease.run)


def test_the_next_best_stands_in_for_a_run_whose_record_has_gone_before_its_digest(server, client):
    for loss in range(4):
        reported(server.url, f"job-{loss}", "sweep", loss=loss)
    server.client().delete(f"{PREFIX}run:{client._store.read('job-0').run}")

    best = ranking.best(client._store, Selection(tag="sweep"), "loss", 2, highest=False)

    assert [stored.id for stored in best] == ["job-1", "job-2"]


def test_a_run_that_is_restored_loses_the_value_that_was_filed_at_its_end(server, client):
    reported(server.url, "steady", "sweep", loss=1)
    lease = started(server.url, "diverged", "sweep")
    lease.note(progress=reports.encode(1, None, {"loss": 0.1}))
    end(lease, State.ABORTED)
    # Its worker has run a second attempt, which Redis has lost.
    lease.number, lease.stored.fields["attempt:2"] = 2, lease.stored.fields["attempt:1"]
    assert lease._restore()
    lease.note(progress=reports.encode(2, None, {"loss": float("nan")}))
    end(lease)

    best = ranking.best(client._store, Selection(tag="sweep"), "loss", 2, highest=False)

    assert [stored.id for stored in best] == ["steady"]


@pytest.mark.parametrize("flags", [("--state", "running"), ("--host", "gpu-1")])
def test_a_cancel_of_what_is_running_spares_a_job_that_starts_while_it_asks(cli, client, flags):
    cli.start("run", "--id", "shown", "sh", "-c", HOLD, JOBGUARD_HOST="gpu-1").logged("ready")

    with cli.on_terminal("cancel", *flags, NO_COLOR="1") as screen:
        screen.shows("Cancel it?")
        cli.start("run", "--id", "later", "sh", "-c", HOLD, JOBGUARD_HOST="gpu-1").logged("ready")
        screen.type("y\n")
        assert "Cancelled 1 job." in screen.finish()

    assert (bool(client.get("shown").cancel), client.get("later").cancel) == (True, None)


def test_a_cancel_of_a_group_waits_for_all_of_its_members(cli, server, client):
    first, second = (started(server.url, job_id) for job_id in "ab")
    for lease in (first, second):
        client._store.enqueued(replace(lease.job, group_id="group"), lease.delivery.key)

    waiting = cli.start("cancel", "group", "--wait")
    waiting.logged("a: stopping")
    end(first, State.KILLED_BY_USER)
    waiting.logged("a: killed-by-user")
    end(second, State.KILLED_BY_USER)

    assert waiting.wait() == 0
    assert "b: killed-by-user" in waiting.log


def test_why_and_ls_name_a_full_redis(cli, server, client):
    client._store.enqueued(Job("waits", "train", "gpu", "celery:train"), "key")
    server.client().hincrbyfloat(f"{PREFIX}run:{started(server.url, 'runs').run}", "beat", -6)
    server.client().config_set("maxmemory", 1)

    for job_id in ("waits", "runs"):
        text = cli("why", job_id).stdout
        assert "is full" in text
        assert "free slot" not in text
        assert "unresponsive" not in text
    assert "is full" in cli("ls").stderr


def test_workers_names_a_full_redis_only_if_a_worker_has_fallen_silent(cli, server, client):
    profile = fleet.Profile("worker", "node", ("gpu",), ("gpu",), Machine((), 1), "1")
    fleet.report(client._store, "worker", profile, has_reported=False)
    raw = server.client()

    def complaint(seconds_later):
        raw.config_set("maxmemory", 0)
        raw.zincrby(f"{PREFIX}workers", seconds_later, "worker")
        raw.config_set("maxmemory", 1)
        return cli("workers").stderr

    assert complaint(3600) == ""
    assert "is full" in complaint(-3620)
