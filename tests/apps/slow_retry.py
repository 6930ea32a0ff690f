"""`python -m tests.apps.slow_retry ARGUMENTS`: `jobguard`, whose `run` waits for `again` between two attempts."""

from jobguard._cli import main
from jobguard._queues.command import recorded
from tests.apps import jobs


def _wait(number, ending):
    print("between attempts", flush=True)
    jobs._wait_for("again")


if __name__ == "__main__":
    recorded.announce_retry = _wait
    main(prog_name="jobguard")
