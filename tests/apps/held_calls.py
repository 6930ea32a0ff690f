"""Import it in a stock RQ worker. A job that RQ has prepared is noted as `taken`, and waits for the file `call`."""

from rq.job import Job

from tests.apps import jobs

_execute = Job._execute


def _held(job):
    jobs.note("taken", job.id)
    jobs._wait_for("call")
    return _execute(job)


Job._execute = _held
