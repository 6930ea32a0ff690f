import redis
from celery import Celery
from kombu import Exchange, Queue

from jobguard.celery import GuardedTask
from tests.apps import jobs


def make_app(settings):
    settings = dict(settings)
    app = Celery("tests", set_as_current=False)
    if queue_type := settings.pop("queue_type", None):
        name = settings["task_default_queue"]
        arguments = {"x-queue-type": queue_type}
        settings["task_queues"] = [Queue(name, Exchange(name), routing_key=name, queue_arguments=arguments)]
    if key := settings.pop("topic_key", None):  # with which Celery leaves a countdown to the broker
        name = settings["task_default_queue"]
        arguments = {"x-queue-type": "quorum"}
        settings["task_queues"] = [Queue(name, Exchange(name, "topic"), routing_key=key, queue_arguments=arguments)]
    only_plain_tasks = settings.pop("only_plain_tasks", False)
    app.conf.update({"broker_connection_retry_on_startup": True, **settings})

    def nothing():
        pass

    def run(name, *args):
        return getattr(jobs, name)(*args)

    app.task(run, name="plain", shared=False)
    app.task(nothing, name="plain nothing", shared=False)
    if only_plain_tasks:  # jobguard then has no part in the worker
        return app
    app.task(run, name="guarded", base=GuardedTask, on_end=jobs.on_end, shared=False)

    app.task(nothing, name="nothing", base=GuardedTask, shared=False)
    app.task(run, name="soaked", base=GuardedTask, on_end="tests.soak.jobs:on_end", shared=False)

    class Subclassed(GuardedTask):
        name = "declared"
        max_memory = "100MiB"
        retry_on = {"crashed": 1}  # noqa: RUF012

        def run(self, name, *args):
            return run(name, *args)

        def on_end(self, record):
            jobs.note("method", [self.name, record.state])

    app.register_task(Subclassed)

    @app.task(name="callback", shared=False)
    def callback(result):
        jobs.note("callback", repr(result))

    @app.task(name="crashing errback", shared=False)
    def crashing_errback(request, error, traceback):
        jobs.note("errback", "crashes")
        jobs.segfault()

    @app.task(name="cut-off errback", shared=False)
    def cut_off_errback(request, error, traceback):
        jobs.note("errback", "is cut off")
        raise redis.ConnectionError("The errback's own Redis has gone.")

    @app.task(name="errback", shared=False)
    def errback(request, error, traceback):
        jobs.note("errback", type(error).__name__)

    return app
