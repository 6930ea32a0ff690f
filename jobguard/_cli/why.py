"""`jobguard why`."""

from __future__ import annotations

from dataclasses import replace

import click

from jobguard._cli import screen
from jobguard._cli.common import attempt_numbered, json_option, print_json, redis_option, redis_url_from_environment
from jobguard._cli.terminal import Terminal
from jobguard._engine.client import Client
from jobguard._present import advice, explain
from jobguard._present.comparison import comparison
from jobguard._present.remedies import Advice
from jobguard._store import health


@click.command()
@click.argument("job_id")
@click.option("--full", is_flag=True, help="Show every attempt, and all the output and stack that were kept.")
@click.option("--attempt", "number", metavar="N", type=click.IntRange(1), help="Explain this earlier attempt.")
@json_option
@redis_option
def why(job_id: str, full: bool, number: int | None, as_json: bool, redis_url: str | None) -> None:
    """Explain how a job ended, or where it stands.

    It shows the cause, the evidence, the memory curve against the limit, what the attempts have in
    common, the last output of both streams, the stack, and a next step with the command for it.

    \b
    Example:
      jobguard why 3f2a9c1e-7b4d-4e0a-9a51-6c2d8e5f1b07
      jobguard why nightly-42 --attempt 1
      jobguard why nightly-42 --json | jq .next_step
    """
    client = Client(redis_url)
    record = client.get(job_id)
    known = client._reader.circumstances(record)
    if full_redis := None if record.state.terminal else health.why_full(client._store):
        record = replace(record, unresponsive=False)  # its worker's heartbeats are being refused
    if number and explain.is_past(attempt := attempt_numbered(record, number), record):
        subject = screen.Subject.of_attempt(attempt, record, known)
    elif full_redis:
        subject = screen.Subject(record, known, Advice(full_redis))
    else:
        subject = screen.Subject.of_job(record, known)
    step = subject.step and _for_this_redis(subject.step, redis_url)
    if not as_json:
        screen.show(replace(subject, step=step), Terminal(), full=full)
        return
    explanation = {
        "evidence": [{"label": label, "text": text} for label, text in explain.evidence(subject.record, known.now)],
        "comparison": comparison(record),
        "next_step": step and str(step),
        "command": step and step.command_line,
        "advice": [{"attempt": one.number, "text": advice.for_attempt(one, record, known)} for one in record.attempts],
    }
    print_json({**record.to_dict(), **explanation})


def _for_this_redis(step: Advice, url: str | None) -> Advice:
    """A command that is copied has to reach the Redis that the flag named. A password is never printed."""
    if not step.command or not url or url == redis_url_from_environment():
        return step
    if "@" in url or "?" in url or not url.isprintable():
        return replace(step, text=f"{step.text} Add your --redis-url to this command:")
    return replace(step, command=(*step.command[:2], "-u", url, *step.command[2:]))
