"""The worker's configuration: `rq worker -c rq_app.worker -w jobguard.rq.GuardedWorker`."""

# Loaded once in the worker. Otherwise each job would import scikit-learn, at the cost of its own time and memory.
from . import jobs  # noqa: F401
from .settings import REDIS_URL  # noqa: F401

QUEUES = ["training"]
