"""Loopback ports that stay ours while a server is down, so that it can come back on the same one."""

import itertools
import secrets
import socket

HOST = "127.0.0.1"

# Below the kernel's ephemeral range, so that no outgoing connection is given one of them meanwhile.
_PORTS = range(20000, 32000)
# Each in turn, since jobguard keeps a store for each address, and a test must not be given an earlier test's. The order
# is not from `random`: tests seed it, and parallel workers would all draw the same ports.
_candidates = itertools.cycle(secrets.SystemRandom().sample(_PORTS, len(_PORTS)))


class ReservedPort:
    """A free port that no other `ReservedPort`, in any process, gets until `release()`."""

    def __init__(self) -> None:
        # An abstract socket is a machine-wide lock that needs no file and ends with its process.
        for _ in range(1000):
            self.number = next(_candidates)
            self._claim = socket.socket(socket.AF_UNIX)
            try:
                self._claim.bind(f"\0jobguard-dev-port-{self.number}")
                with socket.socket() as probe:
                    probe.bind((HOST, self.number))
            except OSError:
                self._claim.close()
            else:
                return
        raise OSError(f"found no free port from {_PORTS.start} to {_PORTS.stop}")

    def release(self) -> None:
        self._claim.close()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
