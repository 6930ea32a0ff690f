"""Bookings and reservations in the store, with no worker, so that the order of events is fixed."""

import json
import time
from dataclasses import replace

import pytest

from jobguard._engine.placement import choose, with_strangers
from jobguard._model.placing import Gpu, Lodging, Machine, Needs, Reservation, Spot, Waiter, Want
from jobguard._model.states import Ending, State
from jobguard._store import fleet, ledgers
from jobguard._store.heartbeat import Heartbeat
from jobguard._store.lease import Admission, Lease
from jobguard._store.requests import Admitting, Delivery, Job, Policy
from jobguard._store.store import PREFIX, store_for
from tests.support.rigs import absent_owner, finish
from tests.support.waiting import until


class Host:
    def __init__(self, server):
        self.url, self.raw, self.store = server.url, server.client(), store_for(server.url)
        self.name = self.store.settings.host
        self.booked()
        self.raw.hset(f"{PREFIX}host:{self.name}", "opens_at", 0)

    def booked(self):
        return [booking.job_id for booking in fleet.await_room(self.store, Job("nobody"), None)[1].bookings]

    def booked_for_a_drain(self):
        return fleet.booked_jobs(self.store, self.name)

    def start(self, job_id, gpu, share=1000):
        lease = Lease(absent_owner(self.url), Job(job_id, "train", "q", "rq:q"), Delivery(job_id), Policy())
        lease.admitting, lease.lodging = Admitting("q"), Lodging(Needs(1, share), Spot([Gpu(gpu)], share), 1 << 30)
        assert lease.start() == Admission.GO
        return lease

    def keep(self, lease):
        lease.move_in(lease.lodging, None, None)
        finish(lease, Ending(State.SUCCEEDED, None, "Finished."), keeps=True, written=State.SUCCEEDED)

    def give_up(self, lease):
        times = {"beat": 0, "doubted": 0, "looked": time.time() + 86400}
        self.raw.hset(f"{PREFIX}run:{lease.run}", mapping=times)
        assert self.store.read(lease.job.id).state == "aborted"

    def connect(self, lease):
        """Returns what closes the connection of the lease's holder, as its death would."""
        channel, subscription = f"{PREFIX}owner:{lease.heartbeat.owner}", self.raw.pubsub()
        subscription.subscribe(channel)
        until(subscription.get_message)

        def kill():
            subscription.close()
            until(lambda: not self.raw.pubsub_numsub(channel)[0][1], "the connection to close")

        return kill

    def age(self, lease, seconds):
        key = f"{PREFIX}ledger:{self.name}"
        booking = json.loads(self.raw.hget(key, lease.token))
        self.raw.hset(key, lease.token, json.dumps({**booking, "seen": booking["seen"] - seconds}))


@pytest.fixture
def host(server):
    return Host(server)


@pytest.mark.parametrize("read", [Host.booked, Host.booked_for_a_drain])
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_frozen_workers_booking_lapses_only_a_while_after_it_is_killed(host, read, is_kept):
    kill = host.connect(lease := host.start("a", gpu=0))
    host.keep(lease) if is_kept else host.give_up(lease)
    host.age(lease, 600)
    if is_kept:
        assert read(host) == ["a"]

    kill()

    assert [read(host), read(host)] == [["a"], ["a"]]
    host.age(lease, 8)
    assert read(host) == []


def test_that_of_a_worker_that_had_not_frozen_lapses_from_when_it_last_vouched(host):
    kill = host.connect(lease := host.start("a", gpu=0))
    host.keep(lease)
    assert host.booked() == ["a"]

    kill()
    host.age(lease, 8)

    assert (host.booked_for_a_drain(), host.booked()) == ([], [])


TAKEOVERS = {
    "it is reserved": (Spot([Gpu(0)], 1000), 1, 1),
    "another is reserved": (Spot([Gpu(2)], 1000), 1, 0),
    "there is room for both": (Spot([Gpu(0)], 500), 1, 0),
    "the job was lent the reserved room": (Spot([Gpu(0)], 1000), 0, 0),
}


@pytest.mark.parametrize(("reserved", "chosen", "given"), TAKEOVERS.values(), ids=TAKEOVERS)
def test_a_job_gets_the_gpu_of_a_kept_process_unless_that_takes_reserved_room(host, reserved, chosen, given):
    host.keep(kept := host.start("kept", gpu=0, share=500))
    host.store.enqueued(Job("starving"), "key")
    ledgers.reserve(host.store, Reservation(host.store.read("starving").run, "", 0, reserved))
    lease = host.start("next", gpu=chosen, share=500)

    entry = lease.move_in(lease.lodging, None, kept.token)

    assert (entry.spot.numbers, entry.reuses) == ((given,), given == 0)


def test_a_booking_that_redis_has_brought_back_is_ended_again(host):
    lease, key = host.start("a", gpu=0), f"{PREFIX}ledger:{host.name}"
    older_copy, heartbeat = host.raw.hgetall(key), Heartbeat(host.store)
    heartbeat.bookings.end(lease.token)
    until(lambda: not host.raw.exists(key), "the booking to end")

    host.raw.hset(key, mapping=older_copy)
    host.raw.client_kill_filter(_type="pubsub")

    until(lambda: not host.raw.exists(key), "the booking to end again")


@pytest.mark.parametrize("over_limit", [False, True])
def test_a_gpu_on_which_a_job_has_run_out_of_memory_is_not_given_while_it_still_looks_full(host, over_limit):
    finish(
        host.start("a", gpu=0), Ending(State.OOM, "gpu", "It ran out."), written=State.OOM, over_gpu_limit=over_limit
    )
    ledger = fleet.await_room(host.store, Job("nobody"), None)[1]

    def choice(used):
        machine = with_strangers(Machine([Gpu(0, None, 1000, used)], 1 << 30), ledger)
        return choose([Waiter("next", 0, Want(Needs(1, 1000)))], machine, replace(ledger, opens_at=0)).spot

    assert (bool(choice(used=900)), bool(choice(used=0))) == (over_limit, True)
