"""Import it in a worker, and the lease's methods fail as TEST_STORE_FAULTS says: `claim=away-once,release=rejected`.

It is for faults that have to strike one transition and spare the next, which a real Redis can't be timed to do.
"""

import os

from jobguard._model.errors import StoreUnavailable
from jobguard._store.lease import Lease
from jobguard._store.outages import StoreRejected
from tests.apps import jobs


def _failing(name, fault):
    stock = getattr(Lease, name)

    def method(*args, **kwargs):
        if fault.endswith("-once") and os.path.exists(f"{name}.notes"):
            return stock(*args, **kwargs)
        jobs.note(name)
        if fault.startswith("unanswered"):
            stock(*args, **kwargs)
        raise (StoreRejected if fault.startswith("rejected") else StoreUnavailable)(f"The {name} has failed.")

    return method


for _pair in os.environ["TEST_STORE_FAULTS"].split(","):
    _name, _fault = _pair.split("=")
    setattr(Lease, _name, _failing(_name, _fault))
