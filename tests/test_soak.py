"""A short chaos soak, and the proof that its checker can fail."""

import copy
import fcntl
import math
import os

import psutil
import pytest

from tests.soak import ledger
from tests.soak.checker import check
from tests.soak.driver import Soak, soak, summary


def first(evidence, kind):
    """A job of this kind that ran once, undisturbed, and its events by name."""
    for submit in evidence.events:
        if submit.get("kind") == kind:
            events = {event["event"]: event for event in evidence.events if event["job"] == submit["job"]}
            record = evidence.records[submit["job"]]
            if [attempt["state"] for attempt in record["attempts"]] == ["succeeded"] and "ask" not in events:
                return record, events
    raise AssertionError(f"no {kind} job went undisturbed")


PLANTED = {
    "lost job": lambda evidence, record, events: evidence.records.pop(record["id"]),
    "unrequested run": lambda evidence, record, events: evidence.events.append(events["start"]),
    "overlapping run": lambda evidence, record, events: evidence.events.append({**events["start"], "event": "overlap"}),
    "record left live": lambda evidence, record, events: record.update(state="running"),
    "changed terminal state": lambda evidence, record, events: events["seen"].update(state="aborted"),
    "wrong cause": lambda evidence, record, events: events["submit"].update(kind="hogs"),
    "disagreement with the queue": lambda evidence, record, events: evidence.queue.update({record["id"]: ("ok", "?")}),
    "surviving process": lambda evidence, record, events: evidence.survivors.append(events["start"]),
    "missed hook": lambda evidence, record, events: [
        event.update(event="other")
        for event in evidence.events
        if (event["event"], event["job"]) == ("hook", record["id"])
    ],
}


def false_loss(evidence, record, events):
    record["state"] = record["attempts"][0]["state"] = "aborted"
    evidence.queue[record["id"]] = "failed", None
    for event in evidence.events:
        if event["job"] == record["id"] and "state" in event:
            event["state"] = "aborted"
    events["start"].update(process=[-1, 0], above=[-2, -3, -4])  # any kill at the time was another's


def run_after_cancel(evidence, record, events):
    evidence.events.append({**events["return"], "event": "cancel", "attempts": 0, "just_taken": False})


def ignored_cancel(evidence, record, events):
    evidence.events.append({**events["return"], "event": "cancel", "attempts": 1, "just_taken": False, "at": 0})


MORE_PLANTED = [
    ("wrong cause", false_loss),
    ("wrong cause", lambda evidence, record, events: record["attempts"][0].update(reason="another")),
    ("unrequested run", run_after_cancel),
    ("ignored cancel", ignored_cancel),
    ("lost job", lambda evidence, record, events: events["submit"].update(retry_on={record["state"]: 1})),
    ("surviving process", lambda evidence, record, events: events["seen"].update(alive=[events["start"]["process"]])),
]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("setup", ["rq", "celery-redis"])
def test_the_promises_hold_under_chaos_and_the_checker_catches_each_planted_breach(make_rig, tmp_path, setup):
    evidence = soak(make_rig, tmp_path, setup, seed=7, count=80, workers=2, fault_every=1)

    print(summary(evidence))
    assert check(evidence) == []
    assert any(event["event"] == "fault" for event in evidence.events)
    for kind, plant in [*PLANTED.items(), *MORE_PLANTED]:
        spoilt = copy.deepcopy(evidence)
        record, events = first(spoilt, "quick")
        plant(spoilt, record, events)
        assert [breach[:2] for breach in check(spoilt)] == [(kind, record["id"])], kind


def test_a_real_overlap_and_a_real_survivor_reach_the_checker(make_rig):
    rig = make_rig("rq")
    (rig.folder / "locks").mkdir()
    ledger.write(rig.folder, "child", "job-1", process=[os.getpid(), psutil.Process().create_time()])

    with open(rig.folder / "locks" / "job-0", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        evidence = Soak(rig, seed=1, count=3, workers=1, fault_every=math.inf).run()

    assert {breach[:2] for breach in check(evidence)} == {("overlapping run", "job-0"), ("surviving process", "job-1")}
