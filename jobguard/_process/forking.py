"""What a fork breaks in the libraries that workers load, and the cure for each. Nothing here imports them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from jobguard._model.errors import ConfigError
from jobguard._process import linux

_OMP_PAUSE_SOFT = 1
_parents_own: list[object] = []  # kept from the collector, whose finalizers would close the worker's things


@lru_cache(maxsize=1)
def _libraries(modules_loaded: int) -> tuple[str, ...]:
    """The loaded copies of libgomp and libcuda. Imports load them, so the argument dates the answer."""
    try:
        maps = linux.read("/proc/self/maps")
    except OSError:
        return ()
    return tuple(set(re.findall(r"/\S*/lib(?:gomp|cuda\.so)[^/\s]*", maps)))


def _loaded(name: str) -> list[ctypes.CDLL]:
    found = []
    for path in _libraries(len(sys.modules)):
        if os.path.basename(path).startswith(name):
            with contextlib.suppress(OSError):
                found.append(ctypes.CDLL(path, mode=os.RTLD_NOLOAD))
    return found


def cuda_is_initialised() -> bool:
    """Even `torch.cuda.is_available()` initialises the driver, which torch's own flag doesn't show."""
    with contextlib.suppress(KeyError, AttributeError):
        if sys.modules["torch"].cuda.is_initialized():
            return True
    # Before cuInit every driver call fails, with CUDA_ERROR_NOT_INITIALIZED.
    return any(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0 for cuda in _loaded("libcuda.so"))


def _has_threaded_runtime() -> bool:
    jax, tensorflow = (
        sys.modules.get("jax._src.xla_bridge"),
        sys.modules.get("tensorflow.python.eager.context"),
    )
    return bool(getattr(jax, "_backends", None) or getattr(getattr(tensorflow, "_context", None), "_initialized", 0))


def must_spawn(start_method: str) -> bool:
    if start_method == "auto":
        return cuda_is_initialised() or _has_threaded_runtime()
    if start_method == "fork" and cuda_is_initialised():
        raise ConfigError(
            "start_method=\"fork\" can't be used: the worker has initialised CUDA, which doesn't survive a "
            'fork. Use start_method="auto" or "spawn", or move CUDA calls, torch.cuda.is_available() among '
            "them, from import time into the job."
        )
    return start_method == "spawn"


def openmp_is_loaded() -> bool:
    return bool(_loaded("libgomp"))


def before_fork() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]  # or the job would print it again
    # After one parallel operation libgomp waits, in a forked child, for threads that aren't there.
    for openmp in _loaded("libgomp"):
        with contextlib.suppress(AttributeError):
            openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def after_fork(*, keep_seeds: bool) -> None:
    """Run in the job's process. A cure that fails, as a library changes, leaves the job no worse off."""
    cures: list[tuple[str, Callable[[Any], None]]] = [
        ("multiprocessing.process", _become_main_process),
        ("multiprocessing.util", _run_multiprocessing_hooks),
        ("multiprocessing.forkserver", lambda module: module._forkserver.__init__()),
        ("concurrent.futures.thread", lambda module: module._threads_queues.clear()),
        ("django.db", _leave_django_connections),
        ("numpy.random", lambda module: _reseed_numpy(module, keep_seeds)),
        ("torch", lambda module: _reseed_torch(module, keep_seeds)),
    ]
    for name, cure in cures:
        if name in sys.modules:
            with contextlib.suppress(Exception):
                cure(sys.modules[name])


def _become_main_process(process: Any) -> None:
    # A pool's process is a daemon, and so may have no children.
    name = process._current_process.name
    process._current_process = process._MainProcess()
    process._current_process.name = name
    process._parent_process = None
    process._children = set()


def _run_multiprocessing_hooks(util: Any) -> None:
    # kombu drops its pooled connections through these hooks.
    util._finalizer_registry.clear()
    util._run_after_forkers()


def _leave_django_connections(db: Any) -> None:
    """Forget the worker's connections without closing them, which would end them for the worker too."""
    for wrapper in db.connections.all(initialized_only=True):
        if wrapper.vendor == "sqlite" and wrapper.is_in_memory_db():
            continue
        pools = getattr(wrapper, "_connection_pools", {})
        _parents_own.extend([wrapper.connection, *pools.values()])
        pools.clear()
        wrapper.connection = None
        wrapper.in_atomic_block = wrapper.needs_rollback = False
        wrapper.savepoint_ids, wrapper.atomic_blocks, wrapper.run_on_commit = [], [], []


def _reseed_numpy(random: Any, keep_seeds: bool) -> None:
    seeded_from_entropy = random.get_state()[1][0] == 0x80000000
    if seeded_from_entropy or not keep_seeds:
        random.seed()


def _reseed_torch(torch: Any, keep_seeds: bool) -> None:
    seeded_by_hand = torch.default_generator.initial_seed() < 2**32
    if not (seeded_by_hand and keep_seeds):
        torch.default_generator.seed()
