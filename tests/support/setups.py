import contextlib

from devtools.servers import RabbitServer, skip_if_unavailable
from tests.soak.driver import Soak

SETUPS = ("rq", "celery-redis", "celery-rabbitmq")


def soak(make_rig, folder, setup, **parameters):
    """Run a soak, and return its evidence."""
    with skip_if_unavailable(), contextlib.ExitStack() as stack:
        rabbit = None
        if setup == "rq":
            rig = make_rig("rq")
        elif setup == "celery-redis":
            rig = make_rig("celery", broker_transport_options={"visibility_timeout": 10})
        else:
            rabbit = stack.enter_context(RabbitServer(folder, consumer_timeout=15))
            confirming = {"confirm_publish": True}
            rig = make_rig("celery", broker_url=rabbit.url, queue_type="quorum", broker_transport_options=confirming)
        return Soak(rig, rabbit=rabbit, **parameters).run()
