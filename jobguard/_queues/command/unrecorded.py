"""Running a command with no Redis. Its record is made in this process."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from jobguard._engine import disposition
from jobguard._job import scratch
from jobguard._model import records
from jobguard._model.dispositions import Rerun
from jobguard._model.errors import ConfigError
from jobguard._model.options import Options, changed
from jobguard._model.placing import Needs
from jobguard._model.records import JobRecord, as_previous, plain
from jobguard._model.settings import Settings
from jobguard._process.messages import Ended, News
from jobguard._process.plan import Limits, Plan, Terms
from jobguard._process.supervisor import supervise
from jobguard._queues.command.attempts import announce_retry, attempt_of, record_of, reviewed
from jobguard._queues.command.relay import Relay
from jobguard._store.requests import Job


def run(command: Sequence[str], job: Job, options: Options, relay: Relay) -> JobRecord:
    def on_news(news: News | Ended) -> None:
        if isinstance(news, News):
            relay.on_news(news)

    if Needs.of(options):
        raise ConfigError("GPUs and RAM are handed out through Redis. Give -u URL, or set JOBGUARD_REDIS_URL.")
    attempts: list[records.Attempt] = []
    settings, remembered = Settings.from_environment(), None
    retried: Counter[str] = Counter()
    scratch.sweep()
    while True:
        number, started = len(attempts) + 1, time.time()
        current = {"job_id": job.id, "number": number, "previous": plain(as_previous(attempts))}
        gpus = "" if options.needs_gpus == 0 else None
        terms = Terms(Limits.of(options), attempt=current, remembered=remembered, cgroups=settings.cgroups, gpus=gpus)
        with supervise(Plan(command, terms), job.name or job.id) as supervised:
            relay.attach(supervised)
            report = reviewed(supervised.wait(on_news, relay.on_tick), relay)
        policy, remembered = disposition.policy_for(options, settings), report.remembered or remembered
        attempts.append(attempt_of(number, started, report))
        then = disposition.dispose(report.ending, policy, retried, asked=report.outcome.interpretation.asked)
        if then.rerun == Rerun.NONE:
            return record_of(job, attempts, remembered)
        retried[report.ending.state] += 1
        options = changed(options, then.grown or {})
        announce_retry(number, report.ending)
