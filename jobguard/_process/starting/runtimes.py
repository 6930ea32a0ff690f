"""CUDA, OpenMP, JAX and TensorFlow: whether one has started, so that a job has to be spawned rather than forked.

Nothing here imports them. Importing this module has every fork of the process end OpenMP's idle threads first.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import sys
from functools import lru_cache

from jobguard._model.errors import ConfigError
from jobguard._process import inspection, linux

ALWAYS_FORK = "always-fork"
"""A start method for work of our own, which touches no GPU and can't be pickled."""

_OMP_PAUSE_SOFT = 1
_PROBE_SECONDS = 0.5
_cuda_before_a_fork = False


def _openmp_paths(process: int | str) -> set[str]:
    try:
        return set(re.findall(r"/\S*/libgomp[^/\s]*", linux.read(f"/proc/{process}/maps")))
    except OSError:
        return set()


@lru_cache(maxsize=1)
def _openmp_copies(modules_loaded: int) -> tuple[ctypes.CDLL, ...]:
    """Each wheel brings its own libgomp. Imports load them, so the argument dates the answer."""
    return tuple(filter(None, map(_if_loaded, _openmp_paths("self"))))


def _if_loaded(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except (AttributeError, OSError):
        return None


def pause_openmp() -> None:
    """After one parallel operation libgomp waits, in a forked child, for threads that aren't there.

    So they are ended before the fork. In such a child this call itself waits for them, for ever.
    """
    for openmp in _openmp_copies(len(sys.modules)):
        with contextlib.suppress(AttributeError):
            openmp.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _openmp_came_through_a_fork() -> bool:
    """True in a stock RQ worker's work horse, if the worker had loaded torch but not jobguard."""
    identity = inspection.identity(os.getpid())
    return bool(identity and identity.forked and _openmp_paths("self") & _openmp_paths(os.getppid()))


_pausing_may_hang = _openmp_came_through_a_fork()


def _openmp_hangs_after_fork() -> bool:
    """libgomp can't be asked, so a child tries. One that is merely slow costs the job no more than a spawn."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, _PROBE_SECONDS)
        pause_openmp()
    finally:
        os._exit(0)


def _before_any_fork() -> None:
    """The queue forks first, for a pool's process or a work horse, and afterwards it is too late."""
    global _cuda_before_a_fork
    _cuda_before_a_fork = cuda_is_initialised()
    if not _pausing_may_hang:
        pause_openmp()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_any_fork)


def cuda_is_initialised() -> bool:
    """Here or in a process that this one was forked from. In the child the driver and torch both deny it."""
    if _cuda_before_a_fork:
        return True
    with contextlib.suppress(KeyError, AttributeError):
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized() or cuda._is_in_bad_fork():
            return True
    # Even `torch.cuda.is_available()` initialises the driver, which torch's own flag doesn't show.
    # Before cuInit every driver call fails, with CUDA_ERROR_NOT_INITIALIZED.
    count_devices = getattr(_if_loaded("libcuda.so.1"), "cuDeviceGetCount", None)
    return count_devices is not None and count_devices(ctypes.byref(ctypes.c_int())) == 0


def jax_backends() -> set[str]:
    """Those that JAX has started in this process, such as "cpu" and "cuda"."""
    return set(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None) or ())


def _has_threaded_runtime() -> bool:
    tensorflow = sys.modules.get("tensorflow.python.eager.context")
    return bool(jax_backends() or getattr(getattr(tensorflow, "_context", None), "_initialized", 0))


def must_spawn(start_method: str) -> bool:
    if start_method == "auto":
        return cuda_is_initialised() or _has_threaded_runtime() or (_pausing_may_hang and _openmp_hangs_after_fork())
    if start_method == "fork" and cuda_is_initialised():
        raise ConfigError(
            "start_method=\"fork\" can't be used: the worker has initialised CUDA, which doesn't survive a "
            'fork. Use start_method="auto" or "spawn", or move CUDA calls, torch.cuda.is_available() among '
            "them, from import time into the job."
        )
    return start_method == "spawn"


def openmp_is_loaded() -> bool:
    return bool(_openmp_copies(len(sys.modules)))
