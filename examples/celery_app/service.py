"""What the rest of an application, such as its web views, calls."""

import uuid

import jobguard

from . import job_table, tasks


def submit(*, epochs: int = 200, batch_size: int = 32, hidden: int = 256, **options: object) -> str:
    """Send a training and return its id. `options`, such as `max_memory`, replace the task's own."""
    job_id = str(uuid.uuid4())
    job_table.add(job_id)  # First, or a quick job could end before it has a row.
    try:
        tasks.train.apply_async((epochs, batch_size, hidden), task_id=job_id, headers={"jobguard": options})
    except BaseException:
        job_table.remove(job_id)
        raise
    return job_id


def cancel(job_id: str, *, user: str | None = None, reason: str | None = None) -> jobguard.JobRecord:
    """Return at once. A running job saves its checkpoint and ends, and a waiting one never starts."""
    jobguard.get(job_id)  # Raises for a mistyped id, for which cancel would keep the request.
    return jobguard.cancel(job_id, by=user, reason=reason)
