"""A private PostgreSQL."""

import os
import pwd
import signal
import subprocess
from pathlib import Path
from typing import Any

from devtools.servers._daemon import Daemon
from devtools.servers._ports import HOST
from devtools.servers._programs import Unavailable, find_program
from devtools.servers._server import Server


class PostgresServer(Server):
    """An empty `database`, which `user` enters with no password. Under root it runs as nobody."""

    user = "postgres"
    database = "postgres"

    def __init__(self, directory: Path | str) -> None:
        super().__init__()
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._programs = find_program("initdb", package="postgresql", folders=debian).resolve().parent
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        # `directory` is usually inside one that only its owner may enter, as pytest's are.
        self._home = self._make_folder(None if self._account else directory, "postgres")
        if self._account:
            os.chown(self._home, self._account.pw_uid, self._account.pw_gid)
        self._data = self._home / "data"
        self._daemon: Daemon | None = None
        self.port = self._reserve_port()
        self.url = f"postgresql://{self.user}@{HOST}:{self.port}/{self.database}"

    def start(self) -> None:
        if self._daemon and self._daemon.running:
            return
        if not self._data.exists():
            self._initialise()
        settings = ["-h", HOST, "-p", str(self.port), "-c", "unix_socket_directories=", "-c", "fsync=off"]
        self._daemon = Daemon(
            [self._programs / "postgres", "-D", self._data, *settings],
            log=self._home / "log",
            user=self._account,
            orphan_signal=signal.SIGQUIT,
        )
        self._daemon.wait_until(self._is_ready, "it accepted connections")

    def stop(self) -> None:
        if self._daemon:
            self._daemon.stop(signal.SIGINT)  # SIGTERM would wait for every client to leave.

    def kill(self) -> None:
        if self._daemon:
            self._daemon.stop(signal.SIGQUIT)  # SIGKILL would leak its shared memory segments.

    def _initialise(self) -> None:
        identity: dict[str, Any] = {}
        if self._account:
            identity = {"user": self._account.pw_uid, "group": self._account.pw_gid, "extra_groups": []}
        options = ["--username", self.user, "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        try:
            result = subprocess.run(
                [self._programs / "initdb", "--pgdata", self._data, *options],
                cwd=self._home,
                capture_output=True,
                text=True,
                **identity,
            )
        except PermissionError as error:
            raise Unavailable(
                f"PostgreSQL won't run as root, and the user nobody can't reach {self._programs}. "
                "Install the system's postgresql package, or run as another user."
            ) from error
        if result.returncode != 0:
            raise RuntimeError(f"initdb failed.\n{result.stderr}")

    def _is_ready(self) -> bool:
        address = ["-h", HOST, "-p", str(self.port), "-U", self.user, "-d", self.database]
        return subprocess.run([self._programs / "pg_isready", "--quiet", *address]).returncode == 0
