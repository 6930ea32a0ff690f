"""`python -m tests.apps.slow_run ARGUMENTS`: `jobguard`, whose `run` finds its id free and then waits for `begin`."""

from jobguard._cli import main
from jobguard._job import scratch
from tests.apps import jobs


def _wait():
    print("the id is free", flush=True)
    jobs._wait_for("begin")


if __name__ == "__main__":
    scratch.sweep = _wait
    main(prog_name="jobguard")
