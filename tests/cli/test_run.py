import contextlib
import os
import re
import signal
import sys

import psutil
import pytest

from tests.cli.support import HOLD, is_one_line, python, unshared
from tests.support.nvml import StandIn
from tests.support.processes import Program
from tests.support.waiting import is_alive, until

COOPERATIVE = """
import jobguard, time
jobguard.should_stop()
print("ready")
for _ in range(15000):
    if jobguard.should_stop():
        print("checkpoint saved")
        break
    time.sleep(0.01)
"""


def test_a_command_that_succeeds_is_left_as_it_is(alone):
    result = alone("run", "sh", "-c", 'cat; echo "$0" >&2', "--max-memory", input="from stdin")

    assert (result.returncode, result.stdout, result.stderr) == (0, "from stdin", "--max-memory\n")


@pytest.mark.parametrize(
    ("flags", "script", "status", "ending"),
    [
        ([], "exit 7", 7, "failed (exit-code)"),
        ([], "ulimit -c 0; kill -SEGV $$", 139, "crashed (segfault)"),
        (["--max-runtime", "1"], HOLD, 143, "timeout (runtime)"),
        (
            ["--max-memory", "60MiB"],
            f"""{sys.executable} -c "x = b'x' * (300 << 20); import time; time.sleep(150)" | cat; exit 0""",
            137,
            "oom (limit)",
        ),
    ],
)
def test_a_bad_ending_is_explained_and_never_exits_with_0(alone, flags, script, status, ending):
    result = alone("run", *flags, "--", "sh", "-c", script)

    assert result.returncode == status
    assert ending in result.stderr
    assert "Next step: " in result.stderr
    assert result.stdout in ("", "ready\n")


def test_a_command_that_exits_with_0_when_its_time_is_up_exits_with_124(cli, client):
    job = cli.start("run", "--id", "script", "sh", "-c", f"trap 'exit 0' TERM; {HOLD}")
    job.logged("ready")

    client.set_limits("script", max_runtime=0.1)

    assert job.wait() == 124
    assert "timeout (runtime)" in job.log


def test_a_flag_beats_the_environment(alone):
    assert "max_runtime of 100 ms" in alone("run", "sleep", "150", JOBGUARD_MAX_RUNTIME="0.1").stderr
    assert alone("run", "--max-runtime", "none", "sleep", "0.3", JOBGUARD_MAX_RUNTIME="0.1").returncode == 0


def test_memory_limits_that_contradict_each_other_are_refused_only_from_one_place(alone):
    two_places = alone("run", "--max-memory", "4GiB", "true", JOBGUARD_SOFT_MAX_MEMORY="7GiB")
    one_place = alone("run", "--max-memory", "4GiB", "--soft-max-memory", "7GiB", "true")

    assert (two_places.returncode, one_place.returncode) == (0, 2)
    assert all("is not below max_memory" in result.stderr for result in (two_places, one_place))


def test_a_mistake_starts_nothing(alone):
    (alone.folder / "data").touch()
    mistakes = [(["no-such-program"], 127), (["./data"], 126), (["--max-memory", "8 bananas", "touch", "ran"], 2)]

    for arguments, status in mistakes:
        result = alone("run", *arguments)
        assert (result.returncode, is_one_line(result)) == (status, True), result
    assert not (alone.folder / "ran").exists()


def test_signals_are_passed_on_and_their_sender_is_named(alone):
    script = f"trap 'echo got USR1' USR1; trap 'echo got HUP; exit 9' HUP; {HOLD}"
    job = alone.start("run", "--retry-on", "aborted=3", "sh", "-c", script)
    job.logged("ready")

    job.signal(signal.SIGUSR1)
    job.logged("got USR1")
    job.signal(signal.SIGHUP)

    assert job.wait() == 9
    assert re.search(rf"stopped by a SIGHUP from .* \(pid {os.getpid()}, ", job.log)
    assert "again" not in job.log


ATTACHES_LATE = """
from pathlib import Path
from jobguard._cli import main
from jobguard._queues.command.relay import Relay
from tests.support.waiting import until

attach, pass_on = Relay.attach, Relay._pass_on
Relay.attach = lambda *args: until(Path("signalled").exists) and attach(*args)
Relay._pass_on = lambda *args: pass_on(*args) or Path("signalled").touch()
main()
"""


def test_a_signal_that_comes_just_as_the_command_starts_is_passed_on(tmp_path):
    script = f"trap 'exit 9' USR1; {HOLD}"
    job = Program([sys.executable, "-c", ATTACHES_LATE, "run", "sh", "-c", script], tmp_path / "log", cwd=tmp_path)
    with contextlib.ExitStack() as stack:
        stack.callback(job.kill_all)
        job.logged("ready")

        job.signal(signal.SIGUSR1)

        assert job.wait() == 9


def test_nohup_still_works(alone):
    job = alone.start("run", "sh", "-c", f"trap 'echo got USR2' USR2; {HOLD}", prefix=["nohup"])
    job.logged("ready")

    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR2)
    job.logged("got USR2")
    alone.release()

    assert job.wait() == 0


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", f"trap 'exit 0' TERM; {HOLD}"], 0), (python(COOPERATIVE), 143)],
    ids=["handles the signal", "asks should_stop"],
)
def test_only_a_command_that_saw_the_sigterm_may_answer_it_with_0(alone, command, status):
    job = alone.start("run", *command)
    job.logged("ready")

    job.signal(signal.SIGTERM)

    assert job.wait() == status


def test_on_a_terminal_input_arrives_and_ctrl_c_reaches_below_a_shell(alone):
    (alone.folder / "ask.py").write_text("import time\nprint('got', input())\ntime.sleep(150)")
    with alone.on_terminal("run", "--grace", "150", "bash", "-c", f"{sys.executable} ask.py; echo went on") as screen:
        screen.type("hello\n")
        screen.shows("got hello")
        screen.type("\x03")
        text = screen.finish()

    assert "KeyboardInterrupt" in text
    assert "SIGINT from the terminal" in text
    assert screen.program.wait() == -signal.SIGINT


def test_ctrl_z_suspends_the_command_and_a_second_ctrl_c_kills_it(alone):
    stubborn = "trap '' INT; echo $$ > pid; echo ready; exec sleep 150"
    shell = ["bash", "-mc", '"$@"; echo suspended; read; fg', "bash"]
    with alone.on_terminal("run", "--grace", "150", "sh", "-c", stubborn, prefix=shell) as screen:
        screen.shows("ready\n")
        command = psutil.Process(int((alone.folder / "pid").read_text()))
        screen.type("\x1a")
        screen.shows("suspended")
        until(lambda: command.status() == psutil.STATUS_STOPPED)
        screen.type("\n")
        until(lambda: command.status() != psutil.STATUS_STOPPED)
        screen.type("\x03")
        screen.shows("Ctrl-C again")
        screen.type("\x03")
        screen.shows("so it was killed")

    assert not is_alive(command.pid)


def test_a_reader_that_goes_away_ends_the_command(alone):
    result = alone("run", "--max-runtime", "50", "yes", prefix=["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-"])

    assert (result.returncode, result.stdout, result.stderr) == (141, "y\n", "")


def test_it_does_so_while_the_gpus_are_being_watched_too(alone):
    once_watched = 'until grep -qs jobguard-nvml $(sed "s|[0-9][0-9]*|/proc/&/comm|g" /proc/$PPID/task/$PPID/children)'
    command = "sh", "-c", f"{once_watched}; do sleep 0.05; done; exec yes"
    prefix = ["bash", "-o", "pipefail", "-c", '"$@" | head -1', "-"]

    result = alone("run", "--max-runtime", "30", *command, prefix=prefix, **StandIn(alone.folder).env)

    assert (result.returncode, result.stdout, result.stderr) == (141, "y\n", "")


def test_as_a_containers_first_process_it_reaps_orphans_and_hears_sigterm(alone):
    # The orphan's parent is no process of the job, as that of a health check isn't.
    entry = '(while [ ! -e orphan ]; do sleep 0.02; done; sleep 150 & echo orphaned) & exec "$@"'
    namespace = [*unshared("--pid", "--fork", "--mount-proc"), "sh", "-c", entry, "sh"]
    job = alone.start("run", "sh", "-c", HOLD, prefix=namespace)
    job.logged("ready")
    [first] = psutil.Process(job.pid).children()
    (alone.folder / "orphan").touch()

    def orphans():
        with contextlib.suppress(psutil.NoSuchProcess):  # the orphan's parent is on its way out
            return [child for child in first.children() if child.name() == "sleep"]

    [orphan] = until(orphans, "the orphan")

    orphan.kill()
    until(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
    first.terminate()

    assert job.wait() == 143
    assert "SIGTERM from a process outside this container" in job.log


@pytest.mark.parametrize("fixture", ["alone", "cli"])
def test_retries_are_bounded_and_the_hook_hears_the_end(request, fixture):
    command = request.getfixturevalue(fixture)
    (command.folder / "hooks.py").write_text("def ended(record): print('hook:', record.state, len(record.attempts))")

    result = command("run", "--retry-on", "failed=2", "--on-end", "hooks:ended", "sh", "-c", "echo epoch 4; exit 3")

    assert (result.returncode, result.stdout) == (3, "epoch 4\n" * 3 + "hook: failed 3\n")
    assert "All 3 attempts ended on the same line of stdout: epoch 4" in result.stderr


@pytest.mark.parametrize(
    ("hook", "why"),
    [
        ("hoks:ended", "No module named 'hoks'"),
        ("hooks:endde", "no attribute 'endde'"),
        ("hooks:sys", "not a function"),
    ],
)
def test_a_hook_that_cannot_be_loaded_is_refused_before_the_command_starts(alone, hook, why):
    (alone.folder / "hooks.py").write_text("import sys\nprint('imported')\ndef ended(record): pass")

    result = alone("run", "--on-end", hook, "echo", "ran")

    assert (result.returncode, result.stdout) == (2, "")
    assert why in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_signal_is_heard_while_the_hook_is_being_loaded(alone):
    (alone.folder / "hooks.py").write_text(
        "import os, time\n"
        "if not os.path.exists('loading'): open('loading', 'w'); time.sleep(300)\n"
        "def ended(record): print('hook:', record.state)"
    )
    job = alone.start("run", "--on-end", "hooks:ended", "sleep", "300")
    until((alone.folder / "loading").exists)

    job.signal(signal.SIGTERM)

    assert job.wait() == 143
    assert "hook: aborted" in job.log


def test_with_redis_it_is_recorded_without_its_arguments_and_can_be_cancelled(cli, client, server):
    job = cli.start("run", *python(COOPERATIVE), "--token=hunter2")
    job.logged("ready")
    job_id = re.search(r"This is job (\w+)\.", job.log)[1]
    twin = cli("run", "--id", job_id, "true")

    client.cancel(job_id, by="ops", reason="wrong dataset")

    assert job.wait() == 143
    assert "wrong dataset" in job.log
    assert (twin.returncode, is_one_line(twin)) == (2, True)
    record = client.get(job_id)
    assert (record.state, record.name) == ("killed-by-user", os.path.basename(sys.executable))
    assert "checkpoint saved" in record.output
    stored = server.client()
    assert "hunter2" not in str([stored.hgetall(key) for key in stored.keys("jobguard:v1:run:*")])


def test_an_id_that_was_cancelled_beforehand_never_starts(cli, client):
    client.cancel("early")

    result = cli("run", "--id", "early", "echo", "ran")

    assert (result.returncode, is_one_line(result)) == (143, True)
    assert "never started" in result.stderr


def test_when_it_is_killed_the_command_goes_too_and_the_record_ends(cli, client):
    job = cli.start("run", "--id", "orphan", "--retry-on", "aborted=1", "sh", "-c", HOLD)
    job.logged("ready")

    job.signal(signal.SIGKILL)

    assert client.wait("orphan", timeout=60).state == "aborted"
    until(lambda: not job.family(), "the tree to go")


def test_an_outage_at_the_end_costs_neither_the_status_nor_the_record(cli, client, server):
    job = cli.start("run", "--id", "late", "sh", "-c", HOLD, JOBGUARD_LOST_AFTER="3")
    job.logged("ready")
    server.stop()
    cli.release()

    assert job.wait() == 0
    server.start()
    assert client.wait("late", timeout=60).state == "succeeded"


def in_shell(alone, line, *words):
    return alone("run", *words, prefix=["bash", "-o", "pipefail", "-c", line, "-"])


def test_a_command_that_has_stopped_writing_outlives_its_reader(alone):
    script = "seq 5000; while [ ! -e gone ]; do sleep 0.05; done; sleep 1; echo finished >&2"

    result = in_shell(alone, '"$@" | { head -n 5000 >/dev/null; exec <&-; touch gone; }', "sh", "-c", script)

    assert (result.returncode, result.stderr) == (0, "finished\n")


def test_a_closed_stderr_is_harmless(alone):
    script = "echo 'warning: something harmless happened' >&2; sleep 1; echo done"

    result = in_shell(alone, '"$@" 2>&-', "--grace", "0.1", "sh", "-c", script)

    assert (result.returncode, result.stdout) == (0, "done\n")


def test_a_blocked_reader_does_not_keep_it_from_ending_at_its_limit(alone):
    line = 'mkfifo unread; exec 3<>unread; "$@" >unread'

    assert in_shell(alone, line, "--max-runtime", "1", "yes").returncode == 128 + signal.SIGTERM


def test_a_file_system_with_no_size_is_not_taken_for_full(alone):
    assert "failed (exit-code)" in in_shell(alone, 'cd /proc; "$@"', "false").stderr


def test_a_script_with_no_interpreter_line_runs_under_sh(alone):
    assert in_shell(alone, 'echo "echo ran" >bare; chmod +x bare; "$@"', "./bare").stdout == "ran\n"


SAVES_SLOWLY = """
import os, signal, sys, time

def save(*_):
    print("saving", flush=True)
    time.sleep(3)  # longer than a process gets that the command has left behind
    print("saved", flush=True)
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(150)
"""


@pytest.mark.parametrize("first", ["true;", "exec > >(cat);", "true |", "yes |"])
def test_a_scripts_command_has_the_grace_to_save(alone, first):
    (alone.folder / "train.py").write_text(SAVES_SLOWLY)
    job = alone.start("run", "--grace", "600", "bash", "-c", f"{first} {sys.executable} train.py; echo went on")
    job.logged("ready")

    job.signal(signal.SIGTERM)
    job.logged("saving")
    job.signal(signal.SIGTERM)

    assert job.wait() == 143
    assert ("saved" in job.log, "went on" in job.log.replace("echo went on", "")) == (True, False)


def test_so_has_one_in_a_subshell_that_reads_a_pipe_of_the_scripts(alone):
    (alone.folder / "train.py").write_text(SAVES_SLOWLY)
    script = f"exec 3< <(sleep 150); ({sys.executable} train.py <&3; true); true"
    job = alone.start("run", "--grace", "600", "bash", "-c", script)
    job.logged("ready")

    job.signal(signal.SIGTERM)

    assert (job.wait(), "saved" in job.log) == (143, True)


def test_a_pipelines_reader_stays_for_a_trainer_that_has_outlived_its_launcher(alone):
    (alone.folder / "train.py").write_text(SAVES_SLOWLY)
    (alone.folder / "launch.py").write_text(
        "import os, signal, subprocess, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: (trainer.terminate(), os._exit(0)))\n"
        "trainer = subprocess.Popen([sys.executable, 'train.py'])\n"
        "print('launched', flush=True); trainer.wait()"
    )
    job = alone.start("run", "--grace", "600", "bash", "-c", f"{sys.executable} launch.py | cat")
    job.logged("launched")
    job.logged("ready")

    job.signal(signal.SIGTERM)

    assert (job.wait(), "saved" in job.log) == (143, True)


def test_a_second_signal_does_not_cut_short_a_command_that_asks_should_stop(alone):
    saves = [
        "import os, signal",
        "signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))",
        COOPERATIVE,
        "time.sleep(150)",
    ]
    job = alone.start("run", "--grace", "600", *python("\n".join(saves)))
    job.logged("ready")
    job.signal(signal.SIGHUP)
    job.logged("checkpoint saved")

    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)

    job.wait()
    assert "stopped by itself" in job.log
