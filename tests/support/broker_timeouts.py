"""A long job with others waiting behind it, run beside a stock control that the broker's timeout does hit."""

from tests.apps import jobs
from tests.support.waiting import hold_for, until

TIMEOUT = 4


def outlast_rabbitmq(make_rig, rabbit, pool, queue_type, acks_late):
    settings = {"broker_url": rabbit.url, "queue_type": queue_type, "task_acks_late": acks_late}
    rig, control = make_rig("celery", **settings), make_rig("celery", only_plain_tasks=True, **settings)
    stock = control.start_worker(pool=pool, wait=False)
    worker = rig.start_worker(pool=pool)
    stock.logged(" ready.")
    control.submit(jobs.hold, task="plain")
    control.submit(jobs.echo, task="plain")
    long_job = rig.submit(jobs.hold_and_count, "long")
    waiting = [rig.submit(jobs.count, f"{task} {n}", task=task) for n in range(3) for task in ("plain", "guarded")]
    rig.noted("started")

    hold_for(3 * TIMEOUT, lambda: worker.running and rig.client.get(long_job).state == "running")
    if pool != "solo":
        until(lambda: rig.app.control.inspect([worker.name], timeout=2).ping(), "an answer to the ping")
    rig.release()
    control.release()

    assert rig.result(long_job) == "released"
    labels = [rig.result(job_id) for job_id in waiting]
    assert sorted(rig.lines("ran")) == sorted(["long", *labels])
    assert "PRECONDITION_FAILED" not in worker.log
    assert worker.running
    until(lambda: "PRECONDITION_FAILED" in stock.log, "the control's 406")
