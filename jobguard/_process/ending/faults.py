"""Telling from a job's exception that memory or space has run out. It runs in the job's process."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator

from jobguard._process.starting import runtimes

_GPU_IS_FULL = re.compile(
    r"CUDA out of memory"  # PyTorch's allocator
    r"|CUDA (driver )?error: out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|Triton Error \[CUDA\]: out of memory"
    r"|STATUS_ALLOC_FAILED"  # cuBLAS and its kin, and cuDNN before 9
    r"|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|Cuda failure (\d+ )?'out of memory'|Failed to CUDA (calloc|malloc)"  # NCCL
)
_GPU_HAS_FAILED = re.compile(
    r"CUDA (driver |unknown )?(error|initialization)|CUDA_ERROR_|cudaError|CUBLAS_STATUS_|CUDNN_STATUS_"
    r"|NCCL error|ncclUnhandled|No CUDA GPUs are available|uncorrectable (ECC|NVLink)"
)
_RAM_IS_FULL = re.compile("DefaultCPUAllocator|CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED")
# JAX raises this as a plain ValueError too. gRPC has the same status for a quota, so the words after it must fit.
_XLA_IS_FULL = re.compile(
    r"(RESOURCE_EXHAUSTED|Resource exhausted): "
    r"(Out of memory (while trying to allocate|allocating)|Failed to allocate request for)"
)
# PyTorch and multiprocessing quote the name of a segment, which has no folder.
_NAMES_SHARED_MEMORY = re.compile(r"/dev/shm|[<'\"]/(torch|psm)_\w+[>'\"]|shared memory")
_RUNTIME_ERROR, _VALUE_ERROR = ("builtins", "RuntimeError"), ("builtins", "ValueError")


def is_gpu_fault(text: str | None) -> bool:
    """Whether an exception's line blames a device or its driver, which another host may do better with."""
    return bool(text and _GPU_HAS_FAILED.search(text))


def follows_gpu_fault(error: BaseException | None) -> bool:
    """Whether it is one, or was raised while handling one, as a retry is. That is no verdict, but a reason for care."""
    for _ in range(10):
        if error is None:
            break
        with contextlib.suppress(Exception):  # an exception's own __str__ may raise
            if is_gpu_fault(f"{type(error).__name__}: {error}"):
                return True
        error = error.__context__ if error.__cause__ is None else error.__cause__
    return False


def free_space(path: str) -> int | None:
    try:
        stat = os.statvfs(path)
    except OSError:
        return None
    # A tmpfs with no size limit, or a read-only image, says 0 without being full.
    return None if not stat.f_blocks or stat.f_flag & os.ST_RDONLY else stat.f_bavail * stat.f_frsize


def causes(error: BaseException) -> Iterator[BaseException]:
    """Only explicit causes are followed: an error raised while handling another may be a plain bug."""
    cause: BaseException | None = error
    for _ in range(10):
        if cause is None:
            break
        yield cause
        cause = cause.__cause__


def classify(error: BaseException) -> str | None:
    for cause in causes(error):
        with contextlib.suppress(Exception):  # an exception's own __str__ may raise
            if fault := _fault(cause):
                return fault
    return None


def kinds_of(error_class: type) -> set[tuple[str, str]]:
    """The package and the name of a class and of its bases, so that no framework has to be imported."""
    return {(str(kind.__module__).partition(".")[0], kind.__name__) for kind in error_class.__mro__}


def of_allocator(kinds: set[tuple[str, str]], text: str) -> str | None:
    """What a framework's error says ran out: "gpu", "allocation", or "xla", whose text doesn't name the device."""
    if _RUNTIME_ERROR in kinds and _RAM_IS_FULL.search(text):
        return "allocation"
    if ("tensorflow", "ResourceExhaustedError") in kinds and ("OOM" in text or "allocat" in text):
        return "allocation" if "device:CPU" in text else "gpu"
    if {package for package, _ in kinds} & {"jax", "jaxlib"} and "RESOURCE_EXHAUSTED" in text:
        return "xla"
    if kinds & {_RUNTIME_ERROR, _VALUE_ERROR} and _XLA_IS_FULL.search(text):
        return "xla"
    if kinds & {("torch", "OutOfMemoryError"), ("cupy", "OutOfMemoryError")}:
        return "gpu"
    return "gpu" if _RUNTIME_ERROR in kinds and _GPU_IS_FULL.search(text) else None


def _fault(error: BaseException) -> str | None:
    text, runtime_error = str(error), isinstance(error, RuntimeError)
    fault = of_allocator(kinds_of(type(error)), text)
    if fault == "xla":
        return "allocation" if runtimes.jax_backends() == {"cpu"} else "gpu"
    if fault:
        return fault
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "allocation"
    if number in (errno.ENOSPC, errno.EDQUOT) or (runtime_error and "No space left on device" in text):
        return "shared-memory" if _NAMES_SHARED_MEMORY.search(text) else "space"
    if runtime_error and "DataLoader worker" in text and "Bus error" in text:
        return "shared-memory"
    return None
