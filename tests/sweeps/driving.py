from jobguard._model.states import Ending, State
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job, Policy
from tests.apps import jobs
from tests.support.rigs import finish, present_owner


def submit(rig, act, *args, **options):
    return rig.submit(jobs.call, f"tests.sweeps.acts:{act}", *args, **options)


def ids(records):
    return [record.id for record in records]


def started(url, job_id, *tags, name="train", owner=present_owner):
    """The lease of a running job that has no worker and no queue."""
    lease = Lease(owner(url), Job(job_id, name, tags=tags or None), Delivery("key"), Policy())
    lease.start()
    return lease


def end(lease, state=State.SUCCEEDED):
    finish(lease, Ending(state, None, "It has ended."), written=state)
