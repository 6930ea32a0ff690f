"""Worker classes of the application's own."""

import rq

from jobguard.rq import GuardedWorker, GuardedWorkerMixin
from tests.apps.jobs import note


class Own(rq.Worker):
    def prepare_job_execution(self, job, *args, **kwargs):
        note(f"{job.id}-worker", "prepare")
        return super().prepare_job_execution(job, *args, **kwargs)

    def perform_job(self, job, *args, **kwargs):
        note(f"{job.id}-worker", "perform")
        succeeded = super().perform_job(job, *args, **kwargs)
        note(f"{job.id}-worker", succeeded)
        return succeeded


class OwnGuarded(GuardedWorkerMixin, Own):
    pass


class OnAnotherRq(GuardedWorker):
    """As if a later RQ had renamed a private attribute."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        del self._stopped_job_id


class Forking(rq.Worker):
    def execute_job(self, job, queue):
        note(f"{job.id}-worker", "execute")
        return super().execute_job(job, queue)

    def main_work_horse(self, job, queue):
        note(f"{job.id}-worker", "horse")
        return super().main_work_horse(job, queue)


class Hidden(GuardedWorkerMixin, Forking):
    pass


class Remedied(Forking, GuardedWorker):
    pass
