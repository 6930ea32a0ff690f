"""A Django project on PostgreSQL, with Celery and with django-rq."""

import json
import sys

import pytest

from devtools.servers import PostgresServer, skip_if_unavailable
from tests.support.processes import script
from tests.training.driving import needs

pytestmark = needs("django", "django_rq", "psycopg")
ENDINGS = {"return": "succeeded", "close": "succeeded", "crash": "crashed"}


@pytest.fixture(scope="module")
def postgres(tmp_path_factory):
    with skip_if_unavailable(), PostgresServer(tmp_path_factory.mktemp("postgres")) as running:
        yield running


@pytest.fixture
def project(make_rig, postgres):
    def make(kind, guard="base"):
        rig = make_rig(kind)
        rig.env.update(
            DJANGO_SETTINGS_MODULE="tests.apps.django_settings",
            TEST_POSTGRES_PORT=postgres.port,
            TEST_REDIS_URL=rig.server.url,
            TEST_CELERY_SETTINGS=json.dumps(getattr(rig, "settings", {})),
            TEST_GUARD=guard,
        )
        return rig

    return make


def start_celery(rig, pool="prefork"):
    flags = ["-l", "info", "--without-mingle", "--without-gossip", "-P", pool, "-c", 1]
    rig.run([script("celery"), "-A", "tests.apps.django_celery", "worker", *flags]).logged(" ready.")


def start_rq(rig):
    worker_class = f"tests.apps.django_rq_jobs.{'Guarded' if rig.kind == 'rq' else 'Stock'}"
    rig.run([sys.executable, "-m", "django", "rqworker", "--worker-class", worker_class]).logged("Listening on")


def send_from(rig, module, function="send"):
    sender = rig.run([sys.executable, "-c", f"import django; django.setup(); import {module}; {module}.{function}()"])
    assert sender.wait() == 0, sender.log


def assert_connections_are_apart(rig, submit):
    """The worker notes its backend's pid before and after each job. A new connection would have a new pid."""
    cases = [(then, state, "fork") for then, state in ENDINGS.items()] + [("return", "succeeded", "spawn")]
    for count, (then, state, start_method) in enumerate(cases, 1):
        record = rig.wait(submit(then, {"start_method": start_method}))
        assert record.state == state, f"{record.message}\n{record.stack}"

        before, after = rig.noted("worker", 2 * count - 1), rig.noted("worker", 2 * count)
        assert before == after != rig.noted("job", count), (then, start_method)


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_celery_task_neither_uses_nor_breaks_the_workers_connection(project, pool):
    rig = project("celery")
    start_celery(rig, pool)

    def submit(then, options):
        return rig.app.send_task("tests.apps.django_celery.query", [then], headers={"jobguard": options}).id

    assert_connections_are_apart(rig, submit)


@pytest.mark.parametrize("kind", ["rq", "rq-stock"])
def test_an_rq_job_neither_uses_nor_breaks_the_workers_connection(project, kind):
    rig = project(kind)
    start_rq(rig)

    def submit(then, options):
        return rig.queue.enqueue("tests.apps.django_rq_jobs.query", then, meta={"jobguard_options": options}).id

    assert_connections_are_apart(rig, submit)


def test_a_connection_that_one_rq_job_has_lost_fails_no_later_job_of_its_process(project):
    rig, meta = project("rq"), {"jobguard_options": {"max_jobs_per_process": None}}
    rig.run([sys.executable, "-m", "django", "rqworker", "--worker-class", "jobguard.rq.GuardedWorker"])

    sent = [rig.queue.enqueue("tests.apps.django_rq_jobs.query", then, meta=meta) for then in ("lose", "return")]

    assert [rig.wait(job.id).state for job in sent] == ["failed", "succeeded"]


@pytest.mark.parametrize("guard", ["stock", "base", "task_cls"])
def test_delay_on_commit_sends_at_the_commit_and_never_after_a_rollback(project, guard):
    rig = project("celery", guard)

    send_from(rig, "tests.apps.django_celery")
    start_celery(rig)

    assert rig.lines("sent") == [{"returned": None, "before": count, "after": count + 1} for count in (0, 1)]
    assert [rig.noted("received", count) for count in (1, 2)] == [
        {"word": "committed", "guarded": guard != "stock"}
    ] * 2


def test_a_task_that_is_sent_at_the_commit_has_the_tags_of_its_call(project):
    rig = project("celery")

    send_from(rig, "tests.apps.django_celery", "send_tagged")

    assert [record.tags for record in rig.client.list_jobs()] == [("sweep",)]


def test_django_rq_still_enqueues_at_the_commit(project):
    rig = project("rq-stock")

    send_from(rig, "tests.apps.django_rq_jobs")
    start_rq(rig)

    assert rig.lines("sent") == [{"returned": None, "before": 0, "after": 1}]
    assert rig.noted("received") == {"word": "committed", "guarded": True}
