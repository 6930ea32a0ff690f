"""The throughput of plain Celery tasks on a worker that also has guarded ones."""

import statistics

from benchmarks.per_job import drain
from benchmarks.setting import median_ratio, rigs, show

TASKS, ROUNDS = 600, 15


def main() -> None:
    with rigs() as make:
        pair = make("celery", only_plain_tasks=True), make("celery")
        workers = [rig.start_worker("-l", "warning", wait=False) for rig in pair]
        for rig in pair:
            rig.result(rig.app.tasks["plain nothing"].delay().id)
        stock, guarded = [], []
        for _ in range(ROUNDS):
            for rig, worker, rates in zip(pair, workers, (stock, guarded), strict=True):
                rates.append(1 / drain(rig, worker, TASKS, "plain nothing"))
    show("Plain tasks: stock Celery", f"{statistics.median(stock):.0f} a second")
    show(
        "Plain tasks: with jobguard", f"{statistics.median(guarded):.0f} a second, {median_ratio(guarded, stock):.2f}x"
    )
