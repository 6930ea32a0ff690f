"""What follows each ending. This is the one place that decides it, so the table here is the whole of the rules."""

import pytest

from jobguard._engine.disposition import as_recorded, dispose, policy_for
from jobguard._model.dispositions import Asked, Rerun, Tell
from jobguard._model.options import Options
from jobguard._model.settings import Settings
from jobguard._model.states import RETRIABLE, Ending, State
from jobguard._store.lease import Lease
from jobguard._store.requests import Delivery, Job
from jobguard._store.store import PREFIX, store_for
from tests.support.rigs import absent_owner, finish
from tests.support.waiting import until

pytestmark = pytest.mark.core


def policy(retry_on=None, queue_retries=0, backoff=10):
    return policy_for(Options(retry_on=retry_on or {}), Settings(retry_backoff=backoff), queue_retries=queue_retries)


def ending(state):
    return Ending(State(state), None, "So it ended.")


ONCE = policy({state.value: 1 for state in RETRIABLE})
NEVER, BY_QUEUE, BOTH = policy(), policy(queue_retries=2), policy({"oom": 1}, queue_retries=2)
OWN, CANCELLED = {"own": True}, {"cancelled": True}

# The ending, the policy, the retries so far, and the circumstances. Then what the queue is told, the rerun, its delay.
TABLE = [
    ("succeeded", ONCE, {}, OWN, Tell.AS_IS, Rerun.NONE, None),
    ("succeeded", BY_QUEUE, {}, OWN | CANCELLED, Tell.AS_IS, Rerun.NONE, None),
    *((state.value, NEVER, {}, {}, Tell.FAILED, Rerun.NONE, None) for state in RETRIABLE),
    *((state.value, ONCE, {}, {}, Tell.SCHEDULED, Rerun.RETRY, 10) for state in RETRIABLE),
    ("failed", NEVER, {}, OWN, Tell.FAILED, Rerun.NONE, None),
    ("failed", ONCE, {}, OWN, Tell.SCHEDULED, Rerun.RETRY, 10),
    # Each state has a count of its own.
    ("oom", ONCE, {"oom": 1}, {}, Tell.FAILED, Rerun.NONE, None),
    ("oom", ONCE, {"crashed": 1}, {}, Tell.SCHEDULED, Rerun.RETRY, 10),
    # The queue's own retries come after ours.
    ("oom", BOTH, {}, {}, Tell.SCHEDULED, Rerun.RETRY, 10),
    ("oom", BOTH, {"oom": 1}, {}, Tell.FAILED_FOR_NOW, Rerun.QUEUE, None),
    ("failed", BY_QUEUE, {}, OWN, Tell.FAILED_FOR_NOW, Rerun.QUEUE, None),
    # Nothing follows a cancel.
    ("killed-by-user", BOTH, {}, {}, Tell.STOPPED, Rerun.NONE, None),
    ("killed-by-user", ONCE, {}, {"asked": Asked.SENT}, Tell.STOPPED, Rerun.NONE, None),
    ("oom", BOTH, {}, CANCELLED, Tell.FAILED, Rerun.NONE, None),
    ("failed", NEVER, {}, OWN | CANCELLED | {"asked": Asked.RETRY}, Tell.FAILED, Rerun.NONE, None),
    # What the job has asked for comes before the policy, and spends nothing of it.
    ("failed", ONCE, {}, OWN | {"asked": Asked.SENT}, Tell.AS_IS, Rerun.QUEUE, None),
    ("succeeded", NEVER, {}, OWN | {"asked": Asked.SENT}, Tell.AS_IS, Rerun.QUEUE, None),
    ("failed", ONCE, {}, OWN | {"asked": Asked.RETRY}, Tell.AS_IS, Rerun.QUEUE, None),
    ("failed", ONCE, {}, OWN | {"asked": Asked.SPENT_RETRY}, Tell.AS_IS, Rerun.NONE, None),
    ("failed", NEVER, {}, OWN | {"asked": Asked.RESEND}, Tell.AS_IS, Rerun.RESEND, 0),
    ("failed", NEVER, {}, OWN | {"asked": Asked.SILENCE}, Tell.AS_IS, Rerun.NONE, None),
    ("failed", ONCE, {}, OWN | {"asked": Asked.SILENCE}, Tell.SCHEDULED, Rerun.RETRY, 10),
    ("failed", ONCE, {}, OWN | {"asked": Asked.NO_RETRY}, Tell.FAILED, Rerun.NONE, None),
    # A job that was told to stop may still have asked for a retry. Its other requests don't hold.
    ("aborted", NEVER, {}, {"asked": Asked.SENT}, Tell.FAILED_FOR_NOW, Rerun.QUEUE, None),
    ("aborted", NEVER, {}, {"asked": Asked.RETRY}, Tell.AS_IS, Rerun.QUEUE, None),
    ("timeout", NEVER, {}, {"asked": Asked.RESEND}, Tell.FAILED, Rerun.NONE, None),
    ("timeout", NEVER, {}, {"asked": Asked.SILENCE}, Tell.FAILED, Rerun.NONE, None),
]


@pytest.mark.parametrize(("state", "rules", "retried", "circumstances", "tell", "rerun", "delay"), TABLE)
def test_what_follows(state, rules, retried, circumstances, tell, rerun, delay):
    then = dispose(ending(state), rules, retried, **circumstances)

    assert (then.ending, then.tell, then.rerun, then.delay) == (ending(state), tell, rerun, delay)


@pytest.mark.parametrize(
    ("backoff", "expected"), [(100, [100, 200, 400, 600, 600]), (900, [900] * 5), (0, [0] * 5)], ids=str
)
def test_the_wait_doubles_up_to_ten_minutes(backoff, expected):
    rules = policy({"oom": 1000}, backoff=backoff)

    assert [dispose(ending("oom"), rules, {"oom": used}).delay for used in (0, 1, 2, 3, 999)] == expected


@pytest.mark.parametrize(
    "rules", [NEVER, BY_QUEUE, policy({"aborted": 3}), policy({"aborted": 1}, 2), policy({"oom": 3})]
)
@pytest.mark.parametrize("used", [0, 1, 3])
def test_the_store_treats_a_lost_worker_as_the_function_would(server, rules, used):
    """No Python is at hand then, so the script reads the policy's table."""
    store = store_for(server.url)
    lease = Lease(absent_owner(server.url), Job("job", "train", "gpu", "test:train"), Delivery("key"), rules)
    lease.start()
    # As if readers had been watching its silence for an hour.
    now = store.read("job", review=False).now
    silent = {"retried:aborted": used, "beat": now - 3600, "doubted": now - 3600, "looked": now}
    store.redis.hset(f"{PREFIX}run:{lease.run}", mapping=silent)

    stored = until(lambda: (found := store.read("job")).token is None and found)

    found, expected = as_recorded(stored), dispose(ending("aborted"), rules, {"aborted": used})
    assert (found.tell, found.rerun) == (expected.tell, expected.rerun)
    assert (found.delay and stored.retry_at - stored.record.attempts[0].ended_at.timestamp()) == (
        expected.delay and pytest.approx(expected.delay, abs=0.01)
    )


@pytest.mark.parametrize("rules", [NEVER, ONCE, BY_QUEUE])
@pytest.mark.parametrize("state", ["succeeded", "oom", "killed-by-user"])
def test_a_settler_reads_from_the_record_what_was_decided(server, rules, state):
    lease = Lease(absent_owner(server.url), Job("job", "train", "gpu", "test:train"), Delivery("key"), rules)
    lease.start()
    decided = dispose(ending(state), rules, {}, own=state == "succeeded")

    finish(lease, ending(state))

    found = as_recorded(lease.stored)
    assert (found.tell, found.rerun) == (decided.tell, decided.rerun)


@pytest.mark.parametrize(("start", "soft"), [({"max_memory": 200}, 150), ({"needs_memory": 100}, 200)])
def test_the_soft_limit_grows_as_much_as_the_hard_one_or_else_as_the_need(start, soft):
    options = Options(**start, soft_max_memory=100, grow_memory_to=300)

    assert policy_for(options, Settings()).grown["soft_max_memory"] == soft
