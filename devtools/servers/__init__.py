"""Private servers for the tests, the benchmarks and the demo.

Each is a context manager. It listens on loopback on a port of its own, never touches a server that was
already running, and ends with the process that started it. Programs come from this machine, or else from
conda-forge, into `.servers/`.
"""

from devtools.servers._postgres import PostgresServer
from devtools.servers._programs import Unavailable
from devtools.servers._proxy import Proxy
from devtools.servers._rabbit import RabbitServer
from devtools.servers._redis import RedisServer
from devtools.servers._sentinel import SentinelGroup
from devtools.servers._skipping import skip_if_unavailable

__all__ = [
    "PostgresServer",
    "Proxy",
    "RabbitServer",
    "RedisServer",
    "SentinelGroup",
    "Unavailable",
    "skip_if_unavailable",
]
