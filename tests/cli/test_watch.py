import signal
import sys

from tests.apps import jobs
from tests.cli.support import HOLD
from tests.support.waiting import until


def test_a_watcher_settles_the_job_of_a_lost_worker(full_rig):
    rig = full_rig
    watcher, worker = rig.start_watcher(), rig.start_worker()
    watcher.logged("Watching")
    job_id = rig.submit(jobs.hold)
    rig.noted("started")
    worker.kill_all()

    assert "aborted" in rig.failure(job_id)
    assert rig.noted("on_end")["reason"] == "worker-lost"
    assert "Watching" in watcher.log.splitlines()[0]
    watcher.signal(signal.SIGTERM)
    assert watcher.wait() == 0


def test_a_watcher_needs_no_queue_and_rides_out_an_outage(cli, server):
    hide = "import runpy, sys; sys.modules.update(rq=None, celery=None); del sys.argv[0]; "
    watcher = cli.start("watch", prefix=[sys.executable, "-c", hide + "runpy.run_path(sys.argv[0], None, '__main__')"])
    job = cli.start("run", "--id", "lost", "sh", "-c", HOLD)
    watcher.logged("for lost workers")
    job.logged("ready")
    job.kill_all()

    # Read from the counters, since a client would declare the loss itself.
    until(lambda: server.client().hget("jobguard:v1:stats", "ended:aborted:worker-lost"), "the loss")
    server.stop()
    watcher.logged("Waiting for it")
    server.start()
    watcher.logged("is back")
    watcher.signal(signal.SIGINT)
    assert watcher.wait() == 0
