"""What a worker class of the application's own has overridden, and what that means under `GuardedWorker`."""

from __future__ import annotations

import logging
from collections.abc import Iterable

log = logging.getLogger("jobguard")

# These run in the worker's own process before each job, so an application's version may set something up for it.
_BEFORE_EACH_JOB = ("execute_job", "dequeue_job_and_maintain_ttl", "prepare_execution", "run_maintenance_tasks")
# A guardian forks and watches the job's process, so nothing calls these.
_OF_THE_HORSE = ("fork_work_horse", "main_work_horse", "setup_work_horse_signals", "monitor_work_horse")
# The mixin has these in the place of RQ's, and so calls no version that comes after its own.
_REPLACED = ("execute_job", "handle_warm_shutdown_request", "kill_horse")


def _overridden(bases: Iterable[type], names: tuple[str, ...]) -> list[str]:
    theirs = [base for base in bases if base.__module__.partition(".")[0] not in ("rq", "jobguard")]
    return [f"{base.__name__}.{name}" for base in theirs for name in names if name in vars(base)]


def runs_own_code_before_each_job(kind: type) -> bool:
    return bool(_overridden(kind.__mro__, _BEFORE_EACH_JOB))


def warn_of_skipped_methods(kind: type, mixin: type) -> None:
    bases = kind.__mro__
    for method in _overridden(bases, _OF_THE_HORSE):
        log.warning(
            "%s is never called, since jobguard starts each job's process. Do that work in perform_job.", method
        )
    for method in _overridden(bases[bases.index(mixin) :], _REPLACED):
        remedy = f"Write `class {kind.__name__}({method.partition('.')[0]}, GuardedWorker)`, and have it call super()."
        log.warning("%s is never called, since GuardedWorkerMixin comes before it. %s", method, remedy)
