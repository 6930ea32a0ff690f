"""`jobguard drain`."""

from __future__ import annotations

import difflib
import time

import click

from jobguard._cli.common import Exit, redis_option
from jobguard._engine.client import Client
from jobguard._model.errors import StoreUnavailable
from jobguard._model.text import one_line
from jobguard._present import explain
from jobguard._present.complaints import complain
from jobguard._store import fleet
from jobguard._store.outages import LONGEST_FOR_READERS
from jobguard._store.store import Store

_LOOK_EVERY = 0.5


@click.command()
@click.argument("host")
@click.option("--reason", "-r", metavar="TEXT", help="Why, for whoever finds the host drained.")
@click.option("--now", is_flag=True, help="Also stop its running jobs, as a shutdown of their worker would.")
@click.option("--wait", is_flag=True, help="Return only when the host is empty.")
@redis_option
def drain(host: str, reason: str | None, now: bool, wait: bool, redis_url: str | None) -> Exit:
    """Have a host start no more jobs, and let those that are running finish.

    HOST is as `jobguard workers` shows it. The drain outlives restarts, until `jobguard undrain`.

    \b
    Example:
      jobguard drain gpu-3 --reason "new driver" --wait
      jobguard drain gpu-3 --now
    """
    client = Client(redis_url)
    known = {worker.host for worker in client.list_workers()}
    client.drain(host, reason=reason, now=now)
    try:
        fate = "are being stopped" if now else "may finish"
        click.echo(f"{host} is draining: it starts no jobs, and running ones {fate}.")
        if host not in known:
            # The likeliest come first, since a large fleet's names are not all shown.
            names = difflib.get_close_matches(host, known, n=len(known), cutoff=0) if known else []
            others = f"Known hosts: {explain.some_of(names)}." if names else "No host has one."
            complain(f"No worker is known on {host}, so check the name. {others}")
        return _wait_until_empty(client._store, host) if wait else Exit.OK
    except KeyboardInterrupt:
        complain(f"No longer waiting. {host} stays drained until `jobguard undrain`.")
        return Exit.INTERRUPTED


def _wait_until_empty(store: Store, host: str) -> Exit:
    shown: list[str] = []
    away_since = None
    while True:
        try:
            job_ids = _occupants(store, host)
            state, _ = fleet.closed_hosts(store).get(host, (None, None))
        except StoreUnavailable as error:
            if away_since is None:
                away_since = time.monotonic()
                complain(f"{one_line(error)} Trying again.")
            elif time.monotonic() - away_since > LONGEST_FOR_READERS:
                raise
        else:
            away_since = None
            # A script goes on to reboot the host, which is not safe if that may start a job at any moment.
            if state != "draining":
                complain(f"{host} is no longer drained: it was undrained, or Redis has lost its data.")
                return Exit.PROBLEM
            if not job_ids:
                click.echo(f"{host} is empty.")
                return Exit.OK
            if job_ids != shown:
                shown = job_ids
                click.echo(f"Waiting for {explain.some_of(job_ids)}.")
        time.sleep(_LOOK_EVERY)


def _occupants(store: Store, host: str) -> list[str]:
    """The jobs that are held there, and those whose processes may still be: a kept one, or a frozen worker's."""
    store.find_lost()  # if the host's last worker has died, nobody else may be looking
    held = [job_id for (at, _), job_ids in fleet.held_jobs(store).items() if at == host for job_id in job_ids]
    return sorted({*held, *fleet.booked_jobs(store, host)})
