"""Starting a console script as a fork of an interpreter that has done its imports already.

Importing Celery or RQ and jobguard takes most of a short test's time. So each test process keeps a server for each set
of modules, and the server's child becomes the program: a session of its own, with its arguments, environment, folder
and streams. The benchmarks, the drills, and tests with TEST_FRESH_INTERPRETERS=1 start a new interpreter instead.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading

MARK = "TEST_PROGRAM_MARK"
_NO_MARK = "-" * 32
# Any other variable may be one that the loader, the interpreter or an import has read by the time of the fork.
_READ_LATE = ("JOBGUARD_", "TEST_", "PYTEST_", "CUDA_")
_LIBRARIES = {
    "celery": ["celery.bin.celery", "celery.apps.worker", "celery.worker.consumer", "celery.concurrency.prefork"],
    "rq": ["rq.cli"],
    "jobguard": ["jobguard._cli", "rich.console", "jobguard._engine.attempt"],
}
# The adapter that a word of the command would import anyway. A stock worker gets none.
_ADAPTERS = {
    "jobguard.rq.GuardedWorker": "jobguard.rq",
    "tests.apps.celery_worker": "jobguard.celery",
    "tests.process.apps.celery_worker": "jobguard.celery",
}

is_enabled = False
_starting = threading.Lock()


def can_start(command, env, usual_env):
    folder, name = os.path.split(command[0])
    differing = {name for name, _ in env.items() ^ usual_env.items()}
    return (
        is_enabled
        and folder == os.path.dirname(sys.executable)
        and name in _LIBRARIES
        and not {"gevent", "eventlet"} & set(command)  # which patch modules before their import
        and all(name.startswith(_READ_LATE) for name in differing)
    )


@functools.cache
def _server(modules, env):
    """It exits when this process does, and the line closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, __file__, str(theirs.fileno()), *modules]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "start_new_session": True}
        return ours, subprocess.Popen(command, env={**dict(env), MARK: _NO_MARK}, pass_fds=[theirs.fileno()], **options)


class Forked:
    """As much of `subprocess.Popen` as the tests use. `streams` are the files for stdin, stdout and stderr."""

    def __init__(self, command, streams, *, env, cwd):
        self.args, self.returncode = command, None
        modules = _LIBRARIES[os.path.basename(command[0])] + [_ADAPTERS[word] for word in command if word in _ADAPTERS]
        early = frozenset(item for item in env.items() if not item[0].startswith(_READ_LATE))
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        request = json.dumps([command, env, str(cwd or os.getcwd())]).encode()
        with _starting, theirs:
            line, _ = _server(tuple(modules), early)
            socket.send_fds(line, [request], [theirs.fileno(), *(stream.fileno() for stream in streams)])
        self.pid = int(self._line.recv(64))
        self._reading = threading.Lock()

    def poll(self):
        with self._reading, contextlib.suppress(BlockingIOError):
            if self.returncode is None:
                self.returncode = int(self._line.recv(64, socket.MSG_DONTWAIT))
                self._line.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            poller = select.poll()
            poller.register(self._line, select.POLLIN)
            poller.poll(timeout and timeout * 1000)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, signum):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(line):
    """Returns only in a child, with the script that it is to run."""
    children = {}  # by pidfd: the pid, and the line on which its end is told
    while True:
        poller = select.poll()  # `line` has the number that it had in the test's process, which select() may refuse
        for descriptor in (line, *children):
            poller.register(descriptor, select.POLLIN)
        for ready, _ in poller.poll():
            if ready in children:
                pid, answers = children.pop(ready)
                os.close(ready)
                with answers, contextlib.suppress(BrokenPipeError):
                    answers.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                continue
            request, descriptors, _, _ = socket.recv_fds(line, 1 << 20, 4)
            if not request:
                os._exit(0)
            answers, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
            if pid := os.fork():
                children[os.pidfd_open(pid)] = pid, answers
                for stream in streams:
                    os.close(stream)
                continue
            line.close()
            for pidfd, (_, others) in children.items():
                os.close(pidfd)
                others.close()
            script = _become(*json.loads(request), streams)
            with answers:
                answers.send(b"%d" % os.getpid())
            return script


def _become(command, env, cwd, streams):
    os.setsid()
    os.chdir(cwd)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # /proc/PID/environ shows the memory that the interpreter was started with, so the mark has to be written there.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), env.get(MARK, _NO_MARK).encode(), len(_NO_MARK))
    os.environ.update(env)
    with open("/proc/self/comm", "w") as name:
        name.write(os.path.basename(command[0]))
    sys.argv[:], sys.path[0] = command, os.path.dirname(command[0])
    return command[0]


if __name__ == "__main__":
    sys.path[0] = os.path.dirname(sys.executable)
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()  # or each child would copy and search all of that at its first full collection, and again as it exits
    runpy.run_path(_serve(socket.socket(fileno=int(sys.argv[1]))), run_name="__main__")
