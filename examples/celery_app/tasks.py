"""The Celery app, and the task with its limits, its retries and its hook."""

from celery import Celery

from jobguard.celery import GuardedTask

from . import job_table, settings, training

# jobguard keeps its records in the result backend's Redis, whichever broker carries the messages.
app = Celery("digits", broker=settings.BROKER_URL, backend=settings.REDIS_URL)
app.conf.broker_connection_retry_on_startup = True


@app.task(
    base=GuardedTask,
    name="digits.train",
    max_memory="1GiB",
    max_runtime="1h",
    retry_on={"aborted": 3, "timeout": 5, "oom": 3},
    on_end=job_table.record_ending,
)
def train(epochs: int, batch_size: int, hidden: int) -> float | None:
    return training.train(epochs, batch_size, hidden)
