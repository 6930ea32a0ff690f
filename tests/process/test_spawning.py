"""A job's process that is a new interpreter is set up as its worker was, however that was started."""

import sys

import pytest
from celery import Celery

from tests.training.driving import needs

# jobguard takes this for the runtime of JAX, as it would CUDA.
STARTS_A_RUNTIME = """
import sys, types
sys.modules["jax._src.xla_bridge"] = types.SimpleNamespace(_backends={"cpu": None})
"""
APP = f"""
import os, celery
{STARTS_A_RUNTIME}
app, loaded = celery.Celery("own", broker=os.environ["TEST_URL"], include=["own_tasks"]), []
another_service = celery.Celery("billing", broker="memory://")
celery.signals.worker_init.connect(lambda **_: loaded.append("the model"), weak=False)
"""
TASKS = """
import logging
from jobguard.celery import GuardedTask
from own_app import another_service, app, loaded

@app.task(base=GuardedTask, name="train")
def train():
    logging.warning("from the job")
    return [*loaded, another_service.conf.broker_url]
"""
DJANGO_SETTINGS = "INSTALLED_APPS = ['django.contrib.contenttypes']"
STARTER = """
import os
from own_app import app
app.conf.result_backend = os.environ["TEST_URL"]
app.worker_main(["worker", "-c1", "-n", "w1@test", "--logfile=%n.log", "--without-mingle", "--without-gossip"])
"""


@pytest.mark.core
@pytest.mark.parametrize("by_script", [True, False])
def test_it_has_the_workers_settings_modules_log_and_start_signals(celery_rig, by_script):
    rig, url = celery_rig, celery_rig.server.url
    for name, text in {"own_app": APP, "own_tasks": TASKS, "start": STARTER}.items():
        (rig.folder / f"{name}.py").write_text(text)
    command = ["-c", "from celery.__main__ import main; import sys; del sys.path[0]; main()", "-A", "own_app"]
    command += ["--result-backend", url, "worker", "-c1", "-n", "w1@test", "--logfile=%n.log", "--without-mingle"]
    rig.run([sys.executable, *(["start.py"] if by_script else command)], TEST_URL=url)

    with Celery(broker=url, backend=url, set_as_current=False) as sender:
        job_id = sender.send_task("train").id

    assert (rig.wait(job_id).state, rig.result(job_id)) == ("succeeded", ["the model", "memory://"])
    assert "from the job" in (rig.folder / "w1.log").read_text()


SHARED_TASKS = """
import celery
from django.contrib.contenttypes.models import ContentType
from jobguard.celery import GuardedTask

@celery.shared_task(base=GuardedTask, name="train")
def train():
    return ContentType.__name__
"""
STARTER_WITH_THE_APP = f"""
import celery, os
{STARTS_A_RUNTIME}
app = celery.Celery("own", broker=os.environ["TEST_URL"], backend=os.environ["TEST_URL"], include=["own_tasks"])
app.worker_main(["worker", "-c1", "--without-mingle", "--without-gossip"])
"""


@needs("django")
def test_it_has_djangos_apps_and_the_settings_of_a_celery_app_that_no_import_makes(celery_rig):
    rig, url = celery_rig, celery_rig.server.url
    files = {"own_settings": DJANGO_SETTINGS, "own_tasks": SHARED_TASKS, "start": STARTER_WITH_THE_APP}
    for name, text in files.items():
        (rig.folder / f"{name}.py").write_text(text)
    rig.run([sys.executable, "start.py"], TEST_URL=url, DJANGO_SETTINGS_MODULE="own_settings")

    with Celery(broker=url, backend=url, set_as_current=False) as sender:
        job_id = sender.send_task("train").id

    assert (rig.wait(job_id).state, rig.result(job_id)) == ("succeeded", "ContentType")
    assert "Traceback" not in rig.programs[0].log


@needs("django")
@pytest.mark.parametrize("start_method", ["auto", "spawn"])
def test_it_has_djangos_apps_if_the_rq_worker_had(make_rig, start_method):
    rig = make_rig("rq")
    files = {
        "own_settings": DJANGO_SETTINGS,
        "own_start": f"{STARTS_A_RUNTIME}\nimport django\ndjango.setup()",
        "own_jobs": "from django.contrib.contenttypes.models import ContentType\ndef train(): return 1",
        "own_worker": "import own_start, own_jobs, jobguard.rq\nclass Worker(jobguard.rq.GuardedWorker): pass",
    }
    for name, text in files.items():
        (rig.folder / f"{name}.py").write_text(text)
    rig.start_worker(
        worker_class="own_worker.Worker", DJANGO_SETTINGS_MODULE="own_settings", JOBGUARD_START_METHOD=start_method
    )

    assert rig.result(rig.queue.enqueue("own_jobs.train").id) == 1
