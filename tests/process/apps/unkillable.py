"""Import it in a worker, and a guardian gives up at once on a job that it has to kill, as on one stuck in a driver."""

from jobguard._process.ending import stopping
from tests.process.apps.rq_app import *  # noqa: F403  (it takes that module's place as the worker's settings)

stopping._UNKILLABLE = -1
