"""What the gate does to the broker: pause, resume, renew a message, and give one back.

It hides how Redis, RabbitMQ and the other brokers differ in these. Only the gate calls it, in the loop of the worker's
main process, since kombu's channels are not safe for threads.
"""

from __future__ import annotations

import logging
import time
from queue import Empty

import kombu
from kombu.exceptions import ChannelError

from jobguard._queues.celery import envelope as _envelope
from jobguard._queues.celery import internals
from jobguard._queues.celery.envelope import Envelope
from jobguard._queues.celery.internals import BrokerChannel, BrokerConnection, Consumer, Message, RedisChannel

log = logging.getLogger("jobguard")

# A quorum queue drops a message after 20 redeliveries by default, so well before that it is sent anew.
_MOST_REDELIVERIES = 5
_STALE_READS = 5.0  # seconds in which a worker has read all that a dropped connection still held


def _deliveries(message: Message) -> int:
    """Only a quorum queue counts them."""
    return int(max(message.headers.get(name) or 0 for name in ("x-delivery-count", "x-acquired-count")))


def _is_fanout(queue: kombu.Queue) -> bool:
    return bool(queue.exchange and queue.exchange.type == "fanout")


def has_backlog(channel: BrokerChannel, queue: str) -> bool:
    # A passive declare finds no queue on Redis under a `global_keyprefix`, which kombu doesn't add to EXISTS.
    if channel.connection.client.transport.driver_type == "redis":
        return bool(RedisChannel(channel).length_of(queue))
    try:
        return bool(channel.queue_declare(queue=queue, passive=True).message_count)
    except ChannelError:  # there is no such queue
        return False


class Broker:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._tasks = internals.task_consumer(consumer)
        self.kind: str = consumer.connection.transport.driver_type
        self.paused = False
        self._queues_by_tag: dict[str, str] = {}
        self._publisher: BrokerConnection | None = None
        self._longest_silence = 2 * (consumer.connection.get_heartbeat_interval() or 0) if self.kind == "amqp" else 0
        self._turned_at, self._doubts_until = time.monotonic(), 0.0

    def note_turn(self) -> None:
        """The worker's loop is running, and with it the heartbeats that keep its connection."""
        now = time.monotonic()
        # Nothing is delivered while we have paused, as we do for each job of the solo pool, which blocks the loop.
        if 0 < self._longest_silence < now - self._turned_at and not self.paused:
            self._doubts_until = now + _STALE_READS
        self._turned_at = now

    def may_be_a_copy(self, message: Message) -> bool:
        """RabbitMQ drops a silent connection and gives its messages to others. A worker that was paused then finds its
        own copies in its socket, with no mark on them.
        """
        self.note_turn()
        return bool(message.delivery_info.get("redelivered")) or self._turned_at < self._doubts_until

    @property
    def longest_hold(self) -> float:
        """How long a message may stay unacknowledged. RabbitMQ advises against a timeout below five minutes."""
        return RedisChannel(self._tasks.channel).visibility_timeout / 3 if self.kind == "redis" else 240.0

    @property
    def queue_names(self) -> list[str]:
        return [queue.name for queue in self._tasks.queues]

    @property
    def is_reading(self) -> bool:
        """Whether Redis has yet to answer a read, which may bring a message."""
        return self.kind == "redis" and RedisChannel(self._tasks.channel).is_reading

    def has_backlog(self, queue: str) -> bool:
        return has_backlog(self._tasks.channel, queue)

    def _queues_for(self, message: Message) -> list[kombu.Queue]:
        """Those that it may have come from."""
        queues: list[kombu.Queue] = self._tasks.queues
        exchange, key = message.delivery_info.get("exchange"), message.delivery_info.get("routing_key")
        if name := self.queue_of(message) or (not exchange and key):
            return [queue for queue in queues if queue.name == name]
        bound = [queue for queue in queues if queue.exchange and queue.exchange.name == exchange]
        return [queue for queue in bound if queue.routing_key == key] or bound

    def home_of(self, message: Message) -> str | None:
        """The queue that it came from, if that is certain and other workers may read it too."""
        queues = self._queues_for(message)
        if len(queues) != 1 or queues[0].auto_delete or queues[0].exclusive or _is_fanout(queues[0]):
            return None
        return str(queues[0].name)

    def rank_of(self, message: Message) -> int:
        """The lowest goes first. RabbitMQ counts its priorities the other way from Redis."""
        priority = message.properties.get("priority")
        return (-priority if self.kind == "amqp" else priority) if isinstance(priority, int) else 0

    def keeps_order(self, message: Message) -> bool:
        """Whether a message that is given back keeps its place, however often. On a quorum queue it doesn't."""
        if self.kind != "amqp":
            return self.kind == "redis"
        kinds = [(queue.queue_arguments or {}).get("x-queue-type") for queue in self._queues_for(message)]
        return "quorum" not in kinds and not _deliveries(message)

    def queue_of(self, message: Message) -> str | None:
        """The queue that a message came from, where the broker says so. Its routing key may name another."""
        if queue := getattr(message, "jobguard_queue", None):  # from the waiting room
            return str(queue)
        tag = message.delivery_info.get("consumer_tag")
        if tag and tag not in self._queues_by_tag:
            self._remember_tags()
        return self._queues_by_tag.get(tag)

    def _remember_tags(self) -> None:
        # A pause makes kombu forget its tags, while messages that carry them may still be on their way.
        if tags := internals.consumer_tags(self._tasks):
            self._queues_by_tag = {tag: queue for queue, tag in tags.items()}

    def can_give_back(self, message: Message) -> bool:
        """Other brokers may count each return against the message, and Redis's broadcasts have no queue."""
        if self.kind == "redis":
            exchange = message.delivery_info.get("exchange")
            return not any(_is_fanout(queue) and queue.exchange.name == exchange for queue in self._tasks.queues)
        return self.kind == "amqp"

    def pause(self, *, loop_will_block: bool, mid_delivery: bool) -> None:
        """Stop the flow of messages. Some may be delivered during this call.

        `mid_delivery` says that the caller is itself handling a delivery, so that no answer is outstanding.
        """
        if self.kind == "redis" and loop_will_block:
            # A blocked loop asks for nothing more, but the answer to a BRPOP under way would sit unread.
            if not mid_delivery:
                try:
                    RedisChannel(self._tasks.channel).finish_read()
                except Empty:
                    log.debug("The read that was under way brought no message.")
        # An auto-delete queue goes, messages and all, with its last consumer.
        elif self.kind in ("amqp", "redis") and not any(queue.auto_delete for queue in self._tasks.queues):
            self._remember_tags()
            self.paused = True
            self._tasks.cancel()

    def resume(self) -> None:
        if self.paused:
            self.note_turn()
            self.paused = False
            self._tasks.consume()

    def renew(self, message: Message) -> bool:
        """Start a message's visibility timeout again. False if that can't be done, or if it has been taken back."""
        if self.kind != "redis":
            return False
        return RedisChannel(message.channel).renew_note(message.delivery_tag)

    def give_back(self, message: Message, *, to_front: bool) -> None:
        """Return a message to its queue, for any worker to take. Only Redis lets us choose the end."""
        if self.kind == "redis" and to_front:
            channel = RedisChannel(message.channel)
            channel.restore_to_front(message.delivery_tag)
            # Not message.ack(): another worker may have the message by now, under the same tag, and that
            # would delete the only copy in Redis. This forgets it here alone, as kombu's own reject does.
            channel.forget_locally(message.delivery_tag)
        elif self.kind == "amqp" and _deliveries(message) >= _MOST_REDELIVERIES and self._send_anew(message):
            message.ack()
        else:
            message.requeue()

    def _send_anew(self, message: Message) -> bool:
        """Publish a copy, whose count of deliveries starts at zero. True once the broker has confirmed it."""
        envelope = Envelope.of(message, self.queue_of(message))
        envelope.headers.setdefault(_envelope.KEY, envelope.delivery().key)  # a duplicate stays one
        for _ in range(2):  # the connection may have gone stale while idle
            try:
                if self._publisher is None:
                    self._publisher = _envelope.confirming_connection(self._consumer.app)
                    self._publisher.ensure_connection(max_retries=0)
                envelope.publish(self._publisher.Producer())
            except Exception as error:
                log.debug("Could not send a copy of a message that was given back often: %r", error)
                self.close()
            else:
                return True
        return False

    def close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            try:
                publisher.collect()
            except Exception as error:
                log.debug("Could not close the connection that copies were sent on: %r", error)
