"""Passing a guardian's news of a job on to the store. It runs in the attempt's thread.

That thread also has to hear the job's end. So while Redis is away nothing here waits for it: what could not be stored
goes with a later heartbeat, or stays in the journal.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from jobguard._engine.adapter import Adapter
from jobguard._engine.journal import Journal
from jobguard._engine.recording import encoded_evidence
from jobguard._model.errors import StoreUnavailable
from jobguard._process.messages import News, Report
from jobguard._store.lease import Lease

log = logging.getLogger("jobguard")

_JUST_NOW = 5.0
_BETWEEN_MISSES = 0.5


class Relay:
    def __init__(self, adapter: Adapter, lease: Lease, label: str) -> None:
        self._adapter, self._lease, self._label = adapter, lease, label
        self._journal = Journal(lease, took_over=adapter.is_successor)

    @property
    def is_in_outage(self) -> bool:
        return self._since_missed_beat < _JUST_NOW

    @property
    def _since_missed_beat(self) -> float:
        return time.monotonic() - self._lease.heartbeat.last_missed_beat

    def add(self, news: News) -> None:
        lease = self._lease
        if news.progress:
            lease.note(progress=news.progress.encode())
        if news.evidence:
            lease.note(evidence=encoded_evidence(news.evidence), epitaph=news.epitaph)
        if news.memory:
            lease.note(memory=str(news.memory))
        if news.remembered:
            lease.note(remembered=news.remembered)
            self.store_now("what it remembers", lease.beat)
        self._journal.add(news)

    def save_journal(self) -> None:
        """Between two looks at the guardian's news, and never amid them: what the job remembers may be next."""
        if self._journal.has_news and not self.is_in_outage:
            self.store_now("its log", self._journal.save)

    def store_now(self, what: str, save: Callable[[], object]) -> None:
        """Unless Redis is away, and this would only wait for a timeout."""
        try:
            if self._since_missed_beat > _BETWEEN_MISSES:
                save()
        except StoreUnavailable as error:
            log.debug("Job %s: %s is stored later. %s", self._label, what, error)

    def finish(self, report: Report) -> None:
        """Call it before the ending is recorded, so that whoever follows the log has all of it by then."""
        self._journal.add(report)
        try:
            self._finish_journal()
        except StoreUnavailable as error:
            log.debug("Job %s: the end of its log is lost. %s", self._label, error)

    def _finish_journal(self) -> None:
        """It waits out an outage, but tries only once more: the link may be too slow for it, and not for the ending."""
        try:
            self._journal.save(is_last=True)
        except StoreUnavailable:
            self._adapter.through_outage(self._lease.beat)
            self._journal.save(is_last=True)
