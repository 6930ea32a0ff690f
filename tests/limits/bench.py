"""The test's side of `worker.py`, which is a process apart so that it can have its own cgroup or namespace."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from jobguard._model.records import evidence_from
from tests.limits.jobs import PAUSE, publish
from tests.support import waiting
from tests.support.processes import Program


def until(condition, what=None):
    return waiting.until(lambda: condition() or time.sleep(PAUSE), what)


class Worker(Program):
    def __init__(self, folder, *, container=None, prefix=(), setup="", env=None):
        """`setup` is Python that the worker runs first."""
        self.folder, self.container, self._submitted = folder, container, 0
        command = [
            *(container.prefix if container else ()),
            *prefix,
            sys.executable,
            "-m",
            "tests.limits.worker",
            setup,
        ]
        super().__init__(command, folder / "log", cwd=folder, env=env)

    def submit(self, work, *args, declares=None, **limits):
        """`work` is a function or a shell command. `declares` are limits that the job announces once it runs."""
        order = {"args": args, "limits": limits, "declares": declares, "command": None}
        if callable(work):
            order["name"] = f"{work.__module__}:{work.__name__}"
        else:
            order["command"] = ["sh", "-c", work]
        publish(self.folder / f"{self._submitted}.order", order)
        self._submitted += 1
        return Job(self, self._submitted - 1)

    def run(self, work, *args, **limits):
        return self.submit(work, *args, **limits).wait()

    def heard(self, name):
        """What has been passed to `jobs.publish` under this name, once it has."""
        path = self.folder / name

        def found():
            assert self.running or path.exists(), f"the worker has died:\n{self.log}"
            return path.exists()

        until(found, f"{name} in {self.folder}")
        return json.loads(path.read_text())

    def release(self, name="go"):
        (self.folder / name).touch()


class Job:
    def __init__(self, worker, number):
        self._worker, self._number = worker, number

    @property
    def ended(self):
        return (self._worker.folder / f"{self._number}.report").exists()

    def wait(self):
        report = self._worker.heard(f"{self._number}.report")
        ending = report["state"], report["reason"]
        return SimpleNamespace(**{**report, "ending": ending, "evidence": evidence_from(report["evidence"])})

    def shows(self, condition):
        """The evidence of the running job, once it meets the condition."""
        path = self._worker.folder / f"{self._number}.news"

        def met():
            assert not self.ended, self.wait().message
            evidence = path.exists() and evidence_from(json.loads(path.read_text())["evidence"])
            return evidence and condition(evidence) and evidence

        return until(met, "the evidence to change")

    def let_hog_go_once_seen(self):
        self.shows(lambda evidence: any("hog.py" in process.name for process in evidence.processes))
        self._worker.release("seen")
        return self

    def sampled_again(self):
        """Wait for evidence that is newer than this call."""
        for _ in range(2):
            curve = self.shows(lambda evidence: evidence.memory_curve).memory_curve
            self.shows(lambda evidence, curve=curve: evidence.memory_curve != curve)


def unshare(*flags):
    """A prefix for a command that gets namespaces of its own. Skips the test where that is not allowed."""
    prefix = ["unshare", *flags]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs the right to make namespaces")
    return prefix
