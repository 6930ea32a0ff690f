"""A witness of Celery's Redis transport, which pops a message before it notes it as unacknowledged.

A fault between the two loses the message before any code of jobguard's has seen it. To tell such a loss from one
of ours, the ledger says when a message is about to enter its queue, and when the transport has noted it.
"""

import contextlib
import functools
import os
from unittest import mock

from kombu.transport import redis

from tests.soak import ledger


@contextlib.contextmanager
def witnessed(folder):
    def log(event, headers):
        if "id" in headers:
            ledger.write(folder, event, headers["id"])

    def queuing(method, position):
        @functools.wraps(method)
        def call(*args, **kwargs):
            log("queuing", args[position]["headers"])
            return method(*args, **kwargs)

        return call

    def append(qos, message, tag, stock=redis.QoS.append):
        stock(qos, message, tag)
        log("noted", message.headers)

    with (
        mock.patch.object(redis.Channel, "_put", queuing(redis.Channel._put, 2)),
        mock.patch.object(redis.Channel, "_do_restore_message", queuing(redis.Channel._do_restore_message, 1)),
        mock.patch.object(redis.QoS, "append", append),
    ):
        yield


def was_never_noted(events, job):
    """Whether the job's message last entered its queue, and no worker has noted it since."""
    moves = [event["event"] for event in events if event["job"] == job and event["event"] in ("queuing", "noted")]
    return moves[-1:] == ["queuing"]


if __name__ in os.environ.get("TEST_PRELOAD", ""):
    _for_the_workers_life = witnessed(".")
    _for_the_workers_life.__enter__()
