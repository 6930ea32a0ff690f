"""Import it in a worker, and that has tasks whose options are properties."""

from celery import shared_task

from jobguard.celery import GuardedTask
from tests.apps import jobs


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
