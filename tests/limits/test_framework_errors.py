"""Exceptions that mean "out of memory". Only PyTorch is installed, so the others are look-alikes."""

import sys
from types import SimpleNamespace

import pytest

from jobguard._process.ending.faults import classify
from tests.limits import jobs

TENSORFLOW = ("tensorflow.python.framework.errors_impl.ResourceExhaustedError", Exception)
RUNTIME = ("builtins.RuntimeError", RuntimeError)
NCCL = ("torch.distributed.DistBackendError", RuntimeError)
JAX_TEXT = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1024 bytes."


def look_alike(path, base, text):
    module, _, name = path.rpartition(".")
    return type(name, (base,), {"__module__": module})(text)


@pytest.mark.parametrize(
    ("path", "base", "text", "fault"),
    [
        (*TENSORFLOW, "OOM when allocating tensor with shape[8] on /job:localhost/device:GPU:0", "gpu"),
        (*TENSORFLOW, "OOM when allocating tensor with shape[8] on /job:localhost/device:CPU:0", "allocation"),
        (*TENSORFLOW, "data.tfrecord; Too many open files", None),
        ("jaxlib.xla_extension.XlaRuntimeError", RuntimeError, JAX_TEXT, "gpu"),
        ("jaxlib._jax.XlaRuntimeError", RuntimeError, JAX_TEXT, "gpu"),
        ("jax.errors.JaxRuntimeError", RuntimeError, JAX_TEXT, "gpu"),
        ("jax.errors.JaxRuntimeError", RuntimeError, "INVALID_ARGUMENT: bad shape", None),
        ("cupy.cuda.memory.OutOfMemoryError", MemoryError, "Out of memory allocating 1,024 bytes", "gpu"),
        ("cupy_backends.cuda.api.runtime.CUDARuntimeError", RuntimeError, "cudaErrorMemoryAllocation: no", "gpu"),
        ("cupy_backends.cuda.api.driver.CUDADriverError", RuntimeError, "CUDA_ERROR_OUT_OF_MEMORY: no", "gpu"),
        ("builtins.RuntimeError", RuntimeError, "CUDA error: out of memory", "gpu"),
        (*RUNTIME, "CUDA driver error: out of memory", "gpu"),
        (*RUNTIME, "CUDA driver error: invalid argument", None),
        (*RUNTIME, "Triton Error [CUDA]: out of memory", "gpu"),
        (*RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "gpu"),
        (*RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "allocation"),
        (*RUNTIME, "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", None),
        (*NCCL, "Last error:\nCuda failure 2 'out of memory'", "gpu"),
        (*NCCL, "Last error:\nCuda failure 'out of memory'", "gpu"),
        (*NCCL, "Last error:\nFailed to CUDA calloc 6291456 bytes", "gpu"),
        (*NCCL, "Last error:\nCuda failure 1 'invalid argument'", None),
        ("builtins.ValueError", ValueError, JAX_TEXT, "gpu"),
        ("builtins.ValueError", ValueError, "RESOURCE_EXHAUSTED: Quota exceeded", None),
        (*RUNTIME, "Resource exhausted: Failed to allocate request for 32.00MiB on device ordinal 0", "gpu"),
        ("grpc.RpcError", Exception, "RESOURCE_EXHAUSTED: over quota", None),
        ("myapp.OutOfMemoryError", Exception, "a cache is full", None),
    ],
)
def test_an_error_is_told_by_its_class_and_text(path, base, text, fault):
    assert classify(look_alike(path, base, text)) == fault


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (OSError(28, "No space left on device", "/root/.cache/torch_extensions/py311/lock"), "space"),
        (OSError(28, "No space left on device", "/torch_checkpoints/last.pt"), "space"),
        (OSError(28, "No space left on device", "/psm_1a2b3c4d"), "shared-memory"),
        (RuntimeError("unable to write to file </torch_71_2839_0>: No space left on device (28)"), "shared-memory"),
    ],
)
def test_only_a_segments_name_tells_of_shared_memory(error, fault):
    assert classify(error) == fault


def test_a_memory_error_ends_as_oom(start):
    end = start().run(jobs.allocate_too_much)

    assert end.ending == ("oom", "allocation")
    assert "in allocate_too_much" in end.evidence.stack


def test_pytorchs_errors_end_as_oom(start):
    pytest.importorskip("torch")
    worker = start(setup="import torch")

    assert worker.run(jobs.fail_as_cuda_does).ending == ("oom", "gpu")
    assert worker.run(jobs.make_a_vast_tensor).ending == ("oom", "allocation")


@pytest.mark.parametrize(("backends", "fault"), [(["cpu"], "allocation"), (["cpu", "cuda"], "gpu")])
def test_jax_with_no_accelerator_has_run_out_of_ram(monkeypatch, backends, fault):
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends=dict.fromkeys(backends)))

    assert classify(look_alike("jax.errors.JaxRuntimeError", RuntimeError, JAX_TEXT)) == fault
