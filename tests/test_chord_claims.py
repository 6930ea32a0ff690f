"""A chord ends though the telling of its last member is cut short. Celery 5.7 has that member claim it first."""

import pytest
from celery import chord
from celery.app.task import Context
from celery.backends.redis import RedisBackend

from jobguard._queues.celery import chords
from tests.apps import jobs
from tests.support.striking import has_struck, start_striking_worker

needs_claims = pytest.mark.skipif(
    not hasattr(RedisBackend, "_chord_claim_extend_script"), reason="needs a Celery that claims a chord's body"
)
# The first answer to the script that counts a member and claims the chord never arrives.
LOSES_AN_ANSWER = """
import os, redis
from redis.connection import Connection
send, read = Connection.send_command, Connection.read_response
def sending(self, *words, **options):
    send(self, *words, **options)
    self.has_claimed = words[0] == "EVALSHA" and any(isinstance(one, bytes) and one.endswith(b".c") for one in words)
def reading(self, *args, **options):
    answer = read(self, *args, **options)
    if getattr(self, "has_claimed", False) and not os.path.exists("lost"):
        open("lost", "w").close()
        self.disconnect()
        raise redis.TimeoutError("Timeout reading from socket")
    return answer
Connection.send_command, Connection.read_response = sending, reading
"""


def start_losing_worker(rig):
    (rig.folder / "losing.py").write_text(LOSES_AN_ANSWER)
    rig.start_worker_importing("losing")


def send_chord(rig, member):
    body = rig.app.signature("callback").set(task_id="body").on_error(rig.app.signature("errback"))
    chord([member], app=rig.app)(body)


def only_member(rig, group):
    """Its request, and the key of its chord's claim."""
    rig.app.backend.set_chord_size(group, 1)
    member = Context(id=f"last of {group}", group=group, group_index=0, chord=rig.app.signature("callback"))
    return member, rig.app.backend.get_key_for_group(group, ".c")


def failing_chain(rig, job_id):
    return rig.signature(jobs.fail, "the head").set(task_id=job_id) | rig.signature(jobs.echo)


@needs_claims
def test_a_claim_is_outwaited_to_its_last_millisecond(celery_rig):
    backend = celery_rig.app.backend
    for group in map(str, range(10)):
        member, claim = only_member(celery_rig, group)
        backend.client.set(claim, "the dead member's", px=20)

        with chords.seeing_through(backend, member, "SUCCESS", 1):
            backend.mark_as_done(member.id, 1, member)

        assert backend.client.get(claim) == b"done"


@needs_claims
def test_a_claim_that_is_made_during_the_telling_is_left_to_its_holder(celery_rig):
    backend, (member, claim) = celery_rig.app.backend, only_member(celery_rig, "group")

    with chords.seeing_through(backend, member, "SUCCESS", 1):
        backend.client.set(claim, "of one whose errback is slow", px=200)

    assert backend.client.get(claim) != b"done"


@needs_claims
def test_the_body_is_sent_though_the_answer_to_the_claim_was_lost(celery_rig):
    rig = celery_rig
    start_losing_worker(rig)

    send_chord(rig, rig.signature(jobs.echo, 1))

    rig.noted("on_end")
    assert rig.result(rig.submit(jobs.echo, "next", task="plain")) == "next"
    assert (rig.folder / "lost").exists()
    assert rig.lines("callback") == ["[1]"]


@needs_claims
def test_a_chain_fails_its_chord_though_the_answer_to_the_claim_was_lost(celery_rig):
    rig = celery_rig
    start_losing_worker(rig)

    send_chord(rig, failing_chain(rig, "head"))

    rig.noted("on_end")
    assert (rig.folder / "lost").exists()
    assert (rig.status("body"), len(rig.lines("errback"))) == ("FAILURE", 1)


@pytest.mark.core
def test_a_chain_fails_its_chord_though_the_step_that_failed_died_as_it_told_of_that(celery_rig):
    rig, job_id = celery_rig, "head_before-chord"
    start_striking_worker(rig, TEST_KILL_ALONE="1")

    send_chord(rig, failing_chain(rig, job_id))

    rig.noted("on_end")
    assert has_struck(rig, job_id)
    assert (rig.status("body"), len(rig.lines("errback"))) == ("FAILURE", 1)


@needs_claims
def test_the_claim_that_a_failed_chord_leaves_does_not_hold_up_a_member_that_is_resumed(make_rig):
    rig = make_rig("celery", result_chord_join_timeout=3600)  # the claim lasts twice as long
    rig.start_worker()
    send_chord(rig, rig.signature(jobs.fail).set(task_id="member"))
    rig.noted("on_end")

    rig.client.resume("member")

    rig.noted("on_end", 2)
    assert (rig.status("member"), len(rig.lines("errback"))) == ("FAILURE", 1)
    assert not rig.client.get("member").warnings
