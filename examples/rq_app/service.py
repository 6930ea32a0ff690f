"""What the rest of an application, such as its web views, calls."""

from redis import Redis
from rq import Queue

import jobguard

from . import jobs, settings

connection = Redis.from_url(settings.REDIS_URL)
queue = Queue("training", connection=connection)
jobguard.configure(connection)


def submit(*, epochs: int = 200, batch_size: int = 32, hidden: int = 256, **options: object) -> str:
    """Enqueue a training and return its id. `options`, such as `max_memory`, replace the job's own."""
    # -1 lifts RQ's own timeout, which would cut in after 180 s under a stock worker. max_runtime is the limit.
    return queue.enqueue(jobs.train, epochs, batch_size, hidden, job_timeout=-1, meta={"jobguard_options": options}).id


def cancel(job_id: str, *, user: str | None = None, reason: str | None = None) -> jobguard.JobRecord:
    """Return at once. A running job saves its checkpoint and ends, and a waiting one never starts."""
    jobguard.get(job_id)  # Raises for a mistyped id, for which cancel would keep the request.
    return jobguard.cancel(job_id, by=user, reason=reason)
