"""jobguard for RQ: the `guard` decorator, and `rq worker -w jobguard.rq.GuardedWorker`."""

try:
    import rq as _rq  # noqa: F401
except ImportError as _error:
    raise ImportError("jobguard.rq needs RQ. Install jobguard with its `rq` extra.") from _error

from jobguard.rq._guard import guard
from jobguard.rq._worker import GuardedWorker, GuardedWorkerMixin

__all__ = ["GuardedWorker", "GuardedWorkerMixin", "guard"]
