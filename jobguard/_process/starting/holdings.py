"""What a worker's process holds that a fork would break: threads, connections, database handles and children.

A slot's guardian is a fork of the worker, and each job's process a fork of that. So it has to be cut at a moment when
the application holds none of these, or a job would wait for threads that aren't there, or read another's answer.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Set
from dataclasses import dataclass

import psutil

from jobguard._process import channel, inspection, linux, tree
from jobguard._process.starting import runtimes, telemetry

_redis_servers: set[int | str] = set()
_reconnects: Callable[[int, int], bool] = lambda descriptor, inode: False  # noqa: E731

_HARMLESS_THREADS = ("jobguard-", *telemetry.FORK_AWARE_THREADS)
_HARMLESS_NATIVE_THREADS = ("jemalloc",)
_NATIVE_POOLS = ("polars", "rayon", "tokio", "async-executor")
_POOL_FRAMES = {("concurrent.futures.thread", "_worker"), ("asyncio.base_events", "run_forever")}
_survivors: set[int] = set()  # native threads that are known to outlast a fork


@dataclass(frozen=True)
class Holdings:
    threads: frozenset[int]
    files: frozenset[tuple[int, int]]
    children: frozenset[int]
    needs_spawn: bool

    @classmethod
    def now(cls) -> Holdings:
        files = frozenset((descriptor, status.st_ino) for descriptor, status in linux.descriptors())
        children = frozenset(inspection.children(os.getpid()))
        return cls(frozenset(_thread_ids()), files, children, runtimes.must_spawn("auto"))


def note_redis_servers(servers: Set[int | str], reconnects: Callable[[int, int], bool]) -> None:
    """The ports and socket paths of the Redis servers that the worker uses.

    `reconnects` says whether the client with a descriptor and inode notices a fork and connects anew, as redis-py does.
    """
    global _reconnects
    _redis_servers.update(servers)
    _reconnects = reconnects


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


def _peer(descriptor: int) -> int | str | None:
    """The port or the path at the other end. None if the socket isn't connected."""
    with contextlib.suppress(OSError):
        return linux.peer(descriptor)
    return None


def sever_redis_connections() -> None:
    """In a new guardian: put a dead socket in the place of each of the worker's connections to Redis.

    A copy would keep a dead worker's blocking read alive, so that the broker handed the next job to nobody. And a
    client that cleans up after the fork would read from, or shut down, a connection that the worker is using.
    """
    if not _redis_servers:
        return
    dead, other_end = socket.socketpair()
    other_end.close()
    with dead:
        for descriptor, status in linux.descriptors():
            if descriptor > 2 and stat.S_ISSOCK(status.st_mode) and _peer(descriptor) in _redis_servers:
                os.dup2(dead.fileno(), descriptor, inheritable=False)


def _foreign_threads(is_queues: Callable[[threading.Thread], bool]) -> list[threading.Thread]:
    """The application's threads, but for those that it can do without in a fork, such as tqdm's monitor."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread()
        and not (thread.name.startswith(_HARMLESS_THREADS) or type(thread).__name__ == "TMonitor" or is_queues(thread))
    ]


def any_thread(is_queues: Callable[[threading.Thread], bool]) -> str | None:
    """One of the application's, in words. It may change the process's state, or hold a lock, at any moment."""
    return next((f"a thread ({thread.name})" for thread in _foreign_threads(is_queues)), None)


def exclusive(since: Holdings) -> str | None:
    """Something gained since then that only one process can have, in words. A fork shares it, and needn't take it."""
    for descriptor, status in linux.descriptors():
        if (descriptor, status.st_ino) in since.files:
            continue
        with contextlib.suppress(OSError):  # another thread has just closed it
            if stat.S_ISSOCK(status.st_mode) and linux.socket_option(descriptor, socket.SO_ACCEPTCONN):
                return "a listening socket"
            if stat.S_ISREG(status.st_mode) and _is_locked(descriptor):
                return f"a lock on {os.readlink(f'/dev/fd/{descriptor}')}"
    return None


def _is_locked(descriptor: int) -> bool:
    return bool(re.search(r"^lock:.* WRITE ", linux.read(f"/proc/self/fdinfo/{descriptor}"), re.MULTILINE))


def hazard(
    since: Holdings, is_queues: Callable[[threading.Thread], bool], brokers: Set[int] = frozenset()
) -> str | None:
    """Something that the process has gained since then and that a fork breaks, in words.

    `brokers` are the ports of servers whose connections are the queue's own, which makes new ones in a fork.
    """
    if not since.needs_spawn and runtimes.must_spawn("auto"):
        return "CUDA" if runtimes.cuda_is_initialised() else "the runtime of JAX or TensorFlow"
    for thread in _foreign_threads(is_queues):
        if thread.native_id not in since.threads:
            return f"a thread ({thread.name})"
    ours = {sock.fileno() for sock in list(channel.ours)}
    for descriptor, status in linux.descriptors():
        is_new = (descriptor, status.st_ino) not in since.files and descriptor not in ours
        if is_new and (found := _handle(descriptor, status, brokers)):
            return found
    for pid in set(inspection.children(os.getpid())) - since.children:
        if tree.is_alive(pid) and not tree.is_tracker(pid) and not _is_our_helper(pid):
            return f"a child process ({inspection.describe(pid)})"
    return native_thread(since.threads)


def _is_our_helper(pid: int) -> bool:
    """A guardian takes its name a moment after its fork."""
    for _ in range(20):
        with contextlib.suppress(OSError):
            if linux.name(pid).startswith("jobguard") or "/jobguard/_" in linux.read(f"/proc/{pid}/cmdline"):
                return True
        if not tree.is_alive(pid):
            return True
        time.sleep(0.005)
    return False


def _handle(descriptor: int, status: os.stat_result, brokers: Set[int]) -> str | None:
    with contextlib.suppress(OSError):  # another thread has just closed it
        if stat.S_ISSOCK(status.st_mode):
            return _as_connection(descriptor, brokers)
        if _is_event_loop(descriptor):  # a fork would share with it the list of what it waits for
            return "an event loop"
        # Databases open their files to read and write. Logs only append, and weights are only read.
        if stat.S_ISREG(status.st_mode) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
            path = os.readlink(f"/dev/fd/{descriptor}")
            shared = ("/memfd:", "/dev/", os.path.realpath(os.environ.get("PROMETHEUS_MULTIPROC_DIR") or "/dev") + "/")
            return None if path.startswith(shared) or _is_locked(descriptor) else f"an open database or file ({path})"
    return None


def _as_connection(descriptor: int, brokers: Set[int]) -> str | None:
    is_stream = linux.socket_option(descriptor, socket.SO_TYPE) == socket.SOCK_STREAM
    if not is_stream or not (peer := _peer(descriptor)) or peer in brokers:
        return None
    if peer in _redis_servers and _reconnects(descriptor, os.fstat(descriptor).st_ino):
        return None
    return f"an open connection (to {f'port {peer}' if isinstance(peer, int) else peer})"


def connection(brokers: Set[int]) -> str | None:
    """Any connection of the application's, in words. The standard streams, sockets under systemd, don't count."""
    opened = dict(linux.descriptors())
    standard = {status.st_ino for descriptor, status in opened.items() if descriptor <= 2}
    for descriptor, status in opened.items():
        with contextlib.suppress(OSError):  # another thread has just closed it
            is_candidate = stat.S_ISSOCK(status.st_mode) and status.st_ino not in standard
            if is_candidate and (found := _as_connection(descriptor, brokers)):
                return found
    return None


def _is_event_loop(descriptor: int) -> bool:
    """asyncio's and libuv's wait on a socket pair or an eventfd, to be woken by. kombu's own pollers have neither."""
    watched = map(int, re.findall(r"^tfd: +(\d+)", linux.read(f"/proc/self/fdinfo/{descriptor}"), re.MULTILINE))
    return any(_peer(one) == "" or os.readlink(f"/dev/fd/{one}") == "anon_inode:[eventfd]" for one in watched)


def _native_threads() -> dict[int, str]:
    names = {}
    for thread_id in _thread_ids() - {thread.native_id for thread in threading.enumerate()} - {os.getpid()}:
        with contextlib.suppress(OSError):  # it has just ended
            names[thread_id] = linux.name(thread_id)
    return {thread_id: name for thread_id, name in names.items() if not name.startswith(_HARMLESS_NATIVE_THREADS)}


def native_thread(known: Set[int] = frozenset()) -> str | None:
    """A library's thread that a fork would lack, in words.

    OpenMP and OpenBLAS end their threads before a fork, and start them again on demand. Only a fork shows which.
    """

    def gained() -> dict[int, str]:
        return {thread_id: name for thread_id, name in _native_threads().items() if thread_id not in known}

    found = gained()
    if found and not _survivors & found.keys():
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)
        deadline = time.monotonic() + 0.25  # a thread is still listed for a moment after it has been joined
        while (found := gained()) and time.monotonic() < deadline:
            time.sleep(0.005)
        _survivors.update(found)
    return f"a library's thread ({next(iter(found.values()))})" if found else None


def thread_pool(is_queues: Callable[[threading.Thread], bool]) -> str | None:
    """A thread that waits for work from others, who would wait for ever in a fork."""
    frames = sys._current_frames()
    for thread in _foreign_threads(is_queues):
        frame = frames.get(thread.ident or 0)
        while frame:
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _POOL_FRAMES:
                return f"a thread ({thread.name})"
            frame = frame.f_back
    pools = (f"a library's thread ({name})" for name in _native_threads().values() if name.startswith(_NATIVE_POOLS))
    return next(pools, None)


def serves_from_memory(is_queues: Callable[[threading.Thread], bool], since: Holdings | None = None) -> bool:
    """Whether a thread of this process answers on a socket, as a metrics server does with the process's counters.

    A pool's process passes what it held at its birth, since those sockets are served by the worker's main process.
    """
    if not _foreign_threads(is_queues):
        return False
    for descriptor, status in linux.descriptors():
        is_inherited = since and (descriptor, status.st_ino) in since.files
        with contextlib.suppress(OSError):  # another thread has just closed it
            is_own_socket = stat.S_ISSOCK(status.st_mode) and not is_inherited
            if is_own_socket and linux.socket_option(descriptor, socket.SO_ACCEPTCONN):
                return True
    return False
