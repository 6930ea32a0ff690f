"""The listing reads few groups of many, and must still agree with looking at every record."""

import itertools
import random

import pytest

from jobguard import Client, State
from jobguard._model.states import Ending
from jobguard._store import indexes, listing, overview
from jobguard._store.store import PREFIX
from tests.support.rigs import finish

pytestmark = pytest.mark.core

NAMES = ["train", "a/b", "star*[x]?", 'quo"te\\', "模型", "train.big"]
QUEUES = ["gpu", "gpu/2", "c p u"]


@pytest.fixture
def many(records, server, monkeypatch):
    """Newest first, and in more groups than fit in a page."""
    monkeypatch.setattr(indexes, "_PAGE", 7)
    monkeypatch.setattr(indexes, "_RECENT_PAGES", 4)
    server.client().config_set("zset-max-ziplist-entries", 0)  # ZSCAN returns a small set whole
    server.client().config_set("appendfsync", "no")
    chance, made = random.Random(0), []
    for number in range(150):
        state = chance.choice(["queued", "running", "succeeded", "oom"])
        job_id, place = f"job-{number}", {"name": chance.choice(NAMES), "queue": chance.choice(QUEUES)}
        if State(state).terminal:
            records.ended(job_id, state, **place)
        elif state == "running":
            records.running(job_id, beating=False, **place)
        else:
            records.queued(job_id, **place)
        made.insert(0, (job_id, state, place["queue"], place["name"]))
    return made


def test_every_filter_gives_the_newest_records_that_match(records, many):
    states = [(), (State.RUNNING, State.STOPPING), (State.OOM, State.QUEUED), (State.SUCCEEDED,)]
    for *filters, limit in itertools.product(states, [None, *QUEUES[:2]], [None, *NAMES], [3, 40]):
        selection = listing.Selection(*filters)
        expected = [job_id for job_id, *place in many if selection.admits(*place)][:limit]
        assert [stored.id for stored in listing.select(records.store, selection, limit)] == expected, selection

    live = overview.census(records.store).live
    assert live == {state: sum(job[1] == state for job in many) for state in ("queued", "running", "stopping")}


def test_expired_records_make_way_for_older_ones(records, server, many):
    client = server.client()
    for job_id, *_ in many[:120]:
        client.delete(f"{PREFIX}run:{records.store.read(job_id).run}")

    listed = listing.select(records.store, listing.Selection(), 10)

    assert [stored.id for stored in listed] == [job_id for job_id, *_ in many[120:130]]


def test_an_emptied_group_is_forgotten_and_comes_back_with_its_next_job(records, server):
    records.ended("first")
    running = listing.Selection([State.RUNNING])
    assert listing.select(records.store, running, 10) == []
    assert not server.client().exists(f"{PREFIX}groups:running")

    records.running("second")

    assert [stored.id for stored in listing.select(records.store, running, 10)] == ["second"]


def test_since_finds_an_old_job_by_its_end(records, server):
    old = records.running("old")
    server.client().hincrbyfloat(f"{PREFIX}run:{old.run}", "created", -3 * 86400)

    finish(old, Ending("oom", "limit", "Too much."))

    assert [stored.id for stored in listing.select(records.store, listing.Selection(since=3600), 10)] == ["old"]


def test_a_read_only_redis_can_be_listed(records, server):
    records.ended("first")
    server.client().config_set("min-replicas-to-write", 1)

    assert [stored.id for stored in listing.select(records.store, listing.Selection(), 10)] == ["first"]


@pytest.mark.parametrize("moves_after", ["waiting", "running"])
def test_a_job_that_moves_on_while_the_page_is_read_is_shown_once(records, visit, monkeypatch, moves_after):
    site = visit()
    from jobguard._web import browsing

    read, leases = browsing._section, []
    records.queued("mover")

    def reading(client, name, *more):
        section = read(client, name, *more)
        if name == "waiting":
            leases.append(records.running("mover"))
        if name == moves_after:
            finish(leases[0], Ending(State.SUCCEEDED, None, "It has ended."))
        return section

    monkeypatch.setattr(browsing, "_section", reading)

    with site.application.test_request_context("/"):
        sections = browsing.read(Client(records.store.redis)).sections

    assert [(section.name, [record.id for record in section.records]) for section in sections] == [("ended", ["mover"])]
