"""Which waiting job a worker starts, and on which devices. Everything here is a pure function.

Jobs go in order, and one that doesn't fit is passed over. Once that has happened often enough it is starving: it goes
first, and reserves room on one host, which later jobs then leave alone unless they will be gone in time. Each worker
decides for its own host. Redis checks only that nothing is booked past its whole, so a decision made on an old ledger
costs at most another look.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobguard._model.placing import BYSTANDERS, WHOLE, Booking, Gpu, Ledger, Machine, Needs, Reservation, Spot, Waiter

# Reserving leaves devices idle, so it waits for a job to be overtaken. A count suits jobs of seconds and of days alike.
# Once is enough for a job that needs half a host, which chance would hardly ever leave free.
OVERTAKINGS = 32  # it has to equal KEPT_PLACES in 3_ledger.lua
_ROUNDING = 1e-6  # the store rounds a shortfall, and two equal hosts must not take a job from each other


@dataclass(frozen=True)
class Choice:
    waiter: Waiter | None = None
    spot: Spot | None = None
    """None for a job that needs nothing."""
    reservation: Reservation | None = None
    """One to make, or to renew."""
    look_in: float = math.inf
    """When the answer may change with no announcement."""


def with_strangers(machine: Machine, ledger: Ledger, before: Machine | None = None) -> Machine:
    """Note on each device what its use shows beyond its bookings. `before` is the last answer."""
    booked, gpus = [booking.spot for booking in ledger.bookings], []
    for gpu in machine.gpus:
        foreign = gpu.used_share - _booked(gpu, booked)
        if freed := _booked(gpu, ledger.just_freed):  # the reading may be older, so earlier answers decide the doubt
            known = gpu.foreign_in([*ledger.just_freed, before] if before else ledger.just_freed)
            foreign = max(foreign - freed, min(foreign, known))
        gpus.append(replace(gpu, foreign=foreign if foreign > BYSTANDERS else 0))
    return replace(machine, gpus=gpus)


def _booked(gpu: Gpu, spots: Sequence[Spot]) -> int:
    return sum(spot.share_of(gpu) for spot in spots)


def fit(needs: Needs, machine: Machine, taken: Sequence[Spot], kept: Sequence[Spot] = ()) -> Spot | None:
    """A place beside `taken`. Processes that are `kept` give way, but are spared if there is a choice."""
    if needs.memory and sum(spot.memory for spot in taken) + needs.memory > machine.memory:
        return None
    choices = []
    for gpu in machine.gpus if needs.gpus else ():
        left = WHOLE - gpu.foreign_beside(taken) - _booked(gpu, taken) - needs.share_of(gpu)
        if left >= 0:
            left -= _booked(gpu, kept)
            # The tightest fit keeps whole devices free, and the smallest device keeps the large ones.
            choices.append(((left < 0, abs(left), gpu.memory or 0, gpu.number), gpu))
    if len(choices) < needs.gpus:
        return None
    return _spot(needs, [gpu for _, gpu in sorted(choices, key=lambda choice: choice[0])])


def _spot(needs: Needs, best_first: Sequence[Gpu]) -> Spot:
    gpus = sorted(best_first[: needs.gpus], key=lambda gpu: gpu.number)
    return Spot(tuple(gpus), max(map(needs.share_of, gpus), default=0), needs.memory)


def _reserve(waiter: Waiter, machine: Machine, taken: Sequence[Spot]) -> Reservation | None:
    """The devices that are nearest to being free. None if a stranger is in the way, who may never leave."""
    needs = waiter.want.needs
    gpus = [gpu for gpu in machine.gpus if needs.share_of(gpu) + gpu.foreign <= WHOLE]
    if len(gpus) < needs.gpus or needs.memory > machine.memory:
        return None
    spot = _spot(needs, sorted(gpus, key=lambda gpu: (_booked(gpu, taken), gpu.number)))
    lacking = sum(max(0, _booked(gpu, taken) + spot.share - WHOLE) for gpu in spot.gpus) / WHOLE
    lacking += max(0, sum(one.memory for one in taken) + needs.memory - machine.memory) / machine.memory
    return Reservation(waiter.run, "", waiter.place, spot, lacking)


def _is_large(needs: Needs, machine: Machine) -> bool:
    return needs.gpus >= max(2, len(machine.gpus) / 2) or needs.memory > machine.memory / 2


def _is_starving(waiter: Waiter, machine: Machine, ledger: Ledger) -> bool:
    overtakings = sum(place > waiter.place for place in ledger.recent_places)
    is_overtaken = overtakings >= (1 if _is_large(waiter.want.needs, machine) else OVERTAKINGS)
    return is_overtaken or waiter.goes_ahead or waiter.reserved_on is not None


def _frees_at(reserved: Spot, machine: Machine, bookings: Sequence[Booking]) -> float | None:
    """When the reserved room is sure to be free. None if that depends on a job with no time limit."""
    for moment in sorted(booking.ends_by for booking in bookings if booking.ends_by):
        left = [booking.spot for booking in bookings if (booking.ends_by or math.inf) > moment]
        has_memory = sum(spot.memory for spot in left) + reserved.memory <= machine.memory
        if has_memory and all(_booked(gpu, left) + reserved.share <= WHOLE for gpu in reserved.gpus):
            return moment
    return None


def is_kept_out(waiter: Waiter, machine: Machine) -> bool:
    """By strangers alone."""
    return machine.could_hold(waiter.want.needs) and not fit(waiter.want.needs, machine, [])


def kept_among_strangers(machine: Machine, ledger: Ledger) -> list[Booking]:
    """A kept process that holds more than its share looks like a stranger, whom no job that waits would ever evict."""
    filled = [gpu for gpu in machine.gpus if gpu.foreign]
    return [booking for booking in ledger.bookings if booking.kept and any(map(booking.spot.share_of, filled))]


def blocks_lane(waiter: Waiter, machine: Machine) -> bool:
    """Whether the job is too large for this machine or for what strangers leave, and one of its lane might not be."""
    needs = waiter.want.needs
    smallest = replace(needs, gpu_memory=needs.gpu_memory // 2, memory=needs.memory // 2)
    if machine.could_hold(needs):
        return not fit(needs, machine, []) and bool(fit(smallest, machine, []))
    return not waiter.is_aside and machine.could_hold(smallest)


def aside_mark(needs: Needs, machine: Machine) -> str:
    """Tells the lane in which a job that blocks its own is to wait.

    A stranger may leave, so a job that one keeps out must not go behind those that will never fit. It joins the jobs
    that are within a sixteenth of its size.
    """
    if not machine.could_hold(needs):
        return machine.size
    return f"<gpu {(needs.gpu_memory << 5) >> needs.gpu_memory.bit_length()}>"


def choose(waiters: Sequence[Waiter], machine: Machine, ledger: Ledger) -> Choice:
    if not ledger.admits:
        return Choice()
    running = ledger.running
    taken, kept = [booking.spot for booking in running], [booking.spot for booking in ledger.bookings if booking.kept]
    # Until the reading is surely newer than the last job's end, the next would inherit a stranger who may have left.
    if in_doubt := [gpu for gpu in machine.gpus if gpu.foreign and gpu.foreign_in(ledger.just_freed)]:
        taken.append(Spot(in_doubt, WHOLE))
    in_force, choice = ledger.reservation, Choice()
    # To be overtaken by more urgent jobs is what a low priority asks for.
    needy = [waiter for waiter in waiters if waiter.want.needs and machine.could_hold(waiter.want.needs)]
    top = min((waiter.want.rank for waiter in needy), default=0)
    starving = {waiter.run for waiter in needy if waiter.want.rank == top and _is_starving(waiter, machine, ledger)}

    def order(waiter: Waiter) -> tuple[int, bool, float]:
        """Room for a large job is rare, so it is used before a small one can break it up."""
        is_urgent = waiter.goes_ahead or waiter.run in starving or _is_large(waiter.want.needs, machine)
        return waiter.want.rank, not is_urgent, waiter.place

    for waiter in sorted(waiters, key=order):
        ready_at = waiter.place + waiter.shuns_for if waiter.shuns == ledger.host else 0
        if (wait := max(ready_at, ledger.opens_at if waiter.want.needs else 0) - ledger.now) > 0:
            choice = replace(choice, look_in=min(choice.look_in, wait))
            continue
        if not waiter.want.needs:
            return replace(choice, waiter=waiter)
        is_ahead = in_force and (
            in_force.run == waiter.run or (waiter.run in starving and waiter.place <= in_force.place)
        )
        senior = None if is_ahead else in_force
        spot = fit(waiter.want.needs, machine, [*taken, senior.spot] if senior else taken, kept)
        if not spot and senior and waiter.want.longest:
            gap_ends = _frees_at(senior.spot, machine, running)
            spot = (
                fit(waiter.want.needs, machine, taken, kept)
                if ledger.now + waiter.want.longest <= (gap_ends or 0)
                else None
            )
        if spot:
            return replace(choice, waiter=waiter, spot=spot)
        wanted = _reserve(waiter, machine, taken) if not senior and waiter.run in starving else None
        # It goes to the host that is nearest to having room.
        if wanted and (waiter.reserved_on in (None, ledger.host) or wanted.shortfall < waiter.shortfall - _ROUNDING):
            in_force, choice = wanted, replace(choice, reservation=wanted)
    return choice
