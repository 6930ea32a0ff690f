"""A PyTorch training loop with two loaders, guarded against unguarded."""

import statistics

from benchmarks.setting import median_ratio, rigs, show
from tests.apps import jobs

EPOCHS, ROUNDS = 6, 11


def main() -> None:
    with rigs() as make:
        rig = make("rq-stock")
        rig.start_worker("-c", "benchmarks.preloaded")
        times: dict[str, list[float]] = {"plain": [], "guarded": []}
        for number in range(ROUNDS):
            for task in sorted(times, reverse=bool(number % 2)):
                job_id = rig.submit(jobs.call, "benchmarks.jobs:train", EPOCHS, task=task, max_memory="8GiB")
                while not rig.job(job_id).latest_result(timeout=4):  # blocks in Redis, and so costs the job no CPU
                    pass
                times[task].append(rig.result(job_id))
    ratios = sorted(one / peer for one, peer in zip(times["guarded"], times["plain"], strict=True))
    spread = f"{ratios[ROUNDS // 4]:.3f} to {ratios[-1 - ROUNDS // 4]:.3f}"
    show("Training: unguarded", f"{statistics.median(times['plain']):.2f} s")
    show("Training: guarded", f"{median_ratio(times['guarded'], times['plain']):.3f}x (middle half {spread})")
