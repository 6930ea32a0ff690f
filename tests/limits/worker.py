"""A worker with no queue: it supervises each job that `bench.Worker` leaves in its folder."""

import json
import logging
import os
import pkgutil
import sys
import threading
import time
from pathlib import Path

from jobguard._model.settings import Settings
from jobguard._process.plan import Limits, Plan, Work
from jobguard._process.supervisor import Supervised
from tests.limits import jobs


class Call(Work):
    def __init__(self, name, args, declares):
        self.name, self.args, self.declares = name, args, declares

    def prepare(self, *, spawned):
        return self.declares

    def run(self):
        return pkgutil.resolve_name(self.name)(*self.args)


def supervise(number, order):
    def on_news(news):
        if "declared" in news:
            job.set_limits(Limits(**news["declared"]), spawn=False)
        if "evidence" in news:
            jobs.publish(f"{number}.news", news)

    work = order["command"] or Call(order["name"], order["args"], order["declares"])
    plan = Plan(work, Limits(**order["limits"]), cgroups=Settings.from_environment().cgroups)
    with Supervised(plan, str(number)) as job:
        report = job.wait(on_news)
    jobs.publish(
        f"{number}.report", {**vars(report.ending), "evidence": report.evidence, "value": report.outcome.value}
    )


def main():
    logging.basicConfig(format="%(levelname)s %(message)s")
    exec(sys.argv[1], {"jobs": jobs})
    number, deadline = 0, time.monotonic() + 4 * jobs.LONGEST
    while time.monotonic() < deadline:
        if os.path.exists(f"{number}.order"):
            order = json.loads(Path(f"{number}.order").read_text())
            threading.Thread(target=supervise, args=(number, order)).start()
            number += 1
        time.sleep(jobs.PAUSE)


if __name__ == "__main__":
    main()
