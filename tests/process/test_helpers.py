"""The processes that a job starts through a library."""

import importlib.util
import shutil
from pathlib import Path

from tests.process.apps import acts, helpers
from tests.support.waiting import until
from tests.training.driving import needs


def test_helpers_can_import_a_task_module_that_celery_found_in_the_current_folder(own_worker, tmp_path):
    shutil.copy(Path(helpers.__file__).with_name("local_app.py"), tmp_path / "worker")
    rig = own_worker("prefork", app="local_app")

    for task in ["through spawn", *(["through joblib"] if importlib.util.find_spec("joblib") else [])]:
        record = rig.wait(rig.app.send_task(task).id)

        assert record.state == "succeeded", f"{task}: {record.message}\n{record.output}"
        assert rig.result(record.id) == [-1, -2]


def test_a_command_that_only_names_the_workers_script_is_not_taken_for_a_second_worker(rig):
    assert " worker " in rig.answer(acts.quote_the_workers_command)


@needs("torch", "lightning")
def test_lightnings_default_strategy_fails_with_the_remedy_and_starts_no_second_worker(own_worker):
    rig = own_worker("prefork", MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)

    job_id = rig.start(helpers.train_on_two_devices)
    until(lambda: rig.client.get(job_id).state.terminal or len(rig.lines("workers")) > 1, "the job's end")

    record = rig.client.get(job_id)
    assert rig.lines("workers") == [rig.worker.pid]
    assert record.state == "failed"
    assert "ddp_spawn" in record.message
