"""Holding the ledger against the promises. Pure functions: the evidence is gathered beforehand."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.soak import kept, placed, timeline
from tests.soak.jobs import KINDS, LISTENING

LIVE = ("queued", "running", "stopping")
QUEUE_SAYS = {"succeeded": "ok", "killed-by-user": "stopped"}
_CANCEL_LIMIT = 6  # seconds, which is more than the grace
_IMPORTING = 3  # seconds from when a stock RQ worker takes a job until the job has a record
_PLAIN_TAKES = 3  # seconds from a plain task's last sign of life until it has been acknowledged and its result stored


@dataclass
class Evidence:
    events: list
    records: dict
    """By job id: `JobRecord.to_dict()`, or None."""
    queue: dict
    """By job id: the queue's own verdict ("ok", "failed", "stopped" or None), and its stored result."""
    survivors: list
    """The events whose process is still alive."""
    jobs_per_process: int = 1
    """The workers' `max_jobs_per_process`."""


def check(evidence):
    """Every breach, as (kind, job id, detail)."""
    by_job = defaultdict(lambda: defaultdict(list))
    for event in evidence.events:
        by_job[event["job"]][event["event"]].append(event)
    world = by_job[None]  # the events of no job: faults, shutdowns, drains and the starts of workers
    breaches = [*_check_survivors(evidence, by_job), *_check_reuse(evidence), *placed.check_order(by_job)]
    breaches += [("worker that won't stop", None, one["worker"]) for one in world["shutdown"] if not one["exited"]]
    breaches += _check_quitting(evidence, world)
    for job, events in by_job.items():
        record, in_queue = evidence.records.get(job), evidence.queue.get(job, (None, None))
        found = [*_check_runs(events), *placed.check_devices(events, record)]
        found += kept.check(events, record, world["fault"])
        if events["submit"] and not _was_dropped_by_stock(events, record, world):
            found += _check_job(events, record, in_queue, world)
        if events["submit plain"]:
            found += _check_plain(events, in_queue, world["fault"])
        breaches += [(kind, job, detail) for kind, detail in found]
    return breaches


def _check_quitting(evidence, world):
    """A guarded worker that has begun to work goes only if it is killed or shut down."""
    ended = {pid for fault in world["fault"] for pid in fault["killed"] or ()}
    ended |= {shutdown["worker"] for shutdown in world["shutdown"]}
    starts = [event for event in evidence.events if event["event"] == "start"]
    for worker in world["worker"]:
        pid = worker["pid"]
        gone = [one["at"] for one in world["gone"] if one["pid"] == pid and one["at"] > worker["at"]]
        is_suspect = gone and pid not in ended and worker["flavour"] in ("guarded", "threads")
        if is_suspect and pid in timeline.kin(start for start in starts if worker["at"] < start["at"] < gone[0]):
            yield "worker that quit", None, worker["name"]


def served(evidence):
    """For each process, the starts of the attempts that it ran, in order."""
    starts = defaultdict(dict)
    for event in evidence.events:
        if event["event"] == "start":
            starts[tuple(event["process"])][event["job"], event["number"]] = event
    return [list(attempts.values()) for attempts in starts.values()]


def _may_be_kept(event, evidence):
    """Only the job's own process may outlive its attempt: with reuse on, after a return or an ordinary exception."""
    if evidence.jobs_per_process == 1 or event["event"] != "start":
        return False
    record = evidence.records.get(event["job"])
    if record is None:  # how it ended is unknown, and a lost record is a breach of its own
        return True
    return any(
        attempt["state"] == "succeeded" or (attempt["state"], attempt["reason"]) == ("failed", "exception")
        for attempt in record["attempts"]
        if attempt["number"] == event["number"]
    )


def _check_survivors(evidence, by_job):
    for event in evidence.survivors:
        if not _may_be_kept(event, evidence):
            yield "surviving process", event["job"], event["process"]
    for job, events in by_job.items():
        for process in (process for seen in events["seen"] for process in seen["alive"]):
            uses = [event for event in events["start"] + events["child"] if event["process"] == process]
            if not uses or not all(_may_be_kept(event, evidence) for event in uses):
                yield "surviving process", job, f"{process} lived when the end was recorded"


def _check_reuse(evidence):
    for starts in served(evidence):
        for count, (start, following) in enumerate(itertools.pairwise(starts), 1):
            if count >= evidence.jobs_per_process or not _may_be_kept(start, evidence):
                detail = f"{start['process']} ran it as its job {count}, and then {following['job']}"
                yield "wrongly reused process", start["job"], detail


def _check_runs(events):
    """What holds even for a job whose sending raised."""
    if events["overlap"]:
        yield "overlapping run", None
    numbers = [start["number"] for start in events["start"]]
    if len(set(numbers)) < len(numbers):
        yield "unrequested run", f"ran as attempts {numbers}"


def _check_plain(events, in_queue, faults):
    """A plain Celery task runs once and has its result, unless a fault strikes the worker as it has the task."""

    def receiver(moment):
        return [one["worker"] for one in events["received"] if one["at"] <= moment][-1:]

    def meets_shutdown(moment):
        """Stock Celery, too, may not acknowledge a task that its pool takes just as a warm shutdown begins."""
        theirs = [f for f in faults if f["name"] == "shut_down" and f["worker"] in receiver(moment)]
        return any(abs(shutdown["from"] - moment) < _PLAIN_TAKES for shutdown in theirs)

    def is_struck(since, until):
        """For the worker that was the last to receive it by then."""
        workers = receiver(since)
        theirs = timeline.holding_up(faults, workers)
        return bool(workers) and any(timeline.overlaps(f, since - timeline.RECOVERY, until) for f in theirs)

    for ran in events["ran"][:-1]:  # its acknowledgement may be lost
        if not (is_struck(ran["at"], ran["at"] + _PLAIN_TAKES) or meets_shutdown(ran["at"])):
            yield "unrequested run", f"a plain task ran {len(events['ran'])} times"
    if tuple(in_queue) != ("ok", events["submit plain"][0]["job"]):
        signs = [one["at"] for one in events["received"] + events["ran"]]
        if not signs or not is_struck(max(signs), max(signs) + _PLAIN_TAKES):
            yield "lost job", f"a plain task ran {len(events['ran'])} times, and the queue says {in_queue}"


def _was_dropped_by_stock(events, record, world):
    """Whether a stock RQ worker was killed as it had just taken the job, before jobguard had any part in that."""
    starts = [timeline.moment(attempt["started_at"]) for attempt in record["attempts"]] if record else []
    for taken in events["taken"]:
        stock = [one["pid"] for one in world["worker"] if (one["name"], one["flavour"]) == (taken["name"], "stock")]
        kills = [fault for fault in world["fault"] if fault["killed"] and fault["worker"] in stock]
        if all(start < taken["since"] for start in starts):
            return any(timeline.overlaps(kill, taken["since"], taken["since"] + _IMPORTING) for kill in kills)
    return False


def _check_job(events, record, in_queue, world):
    submit = events["submit"][0]
    if record is None or (record["state"] == "queued" and not record["attempts"]):
        yield "lost job", record and (record["waiting"] or record["message"])
        return
    state, attempts = record["state"], record["attempts"]
    if state in LIVE:
        yield "record left live", record["waiting"] or record["message"]
        return

    numbers = [start["number"] for start in events["start"]]
    reruns = Counter(attempt["state"] for attempt in attempts[:-1] if not _is_requeued(attempt, submit))
    if max(numbers, default=0) > len(attempts):
        yield "unrequested run", f"ran as attempts {numbers}, and the record has {len(attempts)}"
    elif any(count > submit["retry_on"].get(cause, 0) for cause, count in reruns.items()):
        yield "unrequested run", f"rerun after {dict(reruns)}"
    if reruns[state] < submit["retry_on"].get(state, 0) and not events["ask"]:
        yield "lost job", f"it was owed a retry after {state}"
    elif attempts and _is_requeued(attempts[-1], submit) and not events["ask"]:
        yield "lost job", "it was to be requeued after a shutdown"
    holdups = timeline.holding_up(world["fault"], timeline.kin(events["start"]))
    yield from placed.check_drains(record, world["drain"], holdups)
    for cancel in events["cancel"]:
        if any(timeline.undisturbed(cancel["at"], end["at"], holdups) > _CANCEL_LIMIT for end in events["return"]):
            yield "ignored cancel", "it ran to its end"
        if len(attempts) > cancel["attempts"] + cancel["just_taken"]:
            yield "unrequested run", "it started after a cancel"

    for seen in events["seen"]:
        if seen["state"] != state:
            yield "changed terminal state", f"{seen['state']}, then {state}"

    for attempt in attempts:
        if not _is_explained(attempt, submit, events, world):
            yield "wrong cause", f"a {submit['kind']} job: {attempt['state']}: {attempt['message']}"
    is_cancelled = state == "killed-by-user" and events["ask"]
    if state != (attempts[-1]["state"] if attempts else None) and not (is_cancelled or _lost_its_pool(record, world)):
        yield "wrong cause", f"{state}: {record['message']}"

    verdict, result = in_queue
    if verdict != QUEUE_SAYS.get(state, "failed") or (state == "succeeded" and result != submit["job"]):
        yield "disagreement with the queue", f"{state}, and the queue says {verdict} ({result!r})"
    if bool(events["hook"]) != submit["has_hook"] or any(hook["state"] != state for hook in events["hook"]):
        yield "missed hook", [hook["state"] for hook in events["hook"]]


def _lost_its_pool(record, world):
    """Whether Celery's pool process was killed as it was given the job, which ends that with no attempt."""
    if record["state"] != "aborted" or "before it could start the job" not in record["message"]:
        return False
    ended = timeline.moment(record["ended_at"])
    kills = [fault for fault in world["fault"] if fault["name"] == "kill_runner"]
    return any(timeline.overlaps(kill, ended - timeline.RECOVERY, ended) for kill in kills)


def _is_requeued(attempt, submit):
    asks_for_it = KINDS[submit["kind"]][1].get("on_shutdown") == "requeue"
    return attempt["reason"] == "worker-shutdown" and (asks_for_it or _was_held_back(attempt))


def _was_held_back(attempt):
    return "The job had not started" in attempt["message"]


def _is_explained(attempt, submit, events, world):
    state = attempt["state"]
    if state == "killed-by-user":
        return bool(events["ask"])
    if state == "aborted":
        starts = [start for start in events["start"] if start["number"] == attempt["number"]]
        return _was_killed(attempt, starts, world["fault"]) or _was_stopped(attempt, starts, submit["kind"], world)
    if (state, attempt["reason"], attempt["host"]) == ("failed", "bad-options", "stock"):
        return submit["has_needs"]  # a stock RQ worker can hand nothing out
    if state == "succeeded" and not any(event["number"] == attempt["number"] for event in events["return"]):
        return False
    return (state, attempt["reason"]) == KINDS[submit["kind"]][0]


def _was_killed(attempt, starts, faults):
    # One that never got to write, or did so after losing its parents, can't say whose it was.
    is_known = any(len(start["above"]) == 3 for start in starts)
    in_time = [kill for kill in faults if kill["killed"] and timeline.overlaps(kill, *timeline.span(attempt))]
    return any(not is_known or timeline.kin(starts) & set(kill["killed"]) for kill in in_time)


def _was_stopped(attempt, starts, kind, world):
    """A drain with `now` stops any job of its host. A warm shutdown stops its worker's jobs that listen or wait."""
    stops = [drain for drain in world["drain"] if drain["now"]]
    if kind in LISTENING or (_was_held_back(attempt) and not starts):
        stops += [one for one in world["shutdown"] if not starts or one["worker"] in timeline.kin(starts)]
    return attempt["reason"] == "worker-shutdown" and any(
        stop["host"] == attempt["host"] and timeline.overlaps(stop, *timeline.span(attempt)) for stop in stops
    )
