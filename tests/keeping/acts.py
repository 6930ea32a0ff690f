"""Jobs that remember things. `jobs.call` runs them by their path."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import jobguard
from tests.apps import jobs


def _number():
    return jobguard.current_attempt().number


def seen(label):
    jobs.note("ran", label)
    jobs.note("seen", {"attempt": _number(), "step": jobguard.recall("step"), "host": os.environ.get("JOBGUARD_HOST")})


def count_on(*endings):
    """Each attempt takes one step, and then does the act of `jobs` that is next. The last returns its step."""
    step = jobguard.recall("step", 0) + 1
    jobguard.remember(step=step)
    if step <= len(endings):
        getattr(jobs, endings[step - 1])()
    return step


def replace_with_declared(*endings):
    if count_on(*endings) == len(endings) + 1:
        task = sys.modules["celery"].current_task
        replacement = task.app.tasks["declared"].si("call", "tests.keeping.acts:count_on", *["segfault"] * 3)
        task.replace(replacement.set(queue="later"))


def ask_queue_for_retry():
    if "rq" in sys.modules and sys.modules["rq"].get_current_job():
        jobguard.remember(step=_number())
        return sys.modules["rq"].Retry(max=2) if _number() < 3 else jobguard.recall("first")
    if _number() < 3:
        raise sys.modules["celery"].current_task.retry(countdown=0)
    return jobguard.recall("first")


def remember_and_ask_for_retry():
    if _number() == 1:
        jobguard.remember(first="kept")
    return ask_queue_for_retry()


def _remember_often(name):
    for count in range(50):
        jobguard.remember(**{name: count})


def remember_from_everywhere():
    forked = [multiprocessing.get_context("fork").Process(target=_remember_often, args=(f"fork{n}",)) for n in (0, 1)]
    for process in forked:
        process.start()
    code = "import jobguard; jobguard.remember(command=jobguard.recall('root') + 1)"
    jobguard.remember(root=1)
    subprocess.run([sys.executable, "-c", code], check=True)
    for process in forked:
        process.join()
    return jobguard.recall("command")


def remember_when_told(*names):
    """The first attempt remembers each name once its file is there, and never heeds a stop."""
    if _number() > 1:
        jobguard.remember(owner="later")
        seen("later")
        jobs._wait_for("later-may-go")
        return jobguard.recall(names[-1])
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    jobs.started()
    for name in names:
        jobs._wait_for(name)
        jobguard.remember(**{name: True}, owner="first")
        jobs.note("remembered", name)
    jobs._wait_for("crash")
    return jobs.segfault()


def report_only_once():
    if _number() == 1:
        jobguard.progress(40, checkpoint="step-40.pt")
    if _number() < 3:
        jobs.segfault()
    previous = jobguard.current_attempt().previous
    return [previous.number, previous.progress.step, previous.progress.info["checkpoint"]]


def train(label):
    """The manual's recipe. It goes on until the file of its label is there."""
    jobguard.should_stop()  # before the test hears of it, or a stop could interrupt it rather than ask
    seen(label)
    jobs._wait_for(label, jobguard.should_stop)
    if stop := jobguard.current_attempt().stop:
        jobs.note("stop", [stop.state, stop.reason, stop.seconds_left])
        jobguard.remember(step=_number())
        jobguard.raise_if_stopped()
    return jobguard.recall("step")


def train_with_own_handler(way_out):
    """As many trainers do, it leaves at once on a SIGTERM. A later attempt has nothing left to do."""

    class Left(Exception):
        pass

    def leave(*_):
        raise Left

    try:
        signal.signal(signal.SIGTERM, leave)
        jobs.started()
        jobs._wait_for("go", lambda: _number() > 1)
    except Left:
        jobs.note("leaving")
        return {"return": str, "sys.exit": sys.exit, "os._exit": os._exit}[way_out](0)
    return "whole"


def fail_until_mended(secret):
    seen(secret)
    jobguard.remember(step=_number())
    if not os.path.exists("mended"):
        raise ValueError("not mended yet")
    jobs._wait_for("go")
    return [secret, _number(), jobguard.current_attempt().previous.state]


def use(mebibytes, after=None):
    jobs.started()
    if after:
        jobs._wait_for(after)
    kept = [b"x" * (4 * jobs.MIB) for _ in range(mebibytes // 4)]
    jobs.note("full")
    jobs._wait_for("go")
    return len(kept)


def watch_the_clock(until_more_than):
    """Returns once `time_left` shows that the job has been given more."""
    attempt = jobguard.current_attempt()
    jobs.note("left", attempt.time_left)
    jobs._wait_for("never", lambda: (attempt.time_left or 0) > until_more_than)
    return attempt.time_left


def outlast(seconds):
    began = time.monotonic()
    jobs.started()
    jobs._wait_for("never", lambda: time.monotonic() - began > seconds)
    return "outlasted"


def stop_slowly():
    jobs.cooperate()
    jobs._wait_for("never", lambda: jobguard.current_attempt().stop.seconds_left > 500)
    jobs.note("grace")
    jobs._wait_for("go")


def fill_scratch(then):
    folder = jobguard.current_attempt().scratch
    code = "import jobguard; (jobguard.current_attempt().scratch / 'shard').mkdir(0o500)"
    subprocess.run([sys.executable, "-c", code], check=True)
    jobs.note("scratch", [str(folder), [path.name for path in folder.iterdir()]])
    return getattr(jobs, then)()


def chunk(number):
    """Celery's usual way to go on: a retry with other arguments."""
    jobs.note("chunk", number)
    if number == 0:
        jobs._wait_for("next")
        raise sys.modules["celery"].current_task.retry(args=["call", f"{__name__}:chunk", 1], countdown=0)


def fail_then_hold():
    return jobs.fail() if _number() == 1 else jobs.hold()


def hold_after_failure(job, connection, *failure):
    helper = multiprocessing.get_context("fork").Process(target=jobs.hold, args=["never"])
    helper.start()
    jobs._wait_for("started.notes")
    helper.terminate()  # the horse may ignore a SIGTERM by now, but its forks must not
    helper.join()
    jobs.note("failing", os.getpid())
    jobs._wait_for("failed")


def note_recalled(job, connection, *failure):
    jobs.note("recalled", jobguard.recall("step"))


def pass_soft_limit():
    jobguard.should_stop()
    kept = b"x" * (70 << 20)
    jobs._wait_for("go")
    return len(kept)


if os.environ.get("HOLD_IN_PRERUN"):
    sys.modules["celery.signals"].task_prerun.connect(lambda **_: jobs.hold("prerun"), weak=False)
