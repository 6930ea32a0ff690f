import signal

from tests.apps import jobs


def test_a_watcher_settles_the_job_of_a_lost_worker(rig):
    watcher, worker = rig.start_watcher(), rig.start_worker()
    watcher.logged("Watching")
    job_id = rig.submit(jobs.hold)
    rig.reached(job_id, lambda record: record.state == "running")
    worker.kill_all()

    assert "aborted" in rig.failure(job_id)
    assert "Watching" in watcher.log.splitlines()[0]
    watcher.signal(signal.SIGTERM)
    assert watcher.wait() == 0
