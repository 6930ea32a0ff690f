"""One attempt's hold on the GPUs and RAM that were booked for it, from before its process starts until that is gone."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from jobguard._model import threads
from jobguard._model.errors import StoreUnavailable
from jobguard._model.placing import Lodging
from jobguard._process.slots import Kept, Slot, Slots
from jobguard._store.bookings import HeldBooking
from jobguard._store.lease import Lease

log = logging.getLogger("jobguard")


class Tenancy:
    def __init__(self, lease: Lease, lodging: Lodging) -> None:
        self._lease, self.lodging, self._bookings = lease, lodging, lease.heartbeat.bookings
        self.is_in = False
        self._is_kept = False

    def _booking(self, *, kept: bool = False) -> HeldBooking:
        return HeldBooking(self._lease.token, self._lease.run, self._lease.job.id, self.lodging.spot, kept)

    def move_in(
        self, longest: float | None, keeps_waiting: Callable[[], bool], kept: Kept | None, vacate: Callable[[], None]
    ) -> None:
        """Wait until no other process has the devices.

        `kept` is a process of the job's own slot that could run it. The job is given that one's devices if it can be,
        and otherwise `vacate` is called.
        """
        began, offer = time.monotonic(), kept.token if kept else None
        if offer:
            self._bookings.withhold(offer)
        while not self.is_in:
            try:
                entry = self._lease.move_in(self.lodging, longest, offer)
            except StoreUnavailable as error:
                log.debug("Job %s waits for Redis before it takes its devices: %s", self._lease.job.id, error)
            else:
                if entry is None or not entry.reuses:
                    vacate()
                elif offer:
                    self._bookings.note_passed_on(offer)
                if entry is None:  # the attempt has been given up
                    return
                self.lodging, self.is_in, offer = replace(self.lodging, spot=entry.spot), entry.is_in, None
            if not self.is_in and not keeps_waiting():
                vacate()
                return
            time.sleep(0 if self.is_in else min(0.25, 0.005 + (time.monotonic() - began) / 10))
        self.hold()

    def hold(self) -> None:
        self.is_in = True
        self._bookings.hold(self._booking())

    def withhold(self) -> None:
        """The lease is about to be let go, or a successor to take over."""
        self._bookings.withhold(self._lease.token)

    def leave_to(self, slots: Slots, slot: Slot) -> None:
        """The job's process was kept, and has the devices until another job wants them."""
        bookings, token, self._is_kept = self._bookings, self._lease.token, True

        def on_gone() -> None:
            bookings.end(token)
            try:
                bookings.vouch()
            except StoreUnavailable as error:  # the heartbeat goes on trying
                log.debug("Could not yet end the booking of a process that was kept: %s", error)

        kept = slot.kept = Kept(token, on_gone)

        def on_wanted() -> None:
            if not kept.is_going:
                kept.is_going = True
                kept.is_going &= bool(threads.try_to_start(lambda: slots.evict(slot, kept), "jobguard-evict"))

        bookings.hold(self._booking(kept=True), on_wanted)

    def end(self) -> None:
        """Letting go of the lease has done this too, unless the lease had been taken or Redis had lost it."""
        if not self._is_kept:
            self._bookings.end(self._lease.token)
