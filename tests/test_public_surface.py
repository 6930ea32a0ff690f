"""Every name here is kept for good. Add to these lists only on purpose, and never take from them."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import jobguard
from jobguard import aio
from jobguard._model import options, records

NAMES = {
    "jobguard": "Client ConfigError JobAborted JobCrashed JobNotFound JobOutOfMemory JobRecord JobTerminated "
    "JobTimedOut JobguardError State StopRequested StoreUnavailable cancel configure current_attempt get list_jobs "
    "progress raise_if_stopped should_stop wait list_workers drain undrain remember recall resume set_limits "
    "cancel_all logs history events tagged",
    "jobguard.aio": "events wait",
    "jobguard.celery": "GuardedTask GuardedTaskMixin",
    "jobguard.rq": "GuardedWorker GuardedWorkerMixin guard",
    "jobguard.lightning": "GuardCallback",
    "jobguard.transformers": "GuardCallback",
    "jobguard.testing": "FakeAttempt",
    "jobguard.web": "create_app",
}
SIGNATURES = {
    "cancel": "(job_id, *, reason=None, by=None, grace=None)",
    "get": "(job_id)",
    "wait": "(job_id, timeout=None)",
    "list_jobs": "(*, state=None, queue=None, name=None, since=None, limit=100, tag=None, host=None, after=None)",
    "cancel_all": "(*, tag=None, state=None, queue=None, name=None, host=None, reason=None, by=None, grace=None)",
    "logs": "(job_id, *, attempt=None, follow=False)",
    "history": "(job_id)",
    "events": "(*, job_id=None, tag=None)",
    "tagged": "(*tags)",
    "list_workers": "()",
    "drain": "(host, *, reason=None, now=False)",
    "undrain": "(host)",
    "resume": "(job_id, **options)",
    "set_limits": "(job_id, **limits)",
    "configure": "(url_or_client)",
    "Client": "(url_or_redis=None)",
    "progress": "(step, total=None, **info)",
    "remember": "(**values)",
    "recall": "(name, default=None)",
}
NOT_METHODS = {"configure", "Client", "progress", "remember", "recall", "tagged"}
FIELDS = {
    records.JobRecord: "id name queue state reason message forced unresponsive peak_memory output stack progress "
    "cancel attempts warnings hook created_at ended_at waiting remembered changes tags",
    records.Attempt: "number state reason message host started_at ended_at progress evidence gpus",
    records.Evidence: "certainty warnings forced exit_code signal sender cpu_time memory peak_memory memory_limit "
    "enforcement memory_curve processes gpu_memory peak_gpu_memory gpu_memory_limit gpu_memory_curve container_memory "
    "container_limit free_disk free_shm output stdout stderr stack free_memory runtime_limit queue_runtime_limit "
    "soft_memory_limit",
    records.Progress: "step total info",
    records.CancelRequest: "by reason host at",
    records.ProcessUse: "pid name memory",
    records.HookStatus: "status tries error",
    records.CurrentAttempt: "job_id number previous gpus",
    records.Stop: "state reason seconds_left",
    records.Change: "kind options by host at",
    records.WorkerRecord: "name host queues state jobs gpus memory version memory_reserved reason",
    records.GpuRecord: "number uuid memory used holders",
    records.Holder: "job_id share kept",
}


def bare(function):
    signature = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def test_the_public_modules():
    found = {f"jobguard.{module.name}" for module in pkgutil.iter_modules(jobguard.__path__) if module.name[0] != "_"}
    assert {"jobguard", *found} == set(NAMES)


@pytest.mark.parametrize("module", NAMES)
def test_the_names_of_each(module):
    pytest.importorskip(
        {"web": "flask"}.get(name := module.rpartition(".")[2], re.sub("testing|aio", "jobguard", name))
    )
    assert sorted(importlib.import_module(module).__all__) == sorted(NAMES[module].split())


def test_the_signatures():
    assert {name: bare(getattr(jobguard, name)) for name in SIGNATURES} == SIGNATURES
    assert {name: bare(getattr(aio, name)) for name in aio.__all__} == {name: SIGNATURES[name] for name in aio.__all__}
    methods = {name: bare(method) for name, method in vars(jobguard.Client).items() if name[0] != "_"}
    assert methods == {name: SIGNATURES[name] for name in SIGNATURES.keys() - NOT_METHODS}


def test_the_fields_options_and_states():
    assert {kind: " ".join(field.name for field in dataclasses.fields(kind)) for kind in FIELDS} == FIELDS
    assert " ".join(options.NAMES) == (
        "max_memory soft_max_memory max_gpu_memory max_runtime stall_timeout grace on_shutdown retry_on on_end "
        "start_method max_jobs_per_process needs_gpus needs_gpu_memory needs_memory grow_memory_to"
    )
    assert (
        " ".join(jobguard.State)
        == "queued running stopping succeeded failed crashed oom timeout killed-by-user aborted"
    )


def test_the_errors():
    endings = jobguard.JobCrashed, jobguard.JobOutOfMemory, jobguard.JobTimedOut, jobguard.JobAborted
    others = jobguard.ConfigError, jobguard.JobNotFound, jobguard.StoreUnavailable, jobguard.JobTerminated
    assert all(issubclass(error, jobguard.JobTerminated) for error in endings)
    assert all(issubclass(error, jobguard.JobguardError) for error in others)
    assert not issubclass(jobguard.JobOutOfMemory, MemoryError)
    assert jobguard.StopRequested.__bases__ == (BaseException,)
