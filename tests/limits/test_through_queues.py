"""Deaths for memory under real Celery and RQ workers."""

import re

import pytest

from tests.apps import jobs as app_jobs
from tests.limits import jobs
from tests.limits.jobs import MIB


@pytest.mark.parametrize("cgroups", ["off", "on"])
def test_the_endless_retry(make_container, full_rig, cgroups):
    """Memory runs out in a Python process under a shell, which hides that."""
    rig, container = full_rig, make_container() if cgroups == "on" else None
    command = f"echo run >> runs; {jobs.HOG} 600 seen | tee out"
    if rig.kind == "celery":
        rig.configure(task_acks_late=True, task_reject_on_worker_lost=True)
    worker = rig.start_worker(JOBGUARD_CGROUPS=cgroups)
    if container:
        container.admit(worker)

    job_id = rig.submit(app_jobs.call, "tests.limits.jobs:shell", command, max_memory="100MiB")
    rig.reached(job_id, lambda record: any("hog.py" in str(one.evidence.processes) for one in record.attempts))
    rig.release("seen")
    assert rig.settled(job_id) == "failed"
    assert rig.result(rig.submit(app_jobs.echo, 1)) == 1
    worker.kill_all()

    record = rig.client.get(job_id)
    assert (record.state, record.reason) == ("oom", "limit")
    assert re.search(r"its 100 MiB max_memory.* hog\.py \(pid \d+, [\d.]+ MiB\)", record.message)
    [attempt] = record.attempts
    assert attempt.evidence.enforcement == (f"cgroup-v{container.version}" if container else "polling")
    assert attempt.host
    assert (rig.folder / "runs").read_text() == "run\n"


def test_a_vanished_container_is_told_with_how_full_it_was(make_container, celery_rig):
    rig, container = celery_rig, make_container(400 * MIB)
    worker = rig.start_worker()
    container.admit(worker)
    job_id = rig.submit(app_jobs.hog, 300)
    rig.reached(job_id, lambda record: any((a.evidence.container_memory or 0) > 300 * MIB for a in record.attempts))

    worker.kill_all()

    record = rig.wait(job_id)
    assert (record.state, record.reason) == ("aborted", "worker-lost")
    assert re.search(r"container was using 3\d\d.* of its 400 MiB memory limit \([789]\d%\)", record.message)
