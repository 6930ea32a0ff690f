"""`jobguard run`: any command as a supervised job."""

from __future__ import annotations

import logging
import os
import shutil
import signal
import uuid

import click

from jobguard._cli import option_flags, run_hook
from jobguard._cli.common import Exit, redis_option
from jobguard._engine.arguments import checked_id
from jobguard._engine.functions import configure
from jobguard._model import options
from jobguard._model.errors import StoreUnavailable
from jobguard._model.records import JobRecord
from jobguard._model.settings import Settings, check_environment
from jobguard._model.states import State
from jobguard._model.tags import parse_tags
from jobguard._model.text import one_line
from jobguard._present.circumstances import Circumstances
from jobguard._present.complaints import complain
from jobguard._process import inventory, linux
from jobguard._queues.command import recorded, unrecorded
from jobguard._queues.command.relay import Relay
from jobguard._store.requests import Job

# As `timeout`, `env` and the shells have them.
_TIMED_OUT, _NOT_STARTED, _NOT_EXECUTABLE, _NOT_FOUND = 124, 125, 126, 127


@click.command(context_settings={"allow_interspersed_args": False})
@option_flags.flags_for(option_flags.all_but("on_shutdown", "start_method", "max_jobs_per_process"))
@click.option("--id", "job_id", metavar="ID", help="The job's id. Default: a random one.")
@click.option("--name", metavar="NAME", help="The job's name. Default: the program's.")
@click.option("--tag", "-t", "tags", metavar="TAG", multiple=True, help="A tag to find the job by. Repeat it for more.")
@redis_option
@click.argument("command", metavar="-- COMMAND [ARGS]...", nargs=-1, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    job_id: str | None,
    name: str | None,
    tags: tuple[str, ...],
    redis_url: str | None,
    **given: str | None,
) -> int:
    """Supervise any command, with or without Redis.

    Signals, standard input and the exit status are passed on, and a bad ending is explained on stderr.
    Given a Redis URL, the job is recorded, without its arguments, and can be cancelled. Options that
    aren't given are read from variables such as JOBGUARD_MAX_MEMORY.

    \b
    Example:
      jobguard run --max-memory 8GiB --max-runtime 6h -- python train.py
      jobguard run -u redis://queue:6379/0 --id nightly-42 -- ./batch.sh
    """
    if not command:
        raise click.UsageError("No command was given. Put it after --.")
    check_environment()
    chosen = options.resolve(options.environment_layer(), options.parse_layer(option_flags.parsed(given)))
    job = Job(
        uuid.uuid4().hex[:12] if job_id is None else checked_id(job_id),
        one_line(name or os.path.basename(command[0]), 200),
        tags=options.checked("--tag", tags, parse_tags, "sweep-7") or None,
    )
    if shutil.which(command[0]) is None:
        exists = os.sep in command[0] and os.path.exists(command[0])
        complain(f"Can't run {command[0]!r}: {'it is not executable' if exists else 'there is no such program'}.")
        return _NOT_EXECUTABLE if exists else _NOT_FOUND

    linux.fill_standard_descriptors()  # before a connection to Redis can take the place of one
    _show_warnings()
    relay = Relay()
    try:
        if chosen.on_end:
            run_hook.check(chosen.on_end, relay)
        if redis_url:
            configure(redis_url)
            record = recorded.run(command, job, chosen, relay, redis_url, announce=job_id is None)
        else:
            record = unrecorded.run(command, job, chosen, relay)
    except (StoreUnavailable, OSError) as error:
        complain(f"The command was not started. {error}")
        return _NOT_STARTED
    _explain(record, chosen, relay)
    if chosen.on_end:
        run_hook.call(chosen.on_end, record, relay)
    relay.pass_on_interrupt()
    return _exit_status(record, relay)


def _show_warnings() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("jobguard: %(message)s"))
    handler.addFilter(lambda entry: not hasattr(entry, "jobguard_ending"))  # the explanation says that, and more
    logging.getLogger("jobguard").addHandler(handler)


def _explain(record: JobRecord, chosen: options.Options, relay: Relay) -> None:
    if record.state == State.SUCCEEDED or record.reason == "closed-pipe":
        return
    if relay.interrupted or not record.attempts:
        complain(record.message)
        return
    # Only now, so that a command which succeeds doesn't wait for rich to load.
    from jobguard._cli import screen
    from jobguard._cli.terminal import Terminal

    known = Circumstances(
        is_command=True,
        retry_on=chosen.retry_on,
        grows=bool(chosen.grow_memory_to),
        most_memory=inventory.host_memory(Settings.from_environment()),
    )
    try:
        terminal = Terminal(stderr=True)
        terminal.line()
        screen.show(screen.Subject.of_job(record, known), terminal)
    except OSError:  # the terminal or the log is gone, and the exit status still has to be the command's
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _exit_status(record: JobRecord, relay: Relay) -> int:
    if record.reason == "closed-pipe":
        return Exit.CLOSED_PIPE
    if record.reason == "not-started":
        return _NOT_STARTED
    status = relay.status
    if status is not None and (code := os.waitstatus_to_exitcode(status)):
        return code if code > 0 else 128 - code
    # The command said 0, which must not tell a script or a scheduler that cut-short work is done.
    if record.state == State.SUCCEEDED:
        return Exit.OK
    if record.state == State.OOM:
        return 128 + signal.SIGKILL
    if record.state == State.TIMEOUT:
        return _TIMED_OUT
    # A command that got the signal and then exited with 0 chose that status, so it stands. One that calls
    # should_stop() is told through that and never gets the signal, so its 0 only means that it returned early.
    answered = relay.signum and record.reason == "signal" and not relay.cooperative
    return Exit.OK if answered and status is not None else 128 + (relay.signum or signal.SIGTERM)
