"""The real command, on pipes or on a terminal."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

import pytest

from tests.support.processes import Program, clean_environment, run_to_end, script
from tests.support.waiting import PATIENCE, is_readable, until

JOBGUARD = script("jobguard")

# A shell command that says it is up, and then lasts until it is released or a bound is reached.
HOLD = "echo ready; for i in $(seq 3000); do [ -e go ] && break; sleep 0.05; done"


def python(code):
    return [sys.executable, "-c", code]


def unshared(*flags):
    """A prefix that starts a command in namespaces of its own."""
    prefix = ["unshare", "--map-root-user", *flags]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    pytest.skip(f"needs `{' '.join(prefix)}`")


class Cli:
    def __init__(self, folder, url=None):
        self.folder = folder
        self.env = {"JOBGUARD_REDIS_URL": url} if url else {}
        self._programs = []

    def __call__(self, *arguments, prefix=(), input=None, **env):
        if not prefix and input is None and "run" not in arguments:  # which relays a command's streams, as pipes
            return run_to_end([JOBGUARD, *arguments], cwd=self.folder, env={**self.env, **env})
        return subprocess.run(
            [str(word) for word in (*prefix, JOBGUARD, *arguments)],
            env=clean_environment(**{**self.env, **env}),
            cwd=self.folder,
            input=input or "",
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def start(self, *arguments, prefix=(), **env):
        log = self.folder / f"cli-{len(self._programs)}.log"
        self._programs.append(Program([*prefix, JOBGUARD, *arguments], log, cwd=self.folder, env={**self.env, **env}))
        return self._programs[-1]

    def release(self):
        (self.folder / "go").touch()

    @contextlib.contextmanager
    def on_terminal(self, *arguments, columns=80, rows=40, prefix=(), **env):
        ours, theirs = pty.openpty()
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        # A session's leader takes the first terminal that it opens as its own.
        shell = ["sh", "-c", 'unset COLUMNS LINES; exec "$@" <>"$0" >&0 2>&0', os.ttyname(theirs), *prefix]
        program = self.start(*arguments, prefix=shell, **{"TERM": "xterm", "NO_COLOR": "", **env})
        try:
            yield Screen(program, ours)
        finally:
            os.close(ours)
            os.close(theirs)

    def close(self):
        for program in self._programs:
            program.kill_all()
            print(f"--- {program.process.args}\n{program.log[-6000:]}")


class Screen:
    def __init__(self, program, descriptor):
        self.program, self._descriptor, self._seen = program, descriptor, b""

    @property
    def text(self):
        while is_readable(self._descriptor):
            self._seen += os.read(self._descriptor, 65536)
        return self._seen.decode(errors="replace").replace("\r\n", "\n")

    def shows(self, text):
        until(lambda: text in self.text, f"{text!r} on the terminal")

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def finish(self):
        until(lambda: self.text is not None and not self.program.running, "the command to end")
        return self.text


def is_one_line(result):
    return result.stdout == "" and result.stderr.startswith("jobguard: ") and result.stderr.count("\n") == 1
