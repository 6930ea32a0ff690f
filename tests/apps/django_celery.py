"""A Django project's Celery app. `TEST_GUARD` says how it is guarded."""

import json
import os

import redis
from celery import Celery, shared_task, signals
from django.db import transaction

import jobguard
from jobguard.celery import GuardedTask
from tests.apps import django_jobs, jobs

HOW = os.environ["TEST_GUARD"]
app = Celery("project", task_cls="jobguard.celery:GuardedTask" if HOW == "task_cls" else None)
# With CELERY_DB_REUSE_MAX Celery's own fix-up leaves the worker's connection open between tasks.
app.conf.update(json.loads(os.environ["TEST_CELERY_SETTINGS"]), CELERY_DB_REUSE_MAX=100)
task = shared_task(base=GuardedTask) if HOW == "base" else shared_task


@task
def query(then):
    django_jobs.query(then)


@task
def receive(word):
    jobs.note("received", {"word": word, "guarded": jobguard.current_attempt() is not None})


@signals.task_prerun.connect
def before(**_):
    django_jobs.note_backend("worker")


@signals.task_postrun.connect
def after(**_):
    django_jobs.note_backend("worker")


def send_tagged():
    with transaction.atomic(), jobguard.tagged("sweep"):
        receive.delay_on_commit("tagged")


def send():
    broker = redis.Redis.from_url(app.conf.broker_url)
    for method in (receive.delay_on_commit, lambda word: receive.apply_async_on_commit(kwargs={"word": word})):
        django_jobs.send_in_transactions(method, lambda: broker.llen(app.conf.task_default_queue))
