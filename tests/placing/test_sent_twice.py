"""Two messages of one id, and a record that can park only one. The store's side alone, with no worker."""

import pytest

from jobguard._model.placing import Needs, Want
from jobguard._model.states import Ending, State
from jobguard._store.lease import Admission, Lease
from jobguard._store.requests import Admitting, Delivery, Follows, Job, Policy
from jobguard._store.room import Rooms
from jobguard._store.store import store_for
from tests.support.rigs import absent_owner, finish

JOB = Job("a", "train", "q", "celery:train")
GROWING = Policy(retry_on={"failed": 1, "oom": 1}, delays=[0], grown={"needs_memory": 2 << 30})
FAILED, OOM = Ending(State.FAILED, "exception", "It raised."), Ending(State.OOM, "limit", "It grew.")
WANT = Want(Needs(memory=2 << 30))


class Queue:
    def __init__(self, server):
        self.url, self.store = server.url, store_for(server.url)
        self.rooms = Rooms(self.store)

    def deliver(self, key, follows=None):
        lease = Lease(absent_owner(self.url), JOB, Delivery(key, follows, key.encode()), GROWING)
        lease.admitting = Admitting("q")
        return lease

    def park(self, lease, want, wait=0):
        while (answer := self.rooms.park(lease, wait, {}, want)) == Admission.CHANGED:
            pass
        return answer

    def run(self, key, ending):
        lease = self.deliver(key)
        assert lease.start() == Admission.GO
        finish(lease, ending)
        lease.written()
        return Follows(lease.run, lease.stored.attempts)

    def publish(self):
        """The message that a settler sends to the broker."""
        self.store.report(step := self.store.borrow([JOB.scope], 60))
        return step.message

    def parked(self):
        return self.rooms.fetch(self.store.read(JOB.id).run).message

    def turn_out(self, want, wait=0):
        """The first message is parked, and goes back to the broker for the second."""
        assert self.park(self.deliver("first"), want, wait) == Admission.GO
        assert self.deliver("second").claim() == Admission.BUSY
        assert self.publish() == b"first"


@pytest.fixture
def queue(server):
    return Queue(server)


def test_a_retry_that_needs_something_is_parked_though_its_id_was_sent_twice(queue):
    queue.turn_out(WANT)
    queue.run("second", FAILED)
    queue.publish()

    assert queue.park(queue.deliver("retry"), WANT) == Admission.GO


def test_a_countdown_that_was_turned_out_takes_the_place_neither_of_the_other_message_nor_of_its_retry(queue):
    queue.turn_out(Want(), wait=3600)
    assert queue.park(queue.deliver("first"), Want(), wait=3600) == Admission.BUSY
    queue.run("second", FAILED)

    assert queue.park(queue.deliver("first"), Want(), wait=3600) == Admission.BUSY
    assert queue.publish() == b"second"


def test_a_job_that_has_come_to_need_something_keeps_its_place_when_its_id_is_sent_again(queue):
    follows = queue.run("first", OOM)
    queue.publish()
    assert queue.park(queue.deliver("retry", follows), WANT) == Admission.GO
    second = queue.deliver("second")

    assert (second.claim(), queue.park(second, WANT)) == (Admission.CHANGED, Admission.BUSY)
    assert queue.parked() == b"retry"


def test_a_retry_does_not_overwrite_a_new_send_that_was_parked_before_it_came(queue):
    follows = queue.run("first", FAILED)
    queue.publish()
    assert queue.park(queue.deliver("second"), WANT) == Admission.GO

    assert queue.park(queue.deliver("retry", follows), WANT) == Admission.BUSY
    assert queue.parked() == b"second"
