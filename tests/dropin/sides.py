"""The two sides of a comparison: the same application and scenario, with and without jobguard."""

import contextlib
import uuid

import pytest

import jobguard
from devtools.servers import RedisServer, skip_if_unavailable
from tests.support.rigs import Rig


def new_id():
    return str(uuid.uuid4())


def path_of(function):
    return f"{function.__module__}:{function.__name__}"


class Side(Rig):
    guarded = False

    def started(self, job_id, count=1):
        """What the job noted as it began: its `pid` and `attempt`."""
        return self.noted(f"{job_id}-started", count)

    def runs(self, job_id):
        return len(self.lines(f"{job_id}-started"))

    def check_record(self, job_id, state, reason=None, *, attempts=None):
        """A guarded job has this record, with these supervised attempts. A stock one was never supervised."""
        seen_inside = [start["attempt"] for start in self.lines(f"{job_id}-started")]
        if not self.guarded:
            assert not any(seen_inside)
            with pytest.raises(jobguard.JobNotFound):
                self.client.get(job_id)
            return None
        record = self.wait(job_id)
        assert (record.state, record.reason) == (state, reason), record.message
        assert [attempt.state for attempt in record.attempts] == ([state] if attempts is None else attempts)
        assert all(seen_inside)
        return record


@contextlib.contextmanager
def deployed(tmp_path_factory, *makers):
    """One side for each maker, each with a folder and a Redis of its own."""
    with contextlib.ExitStack() as stack:
        sides = []
        for make in makers:
            folder = tmp_path_factory.mktemp("side")
            with skip_if_unavailable():
                server = stack.enter_context(RedisServer(folder))
            sides.append(make(folder, server))
            stack.callback(sides[-1].close)
        yield sides


def start_workers(sides, *flags, **options):
    """One worker on each side, started together."""
    for side in sides:
        side.worker = side.start_worker(*flags, **options)
    for side in sides:
        side.worker.logged(side.READY)
    return sides


def alike(sides, scenario):
    """Run the scenario on the stock side, which is first, then on the others. Returns what all have seen."""
    stock, *others = sides
    expected = scenario(stock)
    for side in others:
        seen = scenario(side)
        assert seen == expected, f"{side.kind} differs from the stock queue:\n{seen!r}\n{expected!r}"
    return expected
