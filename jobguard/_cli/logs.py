"""`jobguard logs`."""

from __future__ import annotations

import contextlib
import itertools

import click

from jobguard._cli.common import redis_option
from jobguard._cli.following import Follower
from jobguard._engine.client import Client
from jobguard._present import figures
from jobguard._present.complaints import complain


@click.command()
@click.argument("job_id")
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the job, or the given attempt, has ended.")
@click.option(
    "--stream", type=click.Choice(["stdout", "stderr"]), help="Only this stream. Default: both, as they came."
)
@click.option("--attempt", "number", metavar="N", type=click.IntRange(1), help="This attempt. Default: the latest.")
@redis_option
def logs(job_id: str, follow: bool, stream: str | None, number: int | None, redis_url: str | None) -> None:
    """Print the output of a job.

    Of each attempt the first 256 KiB and the last 4 MiB are kept. A line in the log marks any gap.

    \b
    Example:
      jobguard logs nightly-42 --follow
      jobguard logs nightly-42 --attempt 1 --stream stderr
    """
    client = Client(redis_url)
    if follow:
        _follow(client, job_id, number, stream)
        return
    is_empty = True
    for passage in client._reader.passages(job_id, number, stream=stream):
        if passage.lines:
            click.echo("\n".join(passage.lines))
            is_empty = False
    if is_empty:
        whose = f"Attempt {number} of job {job_id}" if number else f"Job {job_id}"
        status = figures.status(client.get(job_id))
        complain(f"{whose} has no {stream or 'output'} on record. The job's state is {status}.")


def _follow(client: Client, job_id: str, number: int | None, stream: str | None) -> None:
    record, last = client.get(job_id), None
    if not record.attempts and not record.state.terminal:
        complain(f"Job {record.id} has not started yet. Waiting for it.")
    passages = client._reader.passages(
        job_id, number, follow=True, stream=stream, on_outage=lambda error: complain(f"{error} Waiting for it.")
    )
    for started, own in itertools.groupby(passages, lambda passage: passage.attempt.number):
        if last:
            complain(f"Attempt {last.number} ended as {figures.status(last)}.")
        if last or not record.attempts:
            complain(f"Attempt {started} has started.")
        with contextlib.closing(Follower(stream)) as follower:
            for passage in own:
                follower.show(passage)
                last = passage.attempt
    record = client.get(job_id)
    if record.state.terminal and not number:
        complain(f"Job {record.id} ended as {figures.status(record)}. {record.message}")
    elif last:  # only that was asked for, or the id has been sent anew
        complain(f"Attempt {last.number} ended as {figures.status(last)}. {last.message}")
