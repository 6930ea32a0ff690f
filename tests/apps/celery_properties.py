"""Import it in a worker, and that has tasks whose options are properties."""

import os

from celery import shared_task

from jobguard.celery import GuardedTask
from tests.apps import jobs

_MAIN_PROCESS = os.getpid()


class Sized(GuardedTask):
    @property
    def max_memory(self):
        return self.request.kwargs["size"].strip()


@shared_task(name="sized", base=Sized, on_end=jobs.on_end)
def sized(size=None):
    return size


class Unhookable(GuardedTask):
    @property
    def on_end(self):
        raise RuntimeError("no hook today")


@shared_task(name="unhookable", base=Unhookable)
def unhookable():
    pass


class ByHost(GuardedTask):
    @property
    def needs_memory(self):
        return "10MiB" if self.request.hostname.endswith("@test") else None


class OnlyInThePool(GuardedTask):
    needs_memory = "10MiB"

    @property
    def max_runtime(self):
        if os.getpid() == _MAIN_PROCESS:
            raise RuntimeError("this process is not set up")
        return "1h"


@shared_task(name="by-host", base=ByHost)
def by_host():
    pass


@shared_task(name="only-in-the-pool", base=OnlyInThePool)
def only_in_the_pool():
    pass
