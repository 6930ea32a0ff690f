"""The job, with its limits and its retries."""

from jobguard.rq import guard

from . import training


@guard(max_memory="1GiB", max_runtime="1h", retry_on={"aborted": 3, "timeout": 5, "oom": 3})
def train(epochs: int, batch_size: int, hidden: int) -> float | None:
    return training.train(epochs, batch_size, hidden)
