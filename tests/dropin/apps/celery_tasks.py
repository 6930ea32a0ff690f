"""The Celery application. Each copy names its tasks after itself, so that several can share a process."""

import celery
from celery.exceptions import Ignore, Reject, SoftTimeLimitExceeded
from kombu import Exchange, Queue
from kombu.common import Broadcast

from tests.apps.jobs import note
from tests.dropin.apps import acts


class App(celery.Celery):
    def gen_task_name(self, name, module):
        return f"{self.main}.{name}"

    def task(self, *args, **options):
        return super().task(*args, **{"shared": False, **options})


def make_app(name, guarded, settings):
    app = App(name, task_cls="jobguard.celery:GuardedTask" if guarded else None, set_as_current=False)
    settings = dict(settings)
    if settings.pop("amqp_features", False):
        dead_letters = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{name}-dead"}
        own = Queue(name, Exchange(name), name, queue_arguments=dead_letters)
        settings.update(task_queues=[own, Broadcast(f"{name}-everyone")], task_default_queue=name)
    app.conf.update(broker_connection_retry_on_startup=True, **settings)
    _add_acts(app)
    _add_users_of_the_task_api(app)
    _add_own_classes(app, guarded)
    return app


def _add_acts(app):
    class Observed(app.Task):
        def before_start(self, task_id, args, kwargs):
            note(f"{task_id}-events", ["before_start"])

        def on_success(self, result, task_id, args, kwargs):
            note(f"{task_id}-events", ["on_success", type(result).__name__])

        def on_retry(self, error, task_id, args, kwargs, info):
            note(f"{task_id}-events", ["on_retry", repr(error)])

        def on_failure(self, error, task_id, args, kwargs, info):
            note(f"{task_id}-events", ["on_failure", repr(error), repr(error.__cause__), info.type.__name__])

        def after_return(self, state, result, task_id, args, kwargs, info):
            note(f"{task_id}-events", ["after_return", state])

    def act(self, path, *args):
        return acts.perform(self.request.id, path, args)

    variants = {
        "act": {},
        "plain": {"base": celery.Task},
        "autoretrying": {"autoretry_for": (acts.DivergedError,), "max_retries": 2, "default_retry_delay": 0},
        "ignoring_result": {"ignore_result": True},
        "storing_only_errors": {"ignore_result": True, "store_errors_even_if_ignored": True},
        "tracked": {"track_started": True},
        "hourly": {"rate_limit": "1/h"},
        "throttled": {"rate_limit": "10/s"},
        "time_limited": {"time_limit": 1},
        "acking_late": {"acks_late": True},
    }
    for variant, options in variants.items():
        app.task(act, name=f"{app.main}.{variant}", bind=True, **{"base": Observed, **options})


def _add_users_of_the_task_api(app):
    @app.task
    def add(x, y):
        return x + y

    @app.task
    def total(numbers):
        return sum(numbers)

    @app.task
    def errback(request, error, traceback, key):
        note(key, [request.id, type(error).__name__])

    @app.task
    def queued_errback(task_id, *, key):
        note(key, task_id)

    @app.task(bind=True)
    def read_request(self, names, *args, **kwargs):
        return {name: getattr(self.request, name) for name in names}

    @app.task(bind=True)
    def read_current(self):
        task = celery.current_task
        return [task.name == self.name, task.request.id == self.request.id, celery.current_app.main == app.main]

    @app.task(bind=True)
    def report(self):
        self.update_state(state="PROGRESS", meta={"epoch": 3})
        return acts.wait_for(self.request.id)

    @app.task(bind=True, max_retries=2)
    def retry_until(self, retries, how="plain", **kwargs):
        if self.request.retries >= retries:
            return {"retries": self.request.retries, "kwargs": kwargs}
        if how == "quietly":
            self.retry(countdown=0, throw=False)
            raise Ignore
        changes = {"kwargs": {"batch": 16}} if how == "changed" else {}
        error = acts.DivergedError("again") if how == "with-error" else None
        raise self.retry(exc=error, countdown=0.2 if how == "later" else 0, **changes)

    @app.task(bind=True)
    def replace_with(self, signature):
        return self.replace(app.signature(signature))

    @app.task(bind=True)
    def ignore(self, state=None):
        if state:
            self.update_state(state=state, meta={"why": "nothing to do"})
        raise Ignore

    @app.task(bind=True, acks_late=True)
    def reject_once(self, requeue):
        try:
            return acts.fail_at_first(f"{self.request.id}-runs", 1)
        except acts.DivergedError:
            raise Reject("not now", requeue=requeue) from None

    @app.task(base=celery.Task, acks_late=True)
    def reject_plainly():
        raise Reject("never", requeue=False)

    @app.task
    def publish(count):
        return [read_request.delay(["parent_id", "root_id"]).id for _ in range(count)]

    @app.task
    def call_directly():
        return [add(1, 2), read_request(["called_directly", "id"]), add.apply((3, 4)).result]

    @app.task(bind=True)
    def cut_chain(self):
        self.request.chain = None
        return 1

    @app.task(bind=True, soft_time_limit=3)
    def catch_soft_limit(self):
        try:
            acts.perform(self.request.id, f"{acts.__name__}:wait_for", ["never"])
        except SoftTimeLimitExceeded:
            return "saved"


def _add_own_classes(app, guarded):
    class InContext(celery.Task):
        """As Flask's documentation has it: `__call__` sets the scene, and never calls its base."""

        def __call__(self, *args, **kwargs):
            self.context = "open"
            try:
                return ["wrapped", self.run(*args, **kwargs)]
            finally:
                self.context = None

    class Delegating(app.Task):
        def __call__(self, *args, **kwargs):
            self.context = "open"
            return ["wrapped", super().__call__(*args, **kwargs)]

    class Subclass(app.Task):
        __call__ = InContext.__call__

    mixed = InContext
    if guarded:
        from jobguard.celery import GuardedTaskMixin

        class Mixed(GuardedTaskMixin, InContext):
            pass

        mixed = Mixed

    def in_context(self, value):
        return [self.context, self.request.id, value]

    for name, base in {"subclass": Subclass, "delegating": Delegating, "mixin": mixed}.items():
        app.task(in_context, name=f"{app.main}.{name}", base=base, bind=True)
