"""`jobguard cancel`."""

from __future__ import annotations

from typing import Any

import click

from jobguard._cli import bulk_cancel, filters
from jobguard._cli.common import Exit, by_option, client_for, json_option, print_json, redis_option, rq_url_option
from jobguard._engine.arguments import checked_id
from jobguard._model.options import checked, parse_option
from jobguard._model.records import JobRecord
from jobguard._model.text import one_line
from jobguard._model.units import parse_duration
from jobguard._present import figures
from jobguard._present.complaints import complain


@click.command()
@click.argument("job_ids", metavar="[JOB_ID]...", nargs=-1)
@filters.options("queued, running or stopping; or live, for all three.")
@click.option("--yes", "-y", is_flag=True, help="Don't ask before cancelling by a filter.")
@click.option("--reason", "-r", metavar="TEXT", help="Why, for the record.")
@by_option
@click.option("--grace", metavar="DURATION", help="Time until it is killed, in place of the job's own. 0 kills now.")
@click.option("--wait", is_flag=True, help="Return only when the jobs have ended.")
@click.option("--timeout", metavar="DURATION", help="Wait, but no longer than this.")
@json_option
@rq_url_option
@redis_option
def cancel(
    job_ids: tuple[str, ...],
    yes: bool,
    reason: str | None,
    by: str | None,
    grace: str | None,
    wait: bool,
    timeout: str | None,
    as_json: bool,
    rq_url: str | None,
    redis_url: str | None,
    **given: Any,
) -> Exit:
    """Stop jobs, or keep them from starting.

    Give ids, or filters for every live job that matches them all. With filters it shows what they
    match, and on a terminal asks first.

    A job that has ended stays as it is. The request for an unknown id is kept, so that the job never
    starts, but the exit code is then 3, since the id may be mistyped.

    \b
    Example:
      jobguard cancel nightly-42 --reason "wrong dataset" --wait
      jobguard cancel nightly-42 nightly-43 --grace 0
      jobguard cancel --tag sweep-7 --reason "bad split"
    """
    # All of it is checked first, so that a slip doesn't leave half of the jobs cancelled.
    wanted = [checked_id(job_id) for job_id in dict.fromkeys(job_ids)]
    seconds = parse_option("grace", grace, "--grace")
    patience = None if timeout is None else checked("--timeout", timeout, parse_duration, "2m")
    waits = wait or patience is not None

    selection = filters.selection(**given)
    if selection != filters.selection():
        if wanted:
            raise click.UsageError("Give either job ids or filters, and not both.")
        order = bulk_cancel.Order(selection, reason, by, seconds, asks=not yes, waits=waits, patience=patience)
        return bulk_cancel.carry_out(order, client_for(redis_url, rq_url), as_json=as_json)
    if not wanted:
        raise click.UsageError("Give a job id, or a filter such as --tag.")

    client, records = client_for(redis_url, rq_url), []
    for job_id in wanted:
        records.append(client.cancel(job_id, reason=reason, by=by, grace=seconds))
        if not as_json:
            _print(records[-1])
    if any(record.state.terminal for record in records):  # its id may be waiting to run again
        filters.note_blindness(client, selection)
    if waits:  # the answer for a Celery group is the record of just one of its members
        groups = [job_id for job_id, record in zip(wanted, records, strict=True) if record.id != job_id]
        members = {one for group in groups for one in client._store.members_of(group)} - {one.id for one in records}
        records += [one.record for one in client._store.read_together(sorted(members)).values() if one.cancel_requested]
        live, ended = [record.id for record in records if not record.state.terminal], {}
        for job_id, record in bulk_cancel.wait_for_each(client, live, patience):
            ended[job_id] = record
            if not as_json:
                _print(record)
        records = [ended.get(record.id, record) for record in records]
    if as_json:
        print_json([record.to_dict() for record in records])
    if waits and (late := [record.id for record in records if not record.state.terminal]):
        complain(f"Still stopping after {timeout}: {', '.join(late)}. Cancel with --grace 0 to kill at once.")
        return Exit.STILL_RUNNING
    return Exit.NOT_FOUND if any(record.name is None for record in records) else Exit.OK


def _print(record: JobRecord) -> None:
    standing = figures.status(record) if record.cancel else f"had already ended as {figures.status(record)}"
    click.echo(f"{record.id}: {standing}. {one_line(record.message, 2000)}")
