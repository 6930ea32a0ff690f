"""`jobguard web`: the job pages and /metrics under waitress."""

from __future__ import annotations

import logging
import signal
import socket
import sys

import click

from jobguard._cli.common import redis_option
from jobguard._model.errors import ConfigError
from jobguard._model.settings import check_environment

_THREADS = 8  # a request may wait 3 s while a lost worker is confirmed


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8477, show_default=True, help="0 picks a free one.")
@click.option("--read-only", is_flag=True, help="Refuse to cancel or resume jobs.")
@click.option("--allow-host", metavar="NAME", multiple=True, help="A host name that people reach it by. Repeatable.")
@redis_option
def web(host: str, port: int, read_only: bool, allow_host: tuple[str, ...], redis_url: str | None) -> None:
    """Serve the job pages, and /metrics for Prometheus.

    It listens on any address but loopback only if JOBGUARD_WEB_TOKEN is set. People then sign in with
    that token, and Prometheus sends it as a bearer token.

    \b
    Example:
      jobguard web
      jobguard web --host 0.0.0.0 --allow-host jobs.example.com --read-only
    """
    try:
        import waitress

        from jobguard._web.access import MAKE_A_TOKEN, is_loopback, token_from_environment
        from jobguard._web.app import create_app
    except ImportError:
        raise ConfigError("The web page needs Flask and waitress. Install jobguard's `web` extra.") from None

    check_environment()
    token = token_from_environment()
    if not token and not is_loopback(host):
        raise ConfigError(
            f"--host {host} would let other machines read and cancel jobs. Set JOBGUARD_WEB_TOKEN first. {MAKE_A_TOKEN}"
        )
    shown = f"[{host}]" if ":" in host else host
    allowed = [*allow_host, shown] if token and host else allow_host
    app = create_app(redis_url, token=token, read_only=read_only, allowed_hosts=allowed)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ConfigError(f"Can't listen on {shown}:{port}: {cause}. Try another --host or --port.") from None

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of every request that has to wait
    # A container's first process ignores SIGTERM unless it has a handler, so `docker stop` would have to kill it.
    signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(0))
    click.echo(f"Serving jobs at http://{shown}:{listener.getsockname()[1]}/" + (" (read-only)" if read_only else ""))
    waitress.serve(app, sockets=[listener], threads=_THREADS, ident="jobguard", max_request_body_size=1 << 20)
