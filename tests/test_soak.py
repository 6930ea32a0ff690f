"""A short chaos soak, and the proof that its checker can fail."""

import contextlib
import copy
import fcntl
import math
import os
from datetime import datetime, timezone
from types import SimpleNamespace

import psutil
import pytest

from tests.soak import devices, ledger
from tests.soak.checker import Evidence, check
from tests.soak.driver import Soak, most_jobs_in_a_process, soak, summary
from tests.soak.plan import WITH_REUSE, Plan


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
    "surviving process": lambda evidence, record, events: evidence.survivors.append(
        {**events["start"], "event": "child"}
    ),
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
    events["seen"].update(alive=[])  # no process is kept after a loss
    evidence.survivors = [event for event in evidence.survivors if event["job"] != record["id"]]


def run_after_cancel(evidence, record, events):
    evidence.events.append({**events["return"], "event": "cancel", "attempts": 0, "just_taken": False})


def ignored_cancel(evidence, record, events):
    evidence.events.append({**events["return"], "event": "cancel", "attempts": 1, "just_taken": False, "at": 0})


def sees_another_device(evidence, record, events):
    record["attempts"][0].update(gpus=[0])
    events["devices"].update(needs=1, gpus=[0], first=[0], visible="1")


MORE_PLANTED = [
    ("wrong cause", false_loss),
    ("wrong cause", lambda evidence, record, events: record["attempts"][0].update(reason="another")),
    ("unrequested run", run_after_cancel),
    ("ignored cancel", ignored_cancel),
    ("wrong devices", lambda evidence, record, events: record["attempts"][0].update(gpus=[7])),
    ("wrong devices", lambda evidence, record, events: record["attempts"][0].update(host="another")),
    ("wrong devices", lambda evidence, record, events: events["devices"].update(needs=3)),
    ("wrong devices", lambda evidence, record, events: events["devices"].update(first=[7])),
    ("wrong devices", sees_another_device),
    ("lost job", lambda evidence, record, events: events["submit"].update(retry_on={record["state"]: 1})),
    ("surviving process", lambda evidence, record, events: events["seen"].update(alive=[[-1, 0]])),
]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("setup", "jobs_per_process"), [("rq", 1), ("celery-redis", WITH_REUSE)])
def test_the_promises_hold_under_chaos_and_the_checker_catches_each_planted_breach(
    make_rig, tmp_path, setup, jobs_per_process
):
    plan = Plan(seed=7, count=80, workers=("guarded",) * 2, fault_every=1, jobs_per_process=jobs_per_process)

    evidence = soak(make_rig, tmp_path, setup, plan)

    print(summary(evidence))
    assert check(evidence) == []
    assert any(event["event"] == "fault" for event in evidence.events)
    assert any(event["event"] == "devices" and event["gpus"] for event in evidence.events)
    for kind, plant in [*PLANTED.items(), *MORE_PLANTED]:
        spoilt = copy.deepcopy(evidence)
        record, events = first(spoilt, "quick")
        plant(spoilt, record, events)
        assert [breach[:2] for breach in check(spoilt)] == [(kind, record["id"])], kind
    assert (most_jobs_in_a_process(evidence) > 1) == (jobs_per_process > 1)


def start_in_one_process(job):
    return {"event": "start", "job": job, "number": 1, "process": [-1, 0]}


@pytest.mark.parametrize(
    ("jobs_per_process", "state", "reason", "may_be_kept"),
    [
        (1, "succeeded", None, False),
        (1, "failed", "exception", False),
        (2, "succeeded", None, True),
        (2, "failed", "exception", True),
        (2, "failed", "exit-code", False),
        (2, "killed-by-user", "cancel", False),
        (2, "timeout", "runtime", False),
        (2, "oom", "limit", False),
        (2, "aborted", "worker-lost", False),
    ],
)
def test_the_checker_lets_a_process_outlive_its_job_only_for_reuse(jobs_per_process, state, reason, may_be_kept):
    start = start_in_one_process("first")
    seen = {"event": "seen", "job": "first", "alive": [start["process"]]}
    records = {"first": {"attempts": [{"number": 1, "state": state, "reason": reason}]}}

    def breaches(events, survivors=()):
        return [kind for kind, _, _ in check(Evidence(events, records, {}, survivors, jobs_per_process))]

    assert breaches([start, seen]) == breaches([start], [start]) == ([] if may_be_kept else ["surviving process"])
    assert breaches([start, start_in_one_process("second")]) == ([] if may_be_kept else ["wrongly reused process"])


def test_the_checker_counts_the_jobs_of_a_process():
    starts = [start_in_one_process(job) for job in "abc"]
    records = {job: {"attempts": [{"number": 1, "state": "succeeded", "reason": None}]} for job in "abc"}

    assert check(Evidence(starts, records, {}, [], jobs_per_process=3)) == []
    assert [breach[:2] for breach in check(Evidence(starts, records, {}, [], 2))] == [("wrongly reused process", "b")]


def test_a_real_overlap_survivor_and_double_booking_reach_the_checker(make_rig):
    rig = make_rig("rq")
    (rig.folder / "locks").mkdir()
    ledger.write(rig.folder, "child", "job-1", process=[os.getpid(), psutil.Process().create_time()])
    # With a quarter of each device taken, a share still fits, and a whole GPU doesn't.
    taken = ["locks/job-0", *(devices.quarter_path("host0", gpu, 0) for gpu in devices.NUMBERS)]

    with contextlib.ExitStack() as stack:
        for path in taken:
            fcntl.flock(stack.enter_context(open(rig.folder / path, "w")), fcntl.LOCK_EX)
        evidence = Soak(rig, Plan(seed=1734, count=3, workers=("guarded",), fault_every=math.inf)).run()

    needs = {event["job"]: event["needs"] for event in evidence.events if event["event"] == "devices"}
    assert needs == {"job-0": None, "job-1": 0.75, "job-2": 1}
    assert {breach[:2] for breach in check(evidence)} == {
        ("overlapping run", "job-0"),
        ("surviving process", "job-1"),
        ("double booking", "job-2"),
    }


def moment(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


class Story:
    """Evidence that is written out by hand. As it is made it has no breach, and a test then spoils one thing."""

    def __init__(self):
        self.evidence = Evidence([], {}, {}, [])

    def note(self, event, job=None, at=0, **details):
        self.evidence.events.append({"event": event, "job": job, "at": at, **details})
        return self.evidence.events[-1]

    def span(self, event, began, until, **details):
        return self.note(event, until=until, **{"from": began, **details})

    def fault(self, name, began, until, worker=None, killed=None):
        return self.span("fault", began, until, name=name, worker=worker, killed=killed)

    def job(self, job, *endings, kind="quick", at=0, starts=10, **asks):
        """Its attempts take 10 s each, under the worker with the pid 1. Returns its record."""
        asks = {"retry_on": {}, "has_hook": True, "has_needs": False, "priority": None, **asks}
        self.note("submit", job, at, kind=kind, **asks)
        attempts = []
        for number, (state, reason) in enumerate(endings or [SUCCEEDED], 1):
            began = starts + 10 * (number - 1)
            times = {"started_at": moment(began), "ended_at": moment(began + 10)}
            attempts.append({"number": number, "state": state, "reason": reason, "message": "", **times, **NO_DEVICE})
            self.note("start", job, began, number=number, process=[f"{job}-{number}", 0], above=[3, 2, 1])
            self.note("devices", job, began, number=number, needs=None, first=[], **NO_DEVICE)
        self.note("return", job, number=number)
        self.note("hook", job, state=state)
        self.evidence.queue[job] = ("ok", job) if state == "succeeded" else ("failed", None)
        self.evidence.records[job] = {"state": state, "message": "", "attempts": attempts}
        return self.evidence.records[job]

    def breaches(self):
        return [kind for kind, _, _ in check(self.evidence)]


SUCCEEDED, LOST, SHUT_DOWN = ("succeeded", None), ("aborted", "worker-lost"), ("aborted", "worker-shutdown")
NO_DEVICE = {"host": "host0", "gpus": []}


@pytest.mark.parametrize(
    ("loss", "outage", "recalled", "breach"),
    [
        ("kill_container", False, {"latest": 1, "1": 3}, None),
        ("kill_container", False, {"latest": 1, "1": 4}, None),  # it was killed before it could note that
        ("kill_container", False, {"latest": 1, "1": 2}, None),  # the third had half a second
        ("kill_container", False, {"latest": 1, "1": 1}, "forgotten value"),
        ("kill_container", True, {"latest": 1, "1": 1}, None),
        ("kill_container", True, {}, "forgotten value"),
        ("kill_job", True, {"latest": 1, "1": 2}, "forgotten value"),
        ("kill_container", False, {"latest": 1, "1": 5}, "wrong value"),
        ("kill_container", False, {"1": 3}, "wrong value"),
    ],
)
def test_the_checker_lets_a_value_be_forgotten_only_with_its_host(loss, outage, recalled, breach):
    story = Story()
    record = story.job("job", LOST, SUCCEEDED, retry_on={"aborted": 1})
    story.note("recalled", "job", number=1, values={})
    for count, at in enumerate([10, 15, 17.5], 1):
        story.note("remembered", "job", at, number=1, count=count)
    if outage:
        story.fault("restart_redis", 14, 19)
    story.fault(loss, 18, 19, worker=1, killed=["job-1"])
    story.note("recalled", "job", number=2, values=recalled)
    record["remembered"] = {"latest": 1, "1": 3}

    assert story.breaches() == ([breach] if breach else [])


@pytest.mark.parametrize(
    ("in_record", "breaches"),
    [
        ({"latest": 2, "1": 1, "2": 1}, []),
        ({"latest": 2, "2": 1}, ["forgotten value"]),
        ({"latest": 1, "1": 1}, ["forgotten value"]),
        ({"latest": 1, "1": 1, "2": 1}, ["wrong value"]),
    ],
)
def test_the_checker_catches_an_attempt_that_overwrites_the_values_of_another(in_record, breaches):
    story = Story()
    record = story.job("job", LOST, SUCCEEDED, retry_on={"aborted": 1})
    story.fault("kill_job", 18, 19, worker=1, killed=["job-1"])
    for number, values in ((1, {}), (2, {"latest": 1, "1": 1})):
        story.note("recalled", "job", number=number, values=values)
        story.note("remembered", "job", number=number, count=1)
    record["remembered"] = in_record

    assert story.breaches() == breaches


@pytest.mark.parametrize(
    ("host", "shut", "breaches"), [("host0", 7, ["start on a drained host"]), ("host1", 7, []), ("host0", 9, [])]
)
def test_the_checker_catches_a_start_on_a_drained_host(host, shut, breaches):
    story = Story()
    story.job("job", starts=10)
    story.span("drain", 6, 16, host=host, now=False, is_heeded=True, shut=shut, open=15)

    assert story.breaches() == breaches


@pytest.mark.parametrize(
    ("overtakers", "priority", "outage", "breaches"),
    [(100, None, 0, ["passed over"]), (60, None, 0, []), (100, 3, 0, []), (100, None, 30, [])],
)
def test_the_checker_catches_a_job_that_is_passed_over_for_too_long(overtakers, priority, outage, breaches):
    story = Story()
    story.job("starved", has_needs=True, priority=priority, starts=overtakers + 1)
    for second in range(1, overtakers + 1):
        story.job(f"later-{second}", has_needs=True, at=second, starts=second)
    story.fault("restart_redis", 40, 40 + outage)

    assert story.breaches() == breaches


@pytest.mark.parametrize(
    ("kind", "endings", "stop", "breaches"),
    [
        ("listening", [SHUT_DOWN], {"event": "shutdown"}, []),
        ("listening", [SHUT_DOWN], {"event": "shutdown", "worker": 9}, ["wrong cause"]),
        ("listening", [LOST], {"event": "shutdown"}, ["wrong cause"]),
        ("quick", [SHUT_DOWN], {"event": "shutdown"}, ["wrong cause"]),
        ("quick", [SUCCEEDED], {"event": "shutdown", "exited": False}, ["worker that won't stop"]),
        ("quick", [SHUT_DOWN], {"event": "drain", "now": True}, []),
        ("quick", [SHUT_DOWN], {"event": "drain", "now": True, "host": "host1"}, ["wrong cause"]),
        ("listening", [SHUT_DOWN], {"event": "drain", "now": False}, ["wrong cause"]),
        ("requeued", [SHUT_DOWN, SUCCEEDED], {"event": "shutdown"}, []),
        ("requeued", [SHUT_DOWN], {"event": "shutdown"}, ["lost job"]),
        ("listening", [SHUT_DOWN, SUCCEEDED], {"event": "shutdown"}, ["unrequested run"]),
    ],
)
def test_the_checker_knows_which_jobs_a_shutdown_or_a_drain_stops(kind, endings, stop, breaches):
    story = Story()
    story.job("job", *endings, kind=kind)
    usual = {"host": "host0", "worker": 1, "exited": True, "is_heeded": True, "shut": 13, "open": 14}
    story.span(began=12, until=15, **(usual | stop))

    assert story.breaches() == breaches


@pytest.mark.parametrize(
    ("flavour", "pid", "killed", "breaches"),
    [
        ("guarded", 1, None, ["worker that quit"]),
        ("guarded", 1, [1], []),
        ("stock", 1, None, []),
        ("guarded", 9, None, []),
    ],
)
def test_the_checker_lets_only_a_fault_end_a_guarded_worker_that_has_begun_to_work(flavour, pid, killed, breaches):
    story = Story()
    story.note("worker", pid=pid, name="worker-0", flavour=flavour)
    story.job("job")
    story.fault("any", 50, 51, pid, killed)
    story.note("gone", at=52, pid=pid)

    assert story.breaches() == breaches


@pytest.mark.parametrize(("runs", "breach"), [(0, "lost job"), (2, "unrequested run")])
@pytest.mark.parametrize(
    ("fault", "excuses"),
    [
        (("kill_container", 10, 11, 1), True),
        (("kill_container", 10, 11, 2), False),
        (("kill_container", 30, 31, 1), False),
        (("shut_down", 10, 11, 1), "a repeat"),
        (("shut_down", 10, 11, 2), False),
        (("shut_down", 5, 11, 1), False),
    ],
)
def test_the_checker_excuses_a_plain_task_only_for_a_fault_of_its_own_worker(runs, breach, fault, excuses):
    story = Story()
    story.note("submit plain", "task")
    story.note("received", "task", 10, worker=1)
    for _ in range(runs):
        story.note("ran", "task", 10)
        story.evidence.queue["task"] = "ok", "task"
    story.fault(*fault)
    excuses = runs > 1 if excuses == "a repeat" else excuses

    assert story.breaches() == ([] if excuses else [breach])


@pytest.mark.parametrize(
    ("flavour", "killed_at", "has_attempt", "breaches"),
    [
        ("stock", 10, False, []),
        ("stock", 20, False, ["lost job"]),
        ("stock", 10, True, ["record left live"]),
        ("guarded", 10, False, ["lost job"]),
    ],
)
def test_the_checker_lets_only_a_stock_worker_drop_a_job_and_only_as_it_takes_it(
    flavour, killed_at, has_attempt, breaches
):
    story = Story()
    record = story.job("job", starts=10)
    record.update(state="queued", waiting=None, attempts=record["attempts"] if has_attempt else [])
    story.note("worker", pid=1, name="worker-0", flavour=flavour)
    story.note("taken", "job", name="worker-0", since=9.9)
    story.fault("kill_container", killed_at, killed_at + 1, worker=1, killed=[1])

    assert story.breaches() == breaches


def test_ram_that_is_booked_twice_reaches_the_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JOBGUARD_HOST", "host0")
    monkeypatch.setattr(devices, "_given", [])
    (tmp_path / "locks").mkdir()

    with open(devices.quarter_path("host0", "RAM", 0), "w") as taken:
        fcntl.flock(taken, fcntl.LOCK_EX)
        for gibibytes in (3, 4):
            devices.occupy(SimpleNamespace(job_id=f"needs {gibibytes}", number=1, gpus=()), None, gibibytes)
        devices.vacate()

    evidence = Evidence(ledger.Reader(tmp_path).events(), {}, {}, [])
    assert [breach[:2] for breach in check(evidence)] == [("double booking", "needs 4")]
