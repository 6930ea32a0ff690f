"""Making sure that a chord hears of a member's ending, where Celery 5.7's own telling is not safe to repeat.

On Redis the last member claims the chord before it sends the body. If it then dies, or only loses Redis's answer, a
second telling leaves the body to that claim's holder. And a failure is passed to a later step of a chain only if that
step has not been marked as failed, which the first telling does before it tells the step's chord.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

from celery import states
from celery.app.task import Context

from jobguard._queues.celery import internals
from jobguard._queues.celery.internals import Backend, Keywords


def steps_after(request: Context) -> Iterator[Keywords]:
    """The signatures to which Celery gives the task's failure: the rest of its chain, and the bodies of its chords."""
    steps = list(request.chain or ())
    while steps:
        yield (step := steps.pop())
        if step.get("subtask_type") == "chord" and (body := step["kwargs"].get("body")):
            steps.append(body)


def members_ended(backend: Backend, request: Context, state: str) -> list[Context]:
    """The members of chords that end as the task does, if the backend is one that needs `see_through`."""
    if not internals.claims_chords(backend):
        return []
    later = [] if state == states.SUCCESS else [step["options"] for step in steps_after(request)]
    members = [request, *(Context(one, id=one.get("task_id"), group=one.get("group_id")) for one in later)]
    return [member for member in members if member.chord and member.id and member.group]


def see_through(backend: Backend, request: Context, state: str, result: object, *, is_repeat: bool = True) -> None:
    """Call it after `mark_as_done` or `mark_as_failure`. The backend counts a member once, however often it is told.

    Even a first telling can leave a claim behind, since redis-py may repeat a command by itself.
    """
    for member in members_ended(backend, request, state):
        if is_repeat or internals.is_chord_claimed(backend, member.group):
            # Sleeping for the claim's TTL would not do: Redis keeps a key through its last millisecond.
            while internals.is_chord_claimed(backend, member.group):
                time.sleep(0.1)
            backend.on_chord_part_return(member, state, result)
