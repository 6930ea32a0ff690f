"""A Django project's RQ jobs, and workers that use the database around each."""

import django_rq
from rq import Worker

import jobguard
from jobguard.rq import GuardedWorker, guard
from tests.apps import django_jobs, jobs


@guard
def query(then):
    django_jobs.query(then)


@django_rq.job
@guard
def receive(word):
    jobs.note("received", {"word": word, "guarded": jobguard.current_attempt() is not None})


class _Querying:
    def perform_job(self, *args, **kwargs):
        django_jobs.note_backend("worker")
        try:
            return super().perform_job(*args, **kwargs)
        finally:
            django_jobs.note_backend("worker")


class Guarded(_Querying, GuardedWorker):
    pass


class Stock(_Querying, Worker):
    pass


def send():
    django_jobs.send_in_transactions(receive.delay, lambda: django_rq.get_queue().count)
