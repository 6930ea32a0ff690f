"""What to do about a job that has run out of RAM or of GPU memory, or is about to."""

from __future__ import annotations

import math

from jobguard._model.records import Attempt, Evidence, JobRecord
from jobguard._model.states import State
from jobguard._model.units import format_size, parse_size
from jobguard._present import forecasts
from jobguard._present.circumstances import Circumstances
from jobguard._present.figures import NEAR_THE_LIMIT
from jobguard._present.forecasts import Shape
from jobguard._present.remedies import Remedy, already_raised, limit_now, retries, typed_size

_MARGIN = 1.25  # over a need that has been measured or forecast
_WORTH_RAISING = 1.1
# With nothing else to go by. A kill hides how high the curve would have gone, and the steeper it was the more so.
_FACTORS = {Shape.LEVEL: 1.5, Shape.LEAK: 2, Shape.SPIKE: 4, Shape.CLIMB: 4}


def after_oom(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy:
    seen = attempt.evidence
    if attempt.reason == "gpu":
        return _after_gpu(seen, record, known)
    if attempt.reason == "soft-limit":
        return _after_soft_limit(attempt, record, known)
    if attempt.reason == "limit" and seen.memory_limit:
        return _after_limit(attempt, record, known)
    return _after_kernel(attempt, record, known)


def while_running(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy | None:
    """None unless the attempt is close to its limit, and still growing."""
    seen, limit = attempt.evidence, limit_now("max_memory", record, known)
    if not limit or (seen.memory or 0) < NEAR_THE_LIMIT * limit or forecasts.shape_of(attempt) is Shape.LEVEL:
        return None
    text = f"It holds {format_size(seen.memory or 0)} of its {format_size(limit)} max_memory, and has been growing."
    return _raise(text, max(1.5 * limit, _forecast(attempt, record, known) or 0), limit, record, known)


def _reached(seen: Evidence) -> int:
    return max(seen.peak_memory or 0, forecasts.high_by(seen.memory_curve, 1))


def _forecast(attempt: Attempt, record: JobRecord, known: Circumstances) -> float | None:
    """Where a leak would stand at the job's end, with a margin."""
    curve = attempt.evidence.memory_curve
    if forecasts.shape_of(attempt) is not Shape.LEAK:
        return None
    took = curve[-1][0]
    rest = forecasts.time_to_go(attempt, record, took) or (forecasts.longest_run(known.successes) or 0) - took
    return _MARGIN * (_reached(attempt.evidence) + forecasts.growth(curve) * rest) if rest > 0 else None


def _diagnosis(attempt: Attempt, record: JobRecord, known: Circumstances, passed: int) -> tuple[str, float]:
    """What the curve and the task's successes say, and how much the job should get, having needed over `passed`."""
    curve, shape = attempt.evidence.memory_curve, forecasts.shape_of(attempt)
    forecast, proven = _forecast(attempt, record, known), forecasts.highest_peak(known.successes)
    if shape is Shape.LEAK:
        rate = forecasts.growth(curve)
        pace = f"{format_size(rate)} a second" if curve[-1][0] < 120 else f"{format_size(rate * 60)} a minute"
        said = [
            f"Memory grew through the whole run, by {pace}, as a leak does: look for what accumulates at each step."
        ]
        said += [] if attempt.progress else ["It reported no progress, so it may also have been loading all that time."]
        said += [f"At that rate the job would end at about {format_size(forecast / _MARGIN)}."] if forecast else []
    elif shape is Shape.SPIKE:
        said = [
            f"Memory stayed within {format_size(forecasts.high_by(curve, 0.9))} and then jumped, so this is a spike "
            "and no leak: look at what the job did last, such as a validation, a save or an outsized batch."
        ]
    elif shape is Shape.LEVEL:
        said = ["Memory was level for much of the run, with no sign of a leak, and the job needed a little more."]
    else:
        said = ["Memory was still climbing fast, so the job may need far more than it had."]
    measured = [forecast] if forecast else []
    if proven and proven > passed:
        said.append(f"This task has succeeded with a peak of {format_size(proven)}.")
        measured.append(_MARGIN * proven)
    elif proven and proven < 0.75 * passed:
        said.append(
            f"This task's latest successes took at most {format_size(proven)}, so see what differs in this job."
        )
    return " ".join(said), max(_MARGIN * passed, *measured) if measured else _FACTORS[shape] * passed


def _is_worth_raising(limit: int, size: str, most: int) -> bool:
    """`size` has been rounded down to fit within `most`, which may have taken it below the limit."""
    return most >= _WORTH_RAISING * limit and parse_size(size) > limit


def _raise(text: str, wanted: float, limit: int, record: JobRecord, known: Circumstances) -> Remedy:
    """Propose `wanted` as `max_memory`, or as much of it as the job could be given."""
    most = known.most_memory
    size = typed_size(wanted, at_most=most)
    if most and not _is_worth_raising(limit, size, most):
        return Remedy(
            f"{text} It can be given no more than {format_size(most)} here, so have it hold less data at once, or "
            "give it a larger host.",
            resumes=False,
        )
    options = {"max_memory": size, **_room_for(size, known)}
    if (soft := limit_now("soft_max_memory", record, known)) and soft < limit:  # or it would stop the job as before
        options["soft_max_memory"] = f"{soft * parse_size(size) // limit >> 20}MiB"
    short = ", which is all that there is room for" if most and wanted > most else ""
    return Remedy(f"{text} Raise max_memory (try {size}{short}), or have the job hold less data at once.", options)


def _room_for(size: str, known: Circumstances) -> dict[str, str]:
    """Without this it might start on too small a host again, or with only the RAM set aside that it has outgrown."""
    outgrown = (known.host_memory, known.overrides.get("needs_memory") if known.can_resume else None)
    return {"needs_memory": size} if any(room and parse_size(size) > room for room in outgrown) else {}


def _after_limit(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy:
    limit, now = attempt.evidence.memory_limit or 0, limit_now("max_memory", record, known)
    text, wanted = _diagnosis(attempt, record, known, max(limit, _reached(attempt.evidence)))
    if now is None or now > limit:
        text += f" max_memory has since been {f'raised to {format_size(now)}' if now else 'lifted'}."
        is_superseded = now is None or attempt.number < record.attempts[-1].number or record.state.terminal
        # Only a measured need is reason to doubt a limit that has yet to be tried.
        measured = max(_forecast(attempt, record, known) or 0, forecasts.highest_peak(known.successes) or 0)
        if is_superseded or measured <= (now or 0):
            return Remedy(text)
    remedy = _raise(text, wanted, now or limit, record, known)
    if not (remedy.options and record.state.terminal and attempt is record.attempts[-1]):
        return remedy
    if not known.grows:
        unknown_need = forecasts.shape_of(attempt) in (Shape.CLIMB, Shape.SPIKE) and not known.successes
        how = "grow_memory_to" if known.retry_on.get(State.OOM) else 'grow_memory_to and retry_on={"oom": 2}'
        hint = f" With {how}, each retry would get twice as much." if unknown_need else ""
        return Remedy(remedy.text + hint, remedy.options)
    if known.retry_on.get(State.OOM) or any(change.kind == "grow" for change in record.changes):
        return remedy
    text = f"{remedy.text} Its grow_memory_to acts only on a retry, and retry_on allows none after an oom."
    return Remedy(text, {**remedy.options, **retries(known, State.OOM, 2)})


def _after_soft_limit(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy:
    text, wanted = _diagnosis(attempt, record, known, _reached(attempt.evidence))
    if forecasts.shape_of(attempt) is Shape.LEAK and record.remembered and not known.retry_on.get(State.OOM):
        text += ' Until it is found, set retry_on={"oom": 5}, so that the job goes on in a fresh process each time.'
        return Remedy(text, retries(known, State.OOM, 5))
    most = known.most_memory and int(known.most_memory / _MARGIN)
    size = typed_size(wanted, at_most=most)
    if not wanted or (most and not _is_worth_raising(_reached(attempt.evidence), size, most)):
        return Remedy(f"{text} Have the job hold less data at once, or give it a larger host.", resumes=False)
    if raised := already_raised("soft_max_memory", parse_size(size), record, known):
        return Remedy(f"{text} {raised}")
    options = {"soft_max_memory": size}
    # The soft limit is of use only with room above it to save in.
    hard, above = limit_now("max_memory", record, known), _MARGIN * parse_size(size)
    higher = typed_size(above, at_most=known.most_memory)
    if hard and hard < min(above, parse_size(higher)):
        options["max_memory"] = higher
    options.update(_room_for(options.get("max_memory", size), known))
    both = ", and max_memory with it" if "max_memory" in options else ""
    return Remedy(f"{text} Raise soft_max_memory (try {size}){both}.", options)


def _after_kernel(attempt: Attempt, record: JobRecord, known: Circumstances) -> Remedy:
    """It was the host or the container that ran out, so a higher limit would not help."""
    seen = attempt.evidence
    is_telling = forecasts.shape_of(attempt) in (Shape.LEAK, Shape.SPIKE)
    text = f"{_diagnosis(attempt, record, known, _reached(seen))[0]} " if is_telling else ""
    place = f"container more than {format_size(seen.container_limit)}" if seen.container_limit else "host more memory"
    return Remedy(
        f"{text}Give the {place}, or run fewer jobs on it at once. With needs_memory, a job starts only where its RAM "
        "is free. `jobguard doctor` checks that the jobs' limits fit together."
    )


def _after_gpu(seen: Evidence, record: JobRecord, known: Circumstances) -> Remedy:
    limit, peak = seen.gpu_memory_limit, seen.peak_gpu_memory or 0
    if limit and peak > limit:
        size = typed_size(max(1.5 * limit, _MARGIN * peak))
        if raised := already_raised("max_gpu_memory", parse_size(size), record, known):
            return Remedy(f"It passed its limit on GPU memory. {raised}")
        options = {"max_gpu_memory": size}
        if known.gpu_share:  # or other jobs would be given the part of the device that it grows into
            options["needs_gpus"] = f"{min(1, math.ceil(20 * known.gpu_share * parse_size(size) / limit) / 20):g}"
        return Remedy(
            f"Use a smaller batch, or raise max_gpu_memory (try {size}). JAX and TensorFlow take most of a GPU at "
            "once, unless their preallocation is turned off.",
            options,
        )
    return Remedy("Use a smaller batch or mixed precision, and check with nvidia-smi that nothing else holds the GPU.")
