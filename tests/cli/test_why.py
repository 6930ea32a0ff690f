import json
import re
import socket
import subprocess
import sys

import jobguard
from jobguard._present import excerpts
from tests.apps import jobs
from tests.cli.support import python

TRAINER = """
import os, sys, time, jobguard
print("warning: module cuda/11 is deprecated", file=sys.stderr)
shards = []
for step in range(1, 42):
    shards.append(b"x" * (1 << 20))
    jobguard.progress(step, total=100)
    print(f"step {step} done")
    time.sleep(0.01)
print("ERROR: shard 41 is corrupt")
os._exit(3)
"""


def run_wrapper():
    """Story 5's job: a wrapper script around the real work."""
    sys.exit(subprocess.run(["sh", "wrapper.sh"]).returncode)


def test_story_5_one_command_shows_why_a_batch_job_just_dies(full_rig, cli):
    rig = full_rig
    (rig.folder / "train.py").write_text(TRAINER)
    (rig.folder / "wrapper.sh").write_text(f"{sys.executable} train.py\n")
    rig.start_worker()
    job_id = rig.submit(jobs.call, f"{__name__}:run_wrapper", retry_on={"failed": 1}, max_memory="400MiB")
    rig.wait(job_id)

    result = cli("why", job_id)

    assert result.returncode == 0
    text = result.stdout
    assert "failed (exit-code)" in text.splitlines()[0]
    assert re.search(r"Last stdout\n(.*\n)*.*ERROR: shard 41 is corrupt\n", text)
    assert re.search(r"Last stderr\n.*cuda/11 is deprecated\n", text)
    assert re.search(r"Memory +peak [\d.]+ MiB of its 400 MiB limit", text)
    assert re.search(r"400 MiB .* limit\n", text)
    assert re.search(r"Free space +disk \d", text)
    assert "Both attempts died at the same step, 41." in text
    assert f"Both attempts ran on the same host, {socket.gethostname()}." in text
    assert "Next step: Read the end of both streams" in text
    with cli.on_terminal("why", job_id, columns=80, rows=24) as screen:
        visible = "\n".join(screen.finish().splitlines()[-23:])
    for part in ("failed (exit-code)", "same step", "shard 41 is corrupt", "deprecated", "disk"):
        assert part in visible


def test_a_crash_fits_the_terminal_and_is_given_to_programs(make_rig, cli):
    rig = make_rig("rq")
    rig.start_worker()
    job_id = rig.submit(jobs.segfault)
    record = rig.wait(job_id)

    with cli.on_terminal("why", job_id, columns=80, rows=24, NO_COLOR="1") as screen:
        lines = screen.finish().splitlines()
    data = json.loads(cli("why", job_id, "--json").stdout)

    assert len(lines) <= 22
    assert max(map(len, lines)) <= 80
    assert any("segfault" in line for line in lines[lines.index("Stack") :])
    assert "\x1b" not in "".join(lines)
    assert (data["state"], data["stack"]) == ("crashed", record.stack)
    assert "compiled code" in data["next_step"]
    assert {"label": "Ended", "text": "by SIGSEGV; the cause is certain"} in data["evidence"]


def test_a_jobs_text_cannot_act_on_the_terminal(cli, server):
    hostile = "\x1b]0;owned\x07\x1b[2J\x9b31m\x08\u202e[/oops][blink]:bomb:"
    code = f"""
import jobguard, time
print({hostile!r})
jobguard.progress({hostile!r}, total={hostile!r}, **{{{hostile!r}: {hostile!r}}})
time.sleep(150)
"""
    job = cli.start("run", "--id", "[bold]x", "--name", hostile, *python(code))
    job.logged("[blink]")
    jobguard.Client(server.url).cancel("[bold]x", by=hostile, reason=hostile)
    job.wait()

    for arguments in (
        ["why", "[bold]x"],
        ["why", "[bold]x", "--json"],
        ["ls"],
        ["logs", "[bold]x"],
        ["cancel", "[bold]x"],
    ):
        with cli.on_terminal(*arguments, columns=300) as screen:
            text = screen.finish()
        assert screen.program.wait() == 0
        assert "[/oops][blink]:bomb:" in text
        assert re.sub(r"\x1b\[(0|1|2|(1;)?3\d)m|\n", "", text).isprintable(), text
        assert "owned\x07" not in text


def test_the_chart_is_plain_where_the_locale_is(cli):
    cli("run", "--id", "hog", "--max-memory", "60MiB", *python("x = b'x' * (300 << 20); import time; time.sleep(150)"))

    text = cli("why", "hog", PYTHONIOENCODING="ascii").stdout

    assert re.search(r"60 MiB \|-+#+ limit", text), text
    assert "?" not in text


def test_the_stack_of_a_crash_ends_where_the_workers_begins(celery_rig):
    celery_rig.start_worker()
    record = celery_rig.wait(celery_rig.submit(jobs.segfault))

    shown = "\n".join(excerpts.stack_lines(record.stack, 1000))

    assert "in trace_task" in record.stack
    assert ("in segfault" in shown, "in trace_task" in shown) == (True, False)
