"""A broker's message as we keep it: enough to send it again, or to settle its task with no worker's help.

The worker's main process makes an envelope as it claims a job, and a settler's step opens it, perhaps on another host.
"""

from __future__ import annotations

import base64
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from celery.app.task import Context
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.message import Message as KombuMessage
from kombu.serialization import prepare_accept_content
from kombu.utils import json

from jobguard._model import tags
from jobguard._model.tags import Tags
from jobguard._queues.celery import internals, routes
from jobguard._queues.celery.internals import App, Body, BrokerConnection, Headers, Keywords, Message, Producer
from jobguard._queues.celery.realms import realms_of
from jobguard._store.requests import Delivery, Follows, Job

log = logging.getLogger("jobguard")

KEY = "jobguard_delivery"
FOLLOWS = "jobguard_follows"
CLAIM = "jobguard_claim"
TAGS = "jobguard_tags"  # apart from the overrides, where release 1 would take them for a bad option
OVERRIDES = "jobguard"
SENT = "jobguard_sent"
NOT_PASSED_ON = (CLAIM, "x-delivery-count", "x-acquired-count")

_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode")


def scope_of(task_name: str) -> str:
    return f"celery:{task_name}"


def tags_in(headers: Headers) -> Tags:
    """A sender that has no jobguard leaves them in the overrides."""
    overrides = headers.get(OVERRIDES)
    return tags.merged([headers.get(TAGS), isinstance(overrides, dict) and overrides.get("tags")])


def job_of(app: App, task_name: str, fields: Headers, queue: str | None, headers: Headers) -> Job:
    group_id = fields.get("group") or fields.get("taskset")
    queue = routes.without_delay(queue)  # a caller that knows no better gives the routing key
    scope, realm = scope_of(task_name), realms_of(app)[0]
    job = Job(str(fields["id"]), task_name, queue, scope, realm, group_id and str(group_id), tags_in(headers) or None)
    if group_id and KEY not in headers:
        job = replace(job, is_unannounced=True, parent_id=fields.get("parent_id") and str(fields["parent_id"]))
    return replace(job, sent=str(headers[SENT])) if SENT in headers else job


def key_from(text: str, body: bytes = b"") -> str:
    """A delivery key that anyone who sends the same thing arrives at."""
    return hashlib.sha256(text.encode() + body).hexdigest()[:24]


def fields_of(headers: Headers, body: Body) -> Headers:
    """Where the id and the times are: the headers, or in Celery's first protocol the body."""
    return headers if "task" in headers else body


def task_fields(message: Message) -> Headers:
    """The same for a received message, whose body is decoded only if it has to be."""
    return fields_of(message.headers, None) or dict(message.payload)


def unix_time(moment: object) -> float:
    """For the times in a message, which are ISO 8601."""
    return float(maybe_make_aware(maybe_iso8601(moment)).timestamp())


def eta_of(message: Message) -> float | None:
    eta = task_fields(message).get("eta")
    try:
        return unix_time(eta) if eta else None
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        log.debug("A message with an unreadable ETA goes on at once, for Celery to report: %r", error)
        return None


class _KeptMessage(KombuMessage):  # type: ignore[misc]
    """One that the broker no longer has."""

    acknowledged = True

    def ack(self, multiple: bool = False) -> None:
        return


@dataclass(frozen=True)
class Envelope:
    body: bytes
    content_type: str
    content_encoding: str
    headers: Headers
    properties: Keywords
    exchange: str
    routing_key: str

    @classmethod
    def of(cls, message: Message, queue: str | None = None) -> Envelope:
        """With `queue`, a copy goes straight there, and not again to all that its exchange feeds."""
        dropped = (*NOT_PASSED_ON, "compression", "redelivered")  # kombu has already decompressed the body
        route = message.delivery_info
        return cls(
            body=message.body.encode() if isinstance(message.body, str) else bytes(message.body),
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            headers={name: value for name, value in message.headers.items() if name not in dropped},
            properties={name: value for name in _PROPERTIES if (value := message.properties.get(name)) is not None},
            exchange="" if queue else route.get("exchange") or "",
            routing_key=queue or route.get("routing_key") or "",
        )

    @property
    def route(self) -> Keywords:
        return {"exchange": self.exchange, "routing_key": self.routing_key, "priority": self.properties.get("priority")}

    def encode(self) -> bytes:
        return str(json.dumps({**vars(self), "body": base64.b64encode(self.body).decode()})).encode()

    @classmethod
    def decode(cls, data: bytes) -> Envelope:
        fields = json.loads(data)
        return cls(**{**fields, "body": base64.b64decode(fields["body"])})

    def delivery(self) -> Delivery:
        key = self.headers.get(KEY)
        if not key:  # its sender doesn't know that the task is guarded
            marks = [self.headers.get(name) for name in ("retries", "replaced_task_nesting", "origin", "eta")]
            key = key_from(repr(marks), self.body)
        run, _, number = str(self.headers.get(FOLLOWS) or "").partition(":")
        return Delivery(str(key), Follows(run, int(number)) if number.isdigit() else None, self.encode())

    def following(self, follows: Follows, key: str) -> Envelope:
        headers = {**self.headers, KEY: key, FOLLOWS: f"{follows.run}:{follows.number}"}
        if follows.number and "expires" in headers:  # it was started in time
            headers["expires"] = None
        return replace(self, headers=headers)

    def publish(self, producer: Producer) -> None:
        producer.publish(
            self.body,
            exchange=self.exchange,
            routing_key=self.routing_key,
            headers=dict(self.headers),
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            **self.properties,
        )

    def as_received(self, app: App, route: Mapping[str, object]) -> Message:
        """Its body is decoded only as the app's settings allow."""
        return _KeptMessage(
            body=self.body,
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            headers=dict(self.headers),
            properties=dict(self.properties),
            delivery_info={"exchange": "", **route},
            accept=prepare_accept_content(app.conf.accept_content),
        )

    def request(self, app: App) -> Context:
        """The request that the task would have seen."""
        message = self.as_received(app, {})
        body, fields = message.payload, message.headers
        if isinstance(body, dict):
            body, fields = internals.as_protocol_2(message, body)
        args, kwargs, embedded = body
        return Context(
            {**fields, **self.properties, **(embedded or {})},
            args=args,
            kwargs=kwargs,
            delivery_info=self.route,
            called_directly=False,
        )


def confirming_connection(app: App) -> BrokerConnection:
    """A connection whose publishes return only once the broker has the message."""
    return app.connection_for_write(transport_options={"confirm_publish": True})
