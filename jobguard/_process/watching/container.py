"""The memory cgroup that the worker was started in, and those above it. This module only reads them."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from jobguard._process import inspection, linux

WORKER_LEAF = "jobguard-worker"
GUARDIAN_NAME = "jobguard"

_UNLIMITED = 2**60


@dataclass(frozen=True)
class Place:
    path: str
    mount: str
    version: int

    def upwards(self) -> list[str]:
        paths = [self.path]
        while paths[-1] != self.mount:
            paths.append(os.path.dirname(paths[-1]))
        return paths


@cache
def _mounts() -> list[list[str]]:
    return [line.split() for line in linux.read("/proc/self/mountinfo").splitlines() if " - cgroup" in line]


def locate() -> Place | None:
    """This process's memory cgroup, if its folder can be seen."""
    try:
        return _place_of(linux.read("/proc/self/cgroup"))
    except OSError:
        return None


@lru_cache(maxsize=1)
def _place_of(membership: str) -> Place | None:
    lines, mounts = [line.split(":", 2) for line in membership.splitlines()], _mounts()
    v1 = [path for _, controllers, path in lines if "memory" in controllers.split(",")]
    inside = next(iter(v1 or [path for number, _, path in lines if number == "0"]), None)
    if inside is None or ".." in inside:
        return None
    for mount in mounts:
        root, point, kind = mount[3].rstrip("/"), mount[4], mount[-3]
        fits = kind == "cgroup" and "memory" in mount[-1].split(",") if v1 else kind == "cgroup2"
        if fits and f"{inside}/".startswith(f"{root}/"):
            path = (point + inside[len(root) :]).rstrip("/").removesuffix(f"/{WORKER_LEAF}")
            return Place(path, point, 1 if v1 else 2) if os.path.isdir(path) else None
    return None


@dataclass(frozen=True)
class Ceiling:
    """The tightest memory limit above the worker."""

    path: str
    version: int
    limit: int
    kills_everything: bool
    """`memory.oom.group` is set, as Kubernetes sets it, so that reaching the limit kills the worker too."""

    def use(self) -> int | None:
        """Bytes that the kernel can't reclaim, and any that were freed lazily. Raw usage would count page cache."""
        try:
            stat = linux.counters(f"{self.path}/memory.stat")
            if self.version == 1:
                return stat["total_rss"] + stat.get("total_shmem", 0)
            kernel = sum(stat.get(name, 0) for name in ("kernel_stack", "pagetables", "slab_unreclaimable"))
            return stat["anon"] + stat["shmem"] + kernel
        except (OSError, KeyError, ValueError):
            return None

    def perhaps_freed(self) -> int:
        """A page that is freed lazily leaves the kernel's anonymous lists, and stays off them when it is reused."""
        prefix, anonymous = ("total_", "total_rss") if self.version == 1 else ("", "anon")
        try:
            stat = linux.counters(f"{self.path}/memory.stat")
            return (
                stat[anonymous] + stat[f"{prefix}shmem"] - stat[f"{prefix}active_anon"] - stat[f"{prefix}inactive_anon"]
            )
        except (OSError, KeyError, ValueError):
            return 0

    def lazily_freed(self, enough: int) -> int:
        """The true figure, or as much of it as is enough. It takes a look at every page.

        Pages that the kernel is taking back count too. They are still charged, but in no mapping that we can look at.
        """
        total = 0
        for pid in self._pids():
            if total > enough:
                break
            before, share, after = inspection.resident(pid), inspection.share(pid), inspection.resident(pid)
            if before and share and after:
                being_unmapped = min(before.anonymous, after.anonymous) - share.anonymous_in_full
                total += share.lazily_freed + max(0, being_unmapped)
            elif not after and inspection.is_exiting(pid):  # nothing tells with how much
                return enough + 1
        return total

    def _pids(self) -> Iterator[int]:
        for folder, _, _ in os.walk(self.path):
            with contextlib.suppress(OSError):
                yield from map(int, linux.read(f"{folder}/cgroup.procs").split())

    def can_swap(self) -> bool:
        with contextlib.suppress(OSError):
            if linux.read(f"{self.path}/memory.swap.max").strip() == "0":
                return False
        with contextlib.suppress(OSError):
            return len(linux.read("/proc/swaps").splitlines()) > 1
        return False

    def largest_guardian(self) -> int | None:
        """The guardian of the largest job below this limit. Each shows its job's size in its name."""
        sizes = {}
        for pid in self._pids():
            with contextlib.suppress(OSError, ValueError):
                name, _, size = linux.read(f"/proc/{pid}/comm").partition(":")
                if name == GUARDIAN_NAME:
                    sizes[pid] = int(size)
        return max(sizes, key=lambda pid: (sizes[pid], pid), default=None)


def show_size(size: int) -> None:
    linux.set_name(f"{GUARDIAN_NAME}:{min(size >> 20, 999_999)}")


def hide_size() -> None:
    linux.set_name(GUARDIAN_NAME)


def ceiling(place: Place | None) -> Ceiling | None:
    if place is None:
        return None
    file = "memory.limit_in_bytes" if place.version == 1 else "memory.max"
    found, grouped = [], False
    for path in place.upwards():
        with contextlib.suppress(OSError):
            grouped = grouped or linux.read(f"{path}/memory.oom.group").strip() == "1"
        with contextlib.suppress(OSError, ValueError):
            if (limit := int(linux.read(f"{path}/{file}"))) < _UNLIMITED:
                found.append(Ceiling(path, place.version, limit, grouped))
    # A container sees no cgroup above its own, but v1 tells it their tightest limit. Only the true root, above which
    # there is nothing, has a release_agent.
    if place.version == 1 and not os.path.exists(f"{place.mount}/release_agent"):
        with contextlib.suppress(OSError, KeyError, ValueError):
            if (limit := linux.counters(f"{place.mount}/memory.stat")["hierarchical_memory_limit"]) < _UNLIMITED:
                found.append(Ceiling(place.mount, 1, limit, kills_everything=False))
    return min(found, key=lambda one: one.limit, default=None)


class OomCounter:
    """The kernel's count of OOM kills: in the worker's cgroup if it can be read, or else on the host."""

    def __init__(self, place: Place | None) -> None:
        self.scope: str | None = None
        self._path = ""
        candidates = [("host", "/proc/vmstat")]
        if place:
            file = "memory.oom_control" if place.version == 1 else "memory.events"
            candidates.insert(0, ("container", f"{place.path}/{file}"))
        for scope, self._path in candidates:
            if self.read() is not None:
                self.scope = scope
                break

    def read(self) -> int | None:
        try:
            return int(linux.read(self._path).partition("\noom_kill ")[2].partition("\n")[0])
        except (OSError, ValueError):
            return None

    def claim(self, number: int) -> bool:
        """Take the kill with this number for our job. False if the job beside it has taken it."""
        prefix = f"jobguard-oom-{os.getuid()}-"
        try:
            folder = tempfile.gettempdir()
            for entry in os.scandir(folder):
                with contextlib.suppress(OSError):
                    if entry.name.startswith(prefix) and entry.stat().st_mtime < time.time() - 60:
                        os.unlink(entry.path)
            marker = f"{folder}/{prefix}{os.stat(self._path).st_ino}-{number}"
            os.close(os.open(marker, os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return False
        except OSError:  # nowhere to write: the kill stays as likely ours as it was
            pass
        return True
