"""Private servers for the tests, the benchmarks and the demo.

Each is a context manager. It listens on loopback on a port of its own, never touches a server that was
already running, and ends with the process that started it. Programs come from this machine, or else from
conda-forge, into `.servers/`.
"""

from devtools.servers._programs import Unavailable
from devtools.servers._redis import RedisServer
from devtools.servers._skipping import skip_if_unavailable

__all__ = ["RedisServer", "Unavailable", "skip_if_unavailable"]
