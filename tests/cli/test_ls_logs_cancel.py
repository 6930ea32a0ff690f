import json
import signal

import pytest

from devtools.servers import RedisServer
from jobguard._cli.following import fresh_lines
from tests.apps import jobs
from tests.cli.support import HOLD, is_one_line, python

COUNTING = """
import jobguard, os, time
for step, gate in ((3, "go"), (8, "never")):
    jobguard.progress(step, total=10)
    for _ in range(7000):
        if os.path.exists(gate):
            break
        time.sleep(0.02)
"""


def test_ls_filters_and_gives_whole_ids(make_rig, cli):
    rig = make_rig("rq")
    worker = rig.start_worker()
    failed, held = rig.submit(jobs.fail, task="plain"), rig.submit(jobs.hold)
    waiting = rig.submit(jobs.echo)
    rig.reached(held, lambda record: record.state == "running" and record.progress)

    def listed(*flags):
        return [record["id"] for record in json.loads(cli("ls", "--json", *flags).stdout)]

    heading, *rows = cli("ls").stdout.splitlines()
    assert heading.split()[:4] == ["ID", "NAME", "QUEUE", "STATE"]
    assert {row.split()[0]: row.split()[3] for row in rows} == {failed: "failed", held: "running", waiting: "queued"}
    assert set(listed("--state", "live", "--since", "1h", "--queue", "default")) == {held, waiting}
    assert listed("--state", "oom,failed") == listed("--name", "tests.apps.rq_jobs.plain") == [failed]
    assert listed("--queue", "other") == listed("--since", "1ms") == []
    with cli.on_terminal("ls", columns=80, NO_COLOR="1") as screen:
        lines = screen.finish().splitlines()
    assert max(map(len, lines)) <= 80
    assert any(held in line and "7/10" in line for line in lines)
    assert worker.running


def test_ls_watch_follows_progress_and_outlasts_an_outage(cli, server):
    cli.start("run", "--id", "counting", *python(COUNTING))
    piped = cli.start("ls", "--watch", "--json")
    with cli.on_terminal("ls", "--watch", NO_COLOR="1") as screen:
        screen.shows("███░░░░░░░ 3/10")
        piped.logged('"step": 3')  # an outage at its first reading would end it
        server.stop()
        screen.shows("is unavailable")
        server.start()
        cli.release()
        screen.shows("████████░░ 8/10")
        screen.type("\x03")
        screen.finish()

    assert screen.program.wait() == 130
    piped.logged('"step": 8')
    assert "\x1b" not in piped.log


def test_logs_gives_a_stream_of_an_attempt(cli):
    script = "echo x >> tries; echo out $(wc -l < tries); echo err >&2; exit 1"
    cli("run", "--id", "twice", "--retry-on", "failed=1", "sh", "-c", script)

    assert sorted(cli("logs", "twice").stdout.splitlines()) == ["err", "out 2"]
    assert cli("logs", "twice", "--attempt", "1", "--stream", "stdout").stdout == "out 1\n"
    assert is_one_line(cli("logs", "twice", "--attempt", "3"))


def test_logs_follow_prints_each_line_once_as_the_tail_slides(cli):
    # Each burst is under the 16 KiB that a record keeps, and the two together are over it.
    job = cli.start("run", "--id", "chatty", "sh", "-c", f"seq 10000 11999; {HOLD}; seq 12000 13999; printf end")
    job.logged("ready")
    follower = cli.start("logs", "chatty", "--follow")
    follower.logged("ready")
    cli.release()

    assert follower.wait() == 0
    *lines, last = follower.log.splitlines()
    assert lines == [*map(str, range(10000, 12000)), "ready", *map(str, range(12000, 14000)), "end"]
    assert "ended as succeeded" in last


@pytest.mark.parametrize(
    ("before", "after", "fresh"),
    [
        ("a b", "a b b", "b"),
        ("one two three", "wo three four", "four"),
        ("wo three four", "two three four", ""),
        ("a b c", "x y z", None),
    ],
)
def test_two_readings_of_a_tail_are_joined_where_they_overlap(before, after, fresh):
    assert fresh_lines(before.split(), after.split()) == (fresh if fresh is None else fresh.split())


def test_cancel_takes_several_jobs_and_waits_for_them(cli, client):
    polite = cli.start("run", "--id", "polite", "sh", "-c", HOLD)
    stubborn = cli.start("run", "--id", "stubborn", "--grace", "150", "sh", "-c", f"trap '' TERM; {HOLD}")
    polite.logged("ready")
    stubborn.logged("ready")

    assert cli("cancel", "polite", "").returncode == 2
    assert client.get("polite").state == "running"
    late = cli("cancel", "polite", "stubborn", "--by", "ops", "--reason", "wrong dataset", "--timeout", "0.2")
    forced = cli("cancel", "polite", "stubborn", "--grace", "0", "--wait", "--json")

    assert late.returncode == 5
    assert "stubborn" in late.stderr
    assert forced.returncode == 0
    records = json.loads(forced.stdout)
    assert [record["state"] for record in records] == ["killed-by-user"] * 2
    assert (records[1]["cancel"]["by"], records[1]["cancel"]["reason"]) == ("ops", "wrong dataset")
    assert stubborn.wait() == 128 + signal.SIGKILL


def test_cancel_says_when_it_stopped_nothing(cli):
    cli("run", "--id", "done", "true")

    result = cli("cancel", "done", "mistyped")

    assert result.returncode == 3
    assert "done: had already ended as succeeded" in result.stdout
    assert "The id was unknown" in result.stdout


def test_rq_jobs_that_wait_in_another_redis_are_found_with_rq_url_and_else_said_to_be_missed(make_rig, cli, tmp_path):
    (tmp_path / "other").mkdir()
    with RedisServer(tmp_path / "other") as other:
        rig = make_rig("rq", on=other)
        rig.submit(jobs.echo, job_id="nightly", task="plain")
        rig.start_worker("--burst", wait=False, **cli.env).wait()
        rig.submit(jobs.echo, job_id="nightly")

        for blind in (cli("ls"), cli("cancel", "nightly")):
            assert "name it with --rq-url" in blind.stderr
        assert "queued" in cli("ls", "--rq-url", other.url).stdout
        told = cli("cancel", "nightly", "--rq-url", other.url)

        assert (told.stderr, rig.status("nightly")) == ("", "canceled")
