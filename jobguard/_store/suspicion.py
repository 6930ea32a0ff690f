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


class Suspicion:
    """Put it around each try at the write."""

    def __init__(self, client: Redis | None, probe: Callable[[], object] | None) -> None:
        self._client, self._probe = client, probe
        self._alone_since: float | None = None
        """Since when the write has failed while its server has worked."""
        self.is_foreign = False
        """The error is another Redis's."""
        self.refusal: str | None = None
        """For people, once the write has failed for too long."""

    def __enter__(self) -> None:
        if self._alone_since is not None:  # each try may send a large result again
            time.sleep(min(5, (time.monotonic() - self._alone_since) / 4))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not outages.is_outage(error):
            return
        if not self._server_works():
            self._alone_since = None
        elif self._client and outages.is_from_another(error, self._client):
            self.is_foreign = True
        elif self._alone_since is None:
            self._alone_since = time.monotonic()
        elif time.monotonic() - self._alone_since > _LONGEST:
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
