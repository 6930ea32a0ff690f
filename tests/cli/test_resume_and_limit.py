"""`resume` and `limit`, and that the commands which `why` ends with do work."""

import json
import re
import shlex

import jobguard
from jobguard._present import advice
from tests.apps import jobs
from tests.cli.support import is_one_line, python
from tests.keeping.driving import changes, endings, submit


def outgrow(secret):
    print(f"words of attempt {jobguard.current_attempt().number}", flush=True)
    jobguard.remember(checkpoint="\x1b[2J[bold]step-7.pt")
    return len([b"x" * (4 << 20) for _ in range(52)])


def test_the_command_that_why_ends_with_resumes_the_job(full_rig, cli, server):
    rig = full_rig
    rig.start_worker()
    job_id = "-it's 1" if rig.kind == "celery" else "nightly-1"  # RQ allows no such id
    rig.submit(jobs.call, f"{__name__}:outgrow", "s3cret", job_id=job_id, max_memory="200MiB")
    assert rig.wait(job_id).state == "oom"
    cli.env.clear()

    explained = cli("why", "-u", server.url, "--", job_id).stdout
    program, *arguments = shlex.split(explained.splitlines()[-1])
    if "@" in server.url:  # a password is never printed
        assert "Add your --redis-url" in explained
        arguments[1:1] = ["-u", server.url]
    resumed = cli(*arguments)

    assert (program, resumed.returncode) == ("jobguard", 0), resumed
    assert resumed.stdout.startswith(f"{job_id}: queued for attempt 2, with max_memory ")
    assert endings(rig.wait(job_id)) == [("oom", "limit"), ("succeeded", None)]
    cli.env["JOBGUARD_REDIS_URL"] = server.url
    whole, first = cli("why", "--", job_id).stdout, cli("why", "--attempt", 1, "--", job_id).stdout
    assert re.search(r"Resumed +by .* UTC: max_memory \d+ MiB\n", whole)
    assert 'Remembered checkpoint="\\u001b[2J[bold]step-7.pt"' in whole
    assert re.search(r"1  oom \(limit\).*\n.*max_memory has since been raised", whole)
    assert re.search(r"attempt 1: oom(.*\n)+.*words of attempt 1\n(.*\n)*Advice: ", first)
    assert cli("logs", "--attempt", 1, "--", job_id).stdout == "words of attempt 1\n"
    assert "s3cret" not in explained + resumed.stdout + whole + first
    again = cli("resume", "--", job_id)
    assert (again.returncode, is_one_line(again), "has succeeded" in again.stderr) == (2, True, True)


def test_limit_changes_a_running_job_and_the_record_says_who_did(full_rig, cli):
    rig = full_rig
    rig.start_worker()
    job_id = submit(rig, "watch_the_clock", 7200, max_runtime="1h", retry_on={"aborted": 1})
    rig.noted("left")

    refused = cli("limit", job_id, "--max-memory", "900TiB")
    changed = cli("limit", job_id, "--grace", "5m", "--stall-timeout", "none", "--by", "ana")
    running = cli("why", job_id).stdout
    record = json.loads(cli("limit", job_id, "--max-runtime", "3h", "--json").stdout)

    assert (refused.returncode, is_one_line(refused), "has free" in refused.stderr) == (2, True, True)
    assert changed.stdout.startswith(f"{job_id}: grace 5 min, stall_timeout lifted.")
    assert re.search(r"Limits +by ana from .*: grace 5 min, stall_timeout lifted\n", running)
    assert re.search(r"Time +has run \d", running)
    assert record["changes"][-1]["options"] == {"max_runtime": 10800}
    assert rig.result(job_id) > 7200
    assert len(changes(rig.wait(job_id))) == 2


def test_why_knows_the_jobs_options_and_whether_its_message_is_left(full_rig, cli):
    rig = full_rig
    rig.start_worker(JOBGUARD_RESUME_WITHIN="0")
    job_id = submit(rig, "fail_until_mended", "secret", retry_on={"failed": 1})
    rig.wait(job_id)
    rig.settled(job_id)
    rig.noted("on_end")
    if rig.kind == "rq":
        rig.job(job_id).delete()

    data = json.loads(cli("why", job_id, "--json").stdout)

    assert (data["next_step"], data["command"]) == ("Fix the exception at the end of the stack.", None)
    assert [one["attempt"] for one in data["advice"] if one["text"]] == [1, 2]


def test_a_command_grows_its_memory_and_is_not_offered_a_resume(cli, client):
    flags = ["--max-memory", "40MiB", "--grow-memory-to", "60MiB", "--retry-on", "oom=1"]

    ran = cli("run", "--id", "hog", *flags, *python("x = b'x' * (300 << 20); import time; time.sleep(150)"))

    assert [attempt.evidence.memory_limit >> 20 for attempt in client.get("hog").attempts] == [40, 60]
    for text in (ran.stderr, cli("why", "hog").stdout):
        assert re.search(r"Run it again with --max-memory \d+MiB\.\n$", text)
        assert not re.search("jobguard resume|retry_on|grow_memory_to", text)
    refused = cli("resume", "hog")
    assert (refused.returncode, "Run its command again" in refused.stderr) == (2, True)


def test_why_names_no_command_after_the_queues_own_time_limit(make_rig):
    rig = make_rig("rq")
    rig.start_worker()
    record = rig.wait(rig.submit(jobs.hold, max_runtime="1h", enqueue={"job_timeout": 1}))
    seen = record.attempts[0].evidence

    said = str(advice.for_job(record, rig.client._reader.circumstances(record)))

    assert (record.state, seen.runtime_limit, seen.queue_runtime_limit) == ("timeout", 3600, 1)
    assert ("own time limit is 1 s" in said, "jobguard resume" in said) == (True, False)
