"""A PyTorch training loop with two loaders, guarded against unguarded. A second unguarded run shows the noise."""

import statistics

from benchmarks.setting import rigs, show
from tests.apps import jobs

EPOCHS, ROUNDS = 2, 45
CONTENDERS = {"unguarded": "plain", "guarded": "guarded", "unguarded again": "plain"}


def main() -> None:
    with rigs() as make:
        rig = make("rq-stock")
        rig.start_worker("-c", "benchmarks.preloaded")
        times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
        order = list(CONTENDERS)
        for _ in range(ROUNDS):
            for name in order:
                job_id = rig.submit(
                    jobs.call, "benchmarks.jobs:train", EPOCHS, task=CONTENDERS[name], max_memory="8GiB"
                )
                while not rig.job(job_id).latest_result(timeout=4):  # blocks in Redis, and so costs the job no CPU
                    pass
                times[name].append(rig.result(job_id))
            order.append(order.pop(0))
    peers = times.pop("unguarded")
    show("Training: unguarded", f"{statistics.median(peers):.2f} s")
    for name, measured in times.items():
        low, median, high = statistics.quantiles(one / peer for one, peer in zip(measured, peers, strict=True))
        show(f"Training: {name}", f"{median:.3f}x (middle half {low:.3f} to {high:.3f})")
