"""Import it in a worker, and a guardian gives up at once on a job that it has to kill, as on one stuck in a driver.

It is then slow to exit, as a large process is.
"""

import time

from jobguard._process import guardian
from jobguard._process.ending import stopping

_serve = guardian._Guardian.serve


def _serve_and_linger(self):
    _serve(self)
    time.sleep(1)


stopping._UNKILLABLE = float("-inf")
guardian._Guardian.serve = _serve_and_linger
