"""The three set-ups that the soak and the kill points run on."""

import contextlib

from devtools.servers import RabbitServer, skip_if_unavailable

SETUPS = ("rq", "celery-redis", "celery-rabbitmq")


@contextlib.contextmanager
def set_up(name, make_rig, folder, *, visibility_timeout=10):
    """Yields the rig, and its RabbitMQ if it has one."""
    if name.startswith("rq"):
        yield make_rig(name), None
    elif name == "celery-redis":
        yield make_rig("celery", broker_transport_options={"visibility_timeout": visibility_timeout}), None
    else:
        with skip_if_unavailable(), RabbitServer(folder, consumer_timeout=15) as rabbit:
            settings = {"queue_type": "quorum", "broker_transport_options": {"confirm_publish": True}}
            yield make_rig("celery", broker_url=rabbit.url, **settings), rabbit
