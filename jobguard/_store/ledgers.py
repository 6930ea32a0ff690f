"""The store's answers about a host's ledger, as types. Any thread may call these."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from jobguard._model.placing import Booking, Gpu, Ledger, Needs, Reservation, Spot, Waiter, Want
from jobguard._store.store import Store

Json = Mapping[str, Any]
"""From Lua, which leaves out what is None, and writes an empty list as {}."""


def gpu_from(data: Json) -> Gpu:
    return Gpu(data["number"], data.get("uuid"), data.get("memory"), data.get("used"), data.get("foreign", 0))


def spot_from(data: Json) -> Spot:
    return Spot(tuple(map(gpu_from, data["gpus"])), data["share"], data["memory"])


def booking_from(data: Json) -> Booking:
    return Booking(spot_from(data["spot"]), data["job_id"], data.get("ends_by"), bool(data.get("kept")))


def want_from(data: Json | None) -> Want:
    return Want(Needs(**data["needs"]), data.get("longest"), data["rank"]) if data else Want()


def for_lua(want: Want) -> Json | None:
    return {**vars(want), "lane": want.lane} if want.needs else None


def waiter_from(data: Json) -> Waiter:
    reserves = data.get("reserves") or {}
    want, place = want_from(data.get("want")), float(data["place"])
    reserved = reserves.get("host"), reserves.get("shortfall", 0)
    shunning = data.get("shuns"), data.get("shuns_for", 0)
    return Waiter(data["run"], place, want, *shunning, *reserved, "aside" in data, "ahead" in data)


def reservation_from(data: Json) -> Reservation:
    return Reservation(data["run"], data["job_id"], float(data["place"]), spot_from(data["spot"]), data["shortfall"])


def ledger_from(host: str, data: Json) -> Ledger:
    return Ledger(
        host=host,
        now=float(data["now"]),
        bookings=tuple(map(booking_from, data["bookings"])),
        reservation=reservation_from(data["reservation"]) if "reservation" in data else None,
        recent_places=tuple(map(float, data["places"])),
        opens_at=float(data["opens_at"]),
        just_freed=tuple(spot_from(one["spot"]) for one in data["freed"]),
        why_closed=data.get("drain") or data.get("cordon"),
        admits=data["admits"],
    )


def evict_kept(store: Store, job_id: str) -> None:
    """Ask the process that was kept after this job to go."""
    store.call("evict_kept", host=store.settings.host, job_id=job_id)


def reserve(store: Store, reservation: Reservation) -> None:
    # The place goes as text, since Lua would round it and a job has to compare equal to itself.
    store.call("reserve", host=store.settings.host, reservation=reservation, place=repr(reservation.place))
