"""The core tests on the last patch of every minor release of RQ and of Celery that pip can find.

A fault can hide between the oldest release and the newest. `VERSIONS_PYTEST_ARGS` replaces what each environment runs.
"""

import json
import os
import shlex
import subprocess

import pytest
from packaging.version import Version

from drills.environments import CORE_TEST_TOOLS, PIP, Environment
from tests.support.processes import ROOT, clean_environment

OLDEST = {"rq": (2, 0), "celery": (5, 3)}
SELECTION = shlex.split(os.environ.get("VERSIONS_PYTEST_ARGS") or f"-m core -n {2 * (os.cpu_count() or 1)}")


def minor_releases(name):
    answer = subprocess.run([*PIP, "index", "versions", "--json", name], capture_output=True, text=True)
    if answer.returncode:
        raise LookupError(f"pip can't list the releases of {name}: {answer.stderr.strip()}")
    last_patches = {one.release[:2]: one for one in sorted(map(Version, json.loads(answer.stdout)["versions"]))}
    if OLDEST[name] not in last_patches:
        raise LookupError(f"pip doesn't offer the oldest supported release of {name}.")
    return [version for minor, version in last_patches.items() if minor >= OLDEST[name]]


def pairings(rqs, celerys):
    """Pins that cover each release, with the old beside the old so that they can agree on redis-py.

    Each Celery gets the kombu of its own time. Celery 5.3 would accept kombu 5.7, which refuses the redis-py that
    Celery asks for, so that not even a stock worker starts.
    """
    count, covered = max(len(rqs), len(celerys)), set()
    for number in range(count):
        rq, celery = rqs[number * len(rqs) // count], celerys[number * len(celerys) // count]
        kombu = f"kombu=={celery.major}.{celery.minor}.*"
        skipped = ["-k", "not celery"] if celery in covered else []  # RQ has more releases, so each Celery comes again
        covered.add(celery)
        yield pytest.param([f"rq=={rq}", f"celery=={celery}", kombu], skipped, id=f"rq-{rq}-celery-{celery}")


def cases():
    try:
        return list(pairings(minor_releases("rq"), minor_releases("celery")))
    except LookupError as error:  # raising it here would keep every other drill from running
        return [pytest.param(error, [], id="unlisted")]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("pins", "skipped"), cases())
def test_the_core_tests_pass_on(wheel, tmp_path, pins, skipped):
    if isinstance(pins, LookupError):
        raise pins
    environment = Environment(tmp_path, f"{wheel}[celery,rq]", *pins, *CORE_TEST_TOOLS)
    print(*(line for line in environment.pip("freeze").split() if line.startswith(("rq=", "celery", "kombu", "redis"))))

    command = environment.command("python", "-m", "pytest", "-q", *skipped, *SELECTION)
    assert subprocess.run(command, cwd=ROOT, env=clean_environment()).returncode == pytest.ExitCode.OK
