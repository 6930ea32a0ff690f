"""Messages between two of our processes: lines of JSON on a socket."""

from __future__ import annotations

import json
import select
import socket
import threading
from typing import Any

Message = dict[str, Any]


class Channel:
    """Sending never blocks, so a frozen peer can't hold up a guardian. What doesn't fit waits for `flush`."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.closed = False
        self._incoming = b""
        self._outgoing = b""
        self._sending = threading.RLock()

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        one, other = socket.socketpair()
        return cls(one), cls(other)

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.closed = True
        self.sock.close()

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def send(self, **message: Any) -> None:
        with self._sending:
            self._outgoing += json.dumps(message, default=vars).encode() + b"\n"
            self.flush()

    def flush(self) -> None:
        with self._sending:
            try:
                while self._outgoing:
                    sent = self.sock.send(self._outgoing, getattr(socket, "MSG_NOSIGNAL", 0))
                    self._outgoing = self._outgoing[sent:]
            except BlockingIOError:
                pass
            except OSError:  # the peer is gone, which receive() reports once its last words are read
                self._outgoing = b""

    def receive(self, timeout: float = 0) -> list[Message]:
        """The messages that have come, after waiting up to `timeout` seconds for any."""
        if self.closed:
            return []
        if timeout:
            poller = select.poll()  # select() fails in a worker with more than 1024 descriptors
            poller.register(self, select.POLLIN | (select.POLLOUT if self._outgoing else 0))
            poller.poll(timeout * 1000)
        self.flush()
        try:
            while chunk := self.sock.recv(65536):
                self._incoming += chunk
            self.closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.closed = True
        *lines, self._incoming = self._incoming.split(b"\n")
        return [json.loads(line) for line in lines]
