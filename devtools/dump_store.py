"""`python -m devtools.dump_store FILE`: a new fixture of what this version stores, from real workers of both queues.

The file has every key of their Redis, and what this version read from it. `tests/test_stored_format.py` holds later
versions to that.
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

import jobguard
from devtools.servers import RedisServer
from jobguard._store import listing
from jobguard._store.store import store_for
from tests.apps import jobs
from tests.support import stored
from tests.support.rigs import CeleryRig, RqRig


def leave_jobs(rig):
    """The rig's workers have one GPU and two slots, on a host that ends up drained."""
    kind, host = rig.kind, f"{rig.kind}-host"

    def send(name, act, *args, **options):
        return rig.submit(jobs.call, f"tests.{act}", *args, job_id=f"{kind}-{name}", **options)

    def finish(job_id):
        rig.reached(job_id, lambda record: record.state.terminal and record.hook and record.hook.status == "done")
        return job_id

    rig.env |= {"JOBGUARD_HOST": host, "JOBGUARD_GPUS": "0"}
    if kind == "celery":
        rig.start_worker(concurrency=2)
    else:
        rig.start_worker()
        rig.start_worker()

    with jobguard.tagged("sweep", kind):
        finish(send("curve", "sweeps.acts:report_and_resume", retry_on={"crashed": 1}, needs_gpus=1))
        finish(send("long-curve", "sweeps.acts:report", 30, [[29, 0.25]]))
    if kind == "rq":  # a retry may expire on its queue
        finish(
            send("expiring", "keeping.acts:count_on", "exit_silently", retry_on={"crashed": 1}, enqueue={"ttl": 86400})
        )
    finish(send("logged", "sweeps.acts:print_on_both"))
    finish(send("resumable", "keeping.acts:count_on", "exit_silently"))
    resumed = finish(send("resumed", "keeping.acts:count_on", "exit_silently"))
    rig.client._resume(resumed, {"max_memory": "1GiB"}, "ada")
    finish(resumed)

    with jobguard.tagged("sweep"):
        running = send("running", "keeping.acts:count_on", "hold", needs_gpus=1, retry_on={"aborted": 1})
        rig.reached(running, lambda record: record.remembered and record.progress and "holding" in record.output)
        rig.client._set_limits(running, {"max_runtime": "30h"}, "ada")
        parked = send("parked", "keeping.acts:count_on", needs_gpus=1)
    rig.reached(parked, lambda record: record.waiting and store_for(rig.server.url).read(parked).parking)
    rig.client.cancel(f"{kind}-unknown", by="ada")  # which is also kept in case it is a group's id
    rig.client.drain(host, reason="a new driver")


def remove_paths(keys):
    """Celery stores a traceback for each failure, which says where the code was installed."""
    for key, entry in keys.items():
        if key.startswith("celery-task-meta-"):
            entry["value"] = re.sub(r'(?<=File \\")[^"]*/', "", entry["value"])


def make_fixture(folder):
    with RedisServer(folder) as server, contextlib.ExitStack() as stack:
        rigs = [CeleryRig(folder / "celery", server, task_default_queue="training"), RqRig(folder / "rq", server)]
        for rig in rigs:
            rig.folder.mkdir()
            stack.callback(rig.close)
            leave_jobs(rig)
        # Frozen, the workers write nothing more, and none is found lost.
        for rig in rigs:
            for worker in rig.programs:
                worker.freeze()
        moment, keys = listing.clock(store_for(server.url)), stored.dump(server.url)
        remove_paths(keys)
        return {"at": moment, "port": server.port, "keys": keys, "readings": stored.readings(server.url, moment)}


def main(path):
    if path.exists():
        sys.exit(f"{path} exists, and a fixture never changes. Name a new file.")
    with tempfile.TemporaryDirectory() as folder:
        fixture = make_fixture(Path(folder))
    path.write_text(json.dumps(fixture, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
