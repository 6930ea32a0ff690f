"""One running server process, which never outlives the process that started it."""

import contextlib
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_KEEPER = Path(__file__).with_name("_keeper.py")


class Daemon:
    """Runs `command` in the folder of `log`. `orphan_signal` is what it gets if this process dies."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        env: Mapping[str, str] | None = None,
        user: pwd.struct_passwd | None = None,
        orphan_signal: int = signal.SIGKILL,
    ) -> None:
        self._name = Path(command[0]).name
        self._log = log
        environment = dict(os.environ if env is None else env)
        if user:
            environment["KEEPER_RUN_AS"] = f"{user.pw_uid}:{user.pw_gid}"
        with log.open("ab") as output:
            # A session of its own keeps Ctrl-C away, so that the server is still there during clean-up.
            self._keeper = subprocess.Popen(
                [sys.executable, "-IS", _KEEPER, str(os.getpid()), str(int(orphan_signal)), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=log.parent,
                env=environment,
                start_new_session=True,
            )
        assert self._keeper.stdout
        with self._keeper.stdout as pipe:
            announced = pipe.readline()
        if not announced:
            self._keeper.wait()
            raise RuntimeError(f"{self._name} could not be run.\n{self._log_tail()}")
        self.pid = int(announced)

    @property
    def running(self) -> bool:
        return self._keeper.poll() is None

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 30) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            if not self.running:
                raise RuntimeError(f"{self._name} exited before {what}.\n{self._log_tail()}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self._name}: {timeout:g} s passed before {what}.\n{self._log_tail()}")
            time.sleep(0.01)

    def stop(self, signum: int = signal.SIGTERM, timeout: float = 20) -> None:
        """Return when the whole tree is gone, killing it if `signum` hasn't worked after `timeout`."""
        self._send(signum)
        self._send(signal.SIGCONT)  # A test may have frozen it.
        if not self.wait(timeout):
            self.kill()

    def wait(self, timeout: float) -> bool:
        """Whether the whole tree was gone within `timeout`."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(timeout)
        return not self.running

    def kill(self) -> None:
        self._send(signal.SIGKILL)
        self._keeper.wait()

    def _send(self, signum: int) -> None:
        if self.running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def _log_tail(self) -> str:
        return self._log.read_text(errors="replace")[-3000:]
