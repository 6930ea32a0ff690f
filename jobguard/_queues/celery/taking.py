"""Taking a message from a Redis broker in a way that no fault can lose it.

kombu pops a message with BRPOP, and notes it as unacknowledged only once it has arrived. A worker that dies or loses
its connection in between loses it for good. Here each BRPOP of the consumer's is replaced as it is sent:

- A script pops the next message and notes it, in one step.
- A script can't wait. So once the queues are empty, BRPOPLPUSH waits, and moves what comes to a list that all workers
  share. Each run of the script notes what it finds there, whoever moved it.
- BRPOPLPUSH waits on one list. A `Waker` ends the wait when a message comes to any other.

A noted message that nobody acknowledges is kombu's to restore, after the visibility timeout.

The worker fits this to each new connection, and kombu then calls it, in the loop of the worker's main process.
"""

from __future__ import annotations

import enum
import json
import logging
import time

import redis
from kombu.utils import json as kombu_json

from jobguard._queues import waking
from jobguard._queues.celery import internals
from jobguard._queues.celery.internals import Message, RedisChannel, RedisConnection, TaskConsumer

log = logging.getLogger("jobguard")

_LATE = 0.9  # of the visibility timeout, since each worker measures that by its own clock
_FRESH = 0.1  # an older note is written again, so that the visibility timeout runs from the delivery

_FIELDS = """
local function fields(message)
  local properties = cjson.decode(message).properties
  local route = properties.delivery_info
  assert(route.exchange and route.routing_key and type(properties.delivery_tag) == 'string')
  return properties.delivery_tag, cjson.encode(route.exchange) .. ',' .. cjson.encode(route.routing_key)
end
"""
_WAS_NOTED = _FIELDS + "return pcall(fields, ARGV[1]) and not redis.call('LPOS', KEYS[1], ARGV[1])"
# The note goes first, since a full Redis refuses a script only at its first write. There may be none.
_GIVE_BACK = f"""{_FIELDS}
local readable, tag = pcall(fields, ARGV[1])
redis.call('HDEL', KEYS[2], readable and tag or '')
redis.call('ZREM', KEYS[3], readable and tag or '')
redis.call('RPUSH', KEYS[1], ARGV[1])
"""
_TAKE = f"""{_FIELDS}
local moved, unacked, index = KEYS[1], KEYS[2], KEYS[3]

local function note(message)
  local readable, tag, route = pcall(fields, message)
  if not readable then return end  -- it fares as in stock Celery
  redis.call('HSET', unacked, tag, '[' .. message .. ',' .. route .. ']')
  redis.call('ZADD', index, ARGV[1], tag)
  return tag
end

for _ = 1, redis.call('LLEN', moved) do note(redis.call('RPOP', moved)) end
for i = 4, #KEYS do
  local message = redis.call('LINDEX', KEYS[i], -1)
  if message then
    local tag = note(message)  -- first, since a full Redis refuses a script only at its first write
    redis.call('LTRIM', KEYS[i], 0, -2)
    return {{KEYS[i], message, tag}}
  end
end
"""


class _Step(enum.Enum):
    """What is sent in the place of a BRPOP."""

    TAKE = enum.auto()  # the script
    WAIT = enum.auto()  # BRPOPLPUSH, once the script has found nothing
    REST = enum.auto()  # while Redis is full
    STOCK = enum.auto()  # for good, if Redis refuses our commands


_wakers: list[waking.Waker] = []  # that of the latest connection


def take_safely(tasks: TaskConsumer) -> None:
    """Fit this to a task consumer, if it is on the Redis transport and acknowledges messages."""
    while _wakers:  # Celery abandons a connection that it has lost, and doesn't always close its channels
        _wakers.pop().stop()
    if (channel := RedisChannel(tasks.channel)).notes_messages:
        channel.keep_pool()
        _wakers.append(waking.Waker(channel.other_client()))
        _Taking(tasks, _wakers[-1])


class _Taking:
    """kombu still chooses the lists, their order and the moment, and gets answers in BRPOP's shape."""

    def __init__(self, tasks: TaskConsumer, waker: waking.Waker) -> None:
        channel = self._channel = RedisChannel(tasks.channel)
        self._tasks, self._waker = tasks, waker
        self._prefix = channel.key_prefix
        unacked, index = channel.note_keys
        names = f"{unacked}:jobguard", unacked, index
        self._moved, *self._notes = (self._prefix + name for name in names)
        self._next = _Step.TAKE
        self._sent: _Step | None = None
        self._sent_at = 0.0
        self._waited_on = self._last_used = ""
        self._used: set[str] = set()
        self._delivering: bytes | None = None
        self._noted: str | None = None
        """The tag of the message being delivered, if the script's note of it is fresh enough to stand."""
        self._stock_note = channel.replace_note(self._note)
        self._stock_read = channel.replace_read(self._read)
        self._stock_start = channel.replace_start(self._start)
        self._stock_parse = channel.replace_parse(self._parse)

    def _start(self, *args: object, **kwargs: object) -> None:
        self._sent = self._noted = None
        # Another consumer on this channel may never acknowledge what we would note.
        is_shared = not internals.consumer_tags(self._tasks).keys() >= self._channel.active_queues
        if self._next is _Step.STOCK or is_shared:
            self._stock_start(*args, **kwargs)
            return
        with self._channel.replacing_brpop(self._instead):
            self._stock_start(*args, **kwargs)

    def _instead(self, lists: tuple[str, ...], timeout: float) -> tuple[object, ...]:
        self._sent, self._sent_at = self._next, time.time()
        if self._sent is _Step.TAKE:
            return self._script(*lists)
        if self._sent is _Step.REST:
            return "BRPOP", f"{self._moved}:nothing", 1
        # Only a list that nothing outranks may be waited on, or its message could overtake one that came earlier.
        peers = lists[: len(self._channel.active_queues)]  # those of the top priority
        takes_turns = self._channel.is_round_robin
        self._waited_on = self._last_used if takes_turns and self._last_used in peers else lists[0]
        wait = self._waker.watch(self._channel.reading_client, set(lists) - {self._waited_on})
        if len(self._used.union(peers)) == 1:  # no other list is in use, so even with no waker a poll isn't worth it
            wait = waking.LONG_WAIT
        return "BRPOPLPUSH", self._waited_on, self._moved, min(timeout or wait, wait)

    def _script(self, *lists: str) -> tuple[object, ...]:
        return "EVAL", _TAKE, 3 + len(lists), self._moved, *self._notes, *lists, time.time()

    def _note(self, message: Message, tag: str) -> None:
        noted, self._noted = self._noted, None
        if noted is not None and tag == noted:  # so kombu needn't write it to Redis again
            self._channel.track_locally(message, tag)
        else:
            self._stock_note(message, tag)

    def _read(self, **options: object) -> object:
        try:
            return self._stock_read(**options)
        except Exception:
            if self._delivering is not None and not self._is_readable(self._delivering):
                self._drop(self._delivering)
            raise
        finally:
            self._delivering = self._noted = None

    def _drop(self, raw: bytes) -> None:
        """Delete the note of a message that kombu can't read, or it would come back to fail worker after worker."""
        try:
            self._channel.ack(str(json.loads(raw)["properties"]["delivery_tag"]))
        except Exception as error:  # one with no tag was never noted
            log.debug("Could not acknowledge an unreadable message: %r", error)

    def _is_readable(self, raw: bytes) -> bool:
        try:
            message = self._channel.message_from(kombu_json.loads(raw.decode(errors="replace")))
            return bool(message.delivery_info.keys() >= {"exchange", "routing_key"})
        except Exception as error:
            log.debug("kombu can't read a message: %r", error)
            return False

    def _parse(self, connection: RedisConnection, command: str, **options: object) -> object:
        if command != "BRPOP" or self._sent is None:
            return self._stock_parse(connection, command, **options)
        sent, self._sent, self._next = self._sent, None, _Step.TAKE
        self._waker.end_wait()
        try:
            reply = internals.read_reply(connection)
        except redis.ResponseError as error:
            self._on_refusal(error)
            return None
        if not reply:
            self._next = _Step.WAIT if sent is _Step.TAKE else _Step.TAKE
            return None
        source, message, *tag = (self._waited_on.encode(), reply) if sent is _Step.WAIT else reply
        # An answer lies unread while the worker is frozen, shutting down, or in a task on the solo pool.
        age = time.time() - self._sent_at
        is_late = age > waking.LONG_WAIT and age >= _LATE * self._channel.visibility_timeout
        if is_late and internals.ask(connection, "EVAL", _WAS_NOTED, 1, self._moved, message):
            return None  # kombu restores it, and may have done so for another worker already
        if sent is _Step.WAIT:  # noted now, since a note that came after the acknowledgement would bring it back
            internals.ask(connection, *self._script())
        # The gate has paused since this read began. kombu would return the message to the back of its queue.
        if not self._channel.active_queues:
            internals.ask(connection, "EVAL", _GIVE_BACK, 3, source, *self._notes, message)
            return None
        self._last_used, self._delivering = source.decode(), message
        self._noted = tag[0].decode(errors="replace") if tag and age < _FRESH else None
        self._used.add(self._last_used)
        self._waker.note_job()
        return self._last_used.removeprefix(self._prefix), message

    def _on_refusal(self, error: redis.ResponseError) -> None:
        if "maxmemory" in str(error):
            self._next = _Step.REST
        elif not waking.is_refused_for_good(error):
            raise error  # as in a failover, after which Celery reconnects
        else:
            self._next = _Step.STOCK
            log.warning(
                "The broker refuses the commands with which jobguard takes messages (%s). They are taken as in stock "
                "Celery, where a fault at that moment loses one. "
                "Use Redis 6.2 or later, and allow EVAL and BRPOPLPUSH.",
                error,
            )
