"""Redis doesn't undo a script that fails halfway, so a start that is rejected may have taken the lease."""

from tests.apps import jobs

REJECTED_LATE = """
from jobguard._store.lease import Lease
from jobguard._store.outages import StoreRejected
stock = Lease.start
def start(self, **how):
    answer = stock(self, **how)
    if self.number == 1:
        raise StoreRejected("The start has failed.")
    return answer
Lease.start = start
"""


def test_celery_hears_of_no_failure_while_that_lease_may_still_run_the_job_again(celery_rig):
    rig = celery_rig
    (rig.folder / "rejected_late.py").write_text(REJECTED_LATE)
    rig.start_worker(TEST_PRELOAD="rejected_late", JOBGUARD_LOST_AFTER="3")

    job_id = rig.submit(jobs.echo, 7, retry_on={"aborted": 3})  # a slow machine may lose the next lease too

    assert rig.result(job_id) == 7
    first, *_, last = rig.wait(job_id).attempts
    assert (first.state, last.state) == ("aborted", "succeeded")
