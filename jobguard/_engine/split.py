"""An attempt whose process runs the job's function alone. `in_slot` has the other arrangement."""

from __future__ import annotations

import functools
from dataclasses import replace

from jobguard._engine.attempt import Attempt
from jobguard._engine.recording import Conclusion
from jobguard._engine.succession import take_over
from jobguard._process.plan import Plan
from jobguard._process.supervisor import supervise


def run(attempt: Attempt, plan: Plan) -> Conclusion | None:
    """Run an attempt that has begun, in a copy of this process. None if it has been given up.

    The caller then tells the queue, and calls `let_go`.
    """
    attempt.move_in()
    plan = replace(plan, terms=attempt.terms(plan.terms), start_method=attempt.assignment.options.start_method)
    successor = functools.partial(take_over, attempt)
    start = functools.partial(supervise, plan, attempt.label, shutdown=attempt.adapter.shutdown, successor=successor)
    if (conclusion := attempt.watch(plan.terms, start)) is None:
        attempt.move_out()
    return conclusion
