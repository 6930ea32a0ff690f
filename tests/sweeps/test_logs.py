"""Each attempt's whole log is kept, within bounds, and can be followed."""

import itertools
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jobguard
from devtools.servers import Proxy
from jobguard._model.logs import HEAD, TAIL, Piece
from jobguard._process.watching.log import Log
from jobguard._store import logs
from jobguard._store.store import PREFIX
from tests.apps import jobs
from tests.support.processes import script
from tests.support.waiting import until
from tests.sweeps import acts
from tests.sweeps.driving import end, started, submit

GAP = re.compile(r"\[jobguard: .* was left out here\.")


def stored_bytes(server):
    redis = server.client()
    with redis.pipeline() as at_one_moment:
        for key in redis.keys(f"{PREFIX}log*"):
            at_one_moment.memory_usage(key, samples=0)
        return sum(filter(None, at_one_moment.execute()))


@pytest.mark.core
def test_every_line_is_kept_and_both_streams_are_text(rig):
    rig.start_worker()
    many, both = submit(rig, "print_lines", 5000, 40), submit(rig, "print_on_both")
    rig.wait(both)

    assert list(rig.client.logs(many)) == [f"{number} {'x' * 40}" for number in range(5000)]
    assert sorted(rig.client.logs(both)) == ["child \ufffd", "err", "out"]
    assert [line for one in rig.client._reader.passages(both, None, stream="stderr") for line in one.lines] == ["err"]


def test_a_long_log_keeps_its_start_and_its_end_compressed_and_marks_the_gap(make_rig):
    rig = make_rig("rq")
    rig.start_worker()

    lines = list(rig.client.logs(rig.wait(submit(rig, "print_lines", 70_000, 100)).id))

    (gap,) = [place for place, line in enumerate(lines) if GAP.match(line)]
    start, tail = lines[:gap], lines[gap + 1 :]
    assert [int(line.split()[0]) for line in start + tail] == [*range(len(start)), *range(70_000 - len(tail), 70_000)]
    assert HEAD - 200 < len("\n".join(start)) <= HEAD
    assert TAIL - 1 <= len("\n".join(tail)) < TAIL * 1.1
    assert stored_bytes(rig.server) < TAIL / 10


def test_a_progress_bar_leaves_one_line(full_rig):
    rig = full_rig
    rig.start_worker()

    record = rig.wait(submit(rig, "draw_bars"))

    assert list(rig.client.logs(record.id)) == [f"training 5000 of 5000 {'#' * 60}", "done"]


def lines_of(*chunks):
    log = Log()
    for chunk in chunks:
        log.add(1, "stdout", chunk)
    return b"".join(piece.data for piece in log.take(is_last=True).pieces).split(b"\n")[:-1]


@pytest.mark.parametrize("seed", range(5))
def test_nested_bars_leave_one_line_however_their_writes_are_joined(seed):
    inner, innermost = [b"\n", b"\rvalidation 3/9", b"\x1b[A"], [b"\n\n", b"\rbatch 1/2", b"\x1b[A\x1b[A"]
    writes = [b"start\r\n", *[b"\repoch 1/2", *inner, *innermost] * 50, b"\repoch 2/2", b"\n", b"\n", b"end"]
    cuts = [0, *sorted(random.Random(seed).sample(range(1, len(writes)), 200)), len(writes)]

    chunks = [b"".join(writes[start:stop]) for start, stop in itertools.pairwise(cuts)]

    assert lines_of(*chunks) == [b"start", b"epoch 2/2", b"", b"end"]


def test_a_line_with_no_end_is_broken_and_loses_nothing():
    lines = lines_of(*[b"x" * 10_000] * 100)

    assert (b"".join(lines), max(map(len, lines))) == (b"x" * 1_000_000, 70_000)


@pytest.mark.core
def test_following_neither_drops_nor_repeats_a_line_across_retries(rig):
    job_id = submit(rig, "print_in_turns", retry_on={"crashed": 2})
    following, seen = rig.client.logs(job_id, follow=True), []
    rig.start_worker()

    for line in following:
        seen.append(line)
        if begins := re.fullmatch(r"attempt (\d) begins", line):
            rig.release(f"go-{begins[1]}")

    same = ["the same line"] * 2
    attempts = [[*same, f"attempt {n} begins", *same, f"attempt {n} has no line end"] for n in (1, 2, 3)]
    assert seen == [line for lines in attempts for line in lines]
    assert [list(rig.client.logs(job_id, attempt=n)) for n in (1, 2, None)] == attempts
    with pytest.raises(jobguard.ConfigError, match=r"no attempt 4 on record\. It has: 1, 2, 3"):
        rig.client.logs(job_id, attempt=4)


def test_what_is_printed_during_an_outage_is_stored_and_followed(full_rig):
    rig = full_rig
    rig.start_worker()
    job_id = submit(rig, "print_before_and_after", "away")
    following = rig.client.logs(job_id, follow=True)
    assert next(following) == "before"

    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, following)
        rig.server.stop()
        rig.release("away")
        rig.noted("printed")
        rig.server.start()
        rig.release()

        assert rest.result() == ["during", "after"]


def test_the_log_of_a_lost_host_and_of_the_run_before_a_resume_can_be_read(full_rig):
    rig = full_rig
    worker = rig.start_worker()
    job_id = rig.submit(jobs.hold)
    until(lambda: list(rig.client.logs(job_id)), "its line")
    worker.kill_all()
    rig.wait(job_id)
    rig.release()
    rig.start_worker()

    rig.client.resume(job_id)

    rig.wait(job_id)
    assert [list(rig.client.logs(job_id, attempt=number)) for number in (1, 2)] == [["holding"]] * 2


def test_the_budget_holds_under_a_flood_from_many_jobs(celery_rig):
    rig, budget = celery_rig, 1 << 20
    rig.start_worker(concurrency=3, JOBGUARD_LOG_BUDGET=budget)
    oldest = rig.wait(submit(rig, "print_lines", 3)).id
    flood = [submit(rig, "print_lines", 15_000, 100, True) for _ in range(6)]
    sizes = []

    until(lambda: sizes.append(stored_bytes(rig.server)) or not rig.client.list_jobs(state=["queued", "running"]))

    assert budget / 4 < max(sizes) <= budget
    assert {rig.wait(job_id).state for job_id in flood} == {"succeeded"}
    gap, *end_from_record = rig.client.logs(oldest)
    assert (bool(GAP.match(gap)), end_from_record) == (True, ["0", "1", "2"])


def test_the_oldest_ended_job_gives_way_first_and_then_the_largest_live_one(server, monkeypatch):
    monkeypatch.setenv("JOBGUARD_LOG_BUDGET", "100KiB")
    client, sizes = jobguard.Client(server.url), {}
    leases = {name: started(server.url, name) for name in ("old", "new", "quiet", "loud")}

    def write(name):
        piece = Piece(sizes.get(name, 0), random.randbytes(10_000).hex().encode() + b"\n")
        assert logs.append(leases[name], name, piece)
        sizes[name] = piece.end
        return {one for one in sizes if not any(map(GAP.match, client.logs(one)))}

    for name in ("quiet", "new", "old"):
        write(name)
    end(leases["old"])
    end(leases["new"])

    whole = [frozenset(write("loud")) for _ in range(10)]

    assert list(dict.fromkeys(whole)) == [set(leases), {"new", "quiet", "loud"}, {"quiet", "loud"}, {"quiet"}]


def test_with_no_budget_there_is_only_the_end_that_the_record_has(make_rig):
    rig = make_rig("rq")
    rig.start_worker(JOBGUARD_LOG_BUDGET=0)

    record = rig.wait(submit(rig, "print_lines", 3))

    assert (list(rig.client.logs(record.id)), stored_bytes(rig.server)) == (["0", "1", "2"], 0)


def test_a_command_has_a_log_and_curves(make_rig):
    rig = make_rig("rq")
    program = f"import {acts.__name__} as acts; acts.print_lines(2000); acts.report(50_000, [(49_990, 9)])"

    command = [script("jobguard"), "run", "-u", rig.server.url, "--id", "command", "--", sys.executable, "-c", program]
    assert rig.run(command).wait() == 0

    assert list(rig.client.logs("command")) == list(map(str, range(2000)))
    assert (49_990, 9) in rig.client.history("command")["loss"]


def test_jobguards_own_log_records_carry_the_job_as_fields(celery_rig):
    rig = celery_rig
    rig.start_worker(TEST_PRELOAD=acts.__name__, NOTE_LOG_FIELDS=1)

    job_id = rig.wait(rig.submit(jobs.fail_until_attempt, 2, retry_on={"failed": 1})).id

    def logged():
        return [tuple(one.values())[1:] for one in rig.lines("logged") if one["job_id"] == job_id]

    until(lambda: len(logged()) >= 4, "four records")
    assert logged() == [(1, "running", None), (1, "failed", "exception"), (2, "running", None), (2, "succeeded", None)]


def test_a_job_that_rq_has_requeued_does_not_show_the_log_of_its_last_run(make_rig):
    rig = make_rig("rq")
    job_id = submit(rig, "print_run_and_fail")
    rig.start_worker("--burst", wait=False).wait()
    rig.job(job_id).requeue()

    waiting, following = list(rig.client.logs(job_id)), rig.client.logs(job_id, follow=True)
    with ThreadPoolExecutor() as pool:
        lines = pool.submit(list, following)
        rig.start_worker()

        assert (waiting, lines.result()) == ([], ["run 2"])


def test_logs_leave_room_in_a_redis_that_is_smaller_than_their_budget(server):
    redis = server.client()
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] + (8 << 20))

    for number in range(8):
        lease, end_of_log = started(server.url, f"job-{number}"), 0
        for _ in range(30):
            piece = Piece(end_of_log, random.randbytes(50_000).hex().encode() + b"\n")
            assert logs.append(lease, f"log-{number}", piece)
            end_of_log = piece.end
        end(lease)

    assert len(list(jobguard.Client(server.url).logs("job-7"))) == 30


def test_a_flood_on_a_slow_link_holds_up_neither_what_the_job_remembers_nor_its_ending(make_rig):
    rig = make_rig("rq")
    with Proxy(rig.server.port) as proxy:
        rig.start_worker(url=f"redis://127.0.0.1:{proxy.port}/0")
        job_id = submit(rig, "flood_and_remember")
        rig.noted("started")
        proxy.slow_down(rate=60_000)
        rig.release("flood")
        until(lambda: stored_bytes(rig.server) > 200_000, "the log to be on its way")

        rig.release("remember")
        rig.reached(job_id, lambda record: record.remembered)
        assert stored_bytes(rig.server) < TAIL / 4
        rig.release()

        assert rig.wait(job_id).state == "succeeded"
    lines = list(rig.client.logs(job_id))
    assert (any(map(GAP.match, lines)), lines[-1].split()[0]) == (True, "3999")


def test_following_goes_on_when_redis_has_lost_its_data(make_rig):
    rig = make_rig("rq")
    rig.start_worker()
    following = rig.client.logs(submit(rig, "print_before_and_after", "lost"), follow=True)
    assert next(following) == "before"

    rig.server.client().flushall()
    rig.release("lost")

    assert next(following) == "during"
