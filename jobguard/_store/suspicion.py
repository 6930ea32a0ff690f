"""Finding that what looks like an outage is one write's own failure, which no waiting cures.

A result may be larger than all that Redis has free, a database may refuse one row, and the application's own code may
run in the middle of the write and call another Redis. Each would hold its slot for ever. `Closing.write` uses this.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from redis import Redis

from jobguard._model.units import format_duration
from jobguard._store import outages
from jobguard._store.store import try_a_write

log = logging.getLogger("jobguard")

_LONGEST = 600.0  # a result may stand for days of work, and records that expire may yet make room for it
_LONGEST_PAUSE = 5.0


class Suspicion:
    """Put it around each try at the write."""

    def __init__(self, client: Redis | None, probe: Callable[[], object] | None) -> None:
        self._client, self._probe = client, probe
        self._failed_at: float | None = None
        self._failed_for = 0.0
        """For how long the write has kept failing while its server has worked."""
        self.is_foreign = False
        """The error is another Redis's."""
        self.refusal: str | None = None
        """For people, once the write has failed for too long."""

    def back_off(self, give_up: Callable[[], bool]) -> None:
        """Before each try, which may send a large result again."""
        until = time.monotonic() + min(_LONGEST_PAUSE, self._failed_for / 4)
        while time.monotonic() < until and not give_up():
            time.sleep(0.25)

    def __enter__(self) -> None:
        return

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not outages.is_outage(error):
            return
        if not self._server_works():
            self._failed_at, self._failed_for = None, 0.0
        elif self._client and outages.is_from_another(error, self._client):
            self.is_foreign = True
        else:
            now = time.monotonic()
            # A longer gap may have been a true outage, which kept the write from being tried.
            self._failed_for += min(now - (self._failed_at or now), 2 * _LONGEST_PAUSE)
            self._failed_at = now
        if self._failed_for > _LONGEST:
            tried = f"Writing the queue's record failed for {format_duration(_LONGEST)}"
            self.refusal = f"{tried}, though its server works: {outages.gist(error)}"

    def _server_works(self) -> bool:
        try:
            if self._client:
                try_a_write(self._client)
            elif self._probe:
                self._probe()
        except Exception as error:
            log.debug("The server of the queue's record is away: %r", error)
            return False
        return True
