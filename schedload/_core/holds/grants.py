"""A hold's life: granted, perhaps replaced, and ended. Nothing here serves waiters."""

from __future__ import annotations

import itertools
import math

from schedload._core.bookings.booking import Booking, Terms, numbered
from schedload._core.features.counters import taken_by
from schedload._core.features.shares import HOLD_LIMIT
from schedload._core.holds.hold import Hold, Slot, lifetime
from schedload._core.holds.loans import topic_of
from schedload._core.hosts.charge import Charge
from schedload._core.placement.attempt import CHARGE_COST, Attempt
from schedload._core.placement.fit import counter_total
from schedload._core.placement.rule import Refusal
from schedload._core.policy import Policy
from schedload._core.request import Request
from schedload._core.state import FarmState
from schedload._core.work import STEP, Pace, Work
from schedload._model.errors import RefusedError

# A hold with more slots than this takes several steps to charge or give back.
_SLOTS_A_STEP = STEP // CHARGE_COST


def key_taken(key: str) -> RefusedError:
    return RefusedError(f"a newer request took the key {key}")


def _in_use(hold: Hold) -> RefusedError:
    job = hold.jobs[0].id
    return RefusedError(f"job {job} is running under the key {hold.key}; wait for it, or cancel it")


class Grants:
    def __init__(self, farm: FarmState) -> None:
        self._farm = farm
        self._keys = (f"auto-{farm.epoch}-{number}" for number in itertools.count(1))
        # The time of the last tick. A grant that took many steps is dated by it.
        self.latest = 0.0
        # The time of the latest grant among the holds that were read from the store.
        self.latest_stored = -math.inf

    def new_key(self) -> str:
        return next(self._keys)

    def grant(self, request: Request, key: str | None, now: float) -> Work[Hold | Refusal]:
        """Place a request. If it replaces a hold, call `confirm` or `revoke` afterwards."""
        if request.terms:
            return (yield from self._reserve(request, request.terms, key or self.new_key(), now))
        user, seconds = request.caller.user, lifetime(request)
        before = self._farm.ledger.find(user, request.key)
        if before and before.jobs:
            raise _in_use(before)
        attempt = self._farm.placer.attempt(request, now, replacing=before, is_real=seconds != 0)
        booked = self._farm.calendar.version
        slots = (
            self._fixed(attempt)
            if request.fixed_pid
            else (yield from self._farm.placer.place(attempt))
        )
        if isinstance(slots, Refusal):
            if request.parent:  # Its parent may fall idle, or get back CPUs that it has lent.
                return slots._replace(topics=(*slots.topics, topic_of(request)), is_temporary=True)
            return slots
        length = booked != self._farm.calendar.version and request.length
        if length and self._farm.booking_rules.in_the_way(request, slots, length, now):
            yield from attempt.undo(slots)  # One of its hosts was booked between the steps.
            return (yield from self.grant(request, key, now))
        now = max(now, self.latest)
        hold = Hold(key or self.new_key(), request, slots, now)
        if request.options.get("sticky"):
            self._farm.sticky.remember(request, slots[0].host, now)
        if seconds != 0:
            hold.expires = None if seconds is None else now + seconds
            yield from self._start(hold, now, is_new=True)
        # The key may have changed hands between the steps.
        if old := self._farm.ledger.find(user, request.key):
            if old.jobs or (old is not before and old.request.arrival > request.arrival):
                error = _in_use(old) if old.jobs else key_taken(hold.key)
                if seconds != 0:
                    hold.is_revoked = True
                    yield from self._uncharge(hold, now)
                raise error
            hold.replaces = old
            self._remove(old, is_loss=old.request.session != request.session)
        if seconds != 0:
            self._enter(hold, now)
        elif old:  # There is nothing to store first.
            yield from self.confirm(hold, now)
        return hold

    def _reserve(
        self, request: Request, terms: Terms, key: str, now: float
    ) -> Work[Hold | Refusal]:
        """Book the best hosts. The hold only names them and their bookings; it is in no ledger."""
        while True:
            slots = yield from self._farm.placer.place(self._farm.placer.attempt(request, now))
            if isinstance(slots, Refusal):
                return slots
            hold = Hold(key, request, slots, now)
            try:
                yield from self._book(hold, terms, now)
            except RefusedError:
                yield from self.revoke(hold, now)
                raise
            if len(hold.bookings) == len(slots):
                return hold
            yield from self.revoke(hold, now)
            now = max(now, self.latest)

    def _book(self, hold: Hold, terms: Terms, now: float) -> Work[None]:
        """It stops at a host that another request has booked between the steps."""
        for index, slot in enumerate(hold.slots):
            own = terms._replace(id=numbered(terms.id, index, len(hold.slots)))
            booking = self._farm.calendar.fit(own, slot.host.key, max(now, self.latest))
            if not (isinstance(booking, Booking) and slot.host.joined):
                return
            limits, policy = self._farm.booking_limits, self._farm.policy
            if why := limits.why_refused(own, booking, policy, max(now, self.latest)):
                raise RefusedError(why, cause="limit")
            self._farm.jumps.note_terms(booking, own, max(now, self.latest))
            self._farm.calendar.add(booking, max(now, self.latest))
            hold.bookings += (booking,)
            if index % 4 == 3:
                yield

    def _fixed(self, attempt: Attempt) -> list[Slot] | Refusal:
        """The process is already running, so skip every rule but the limit on holds."""
        refusal = self._farm.placer.check_quotas(attempt)
        if refusal and refusal.code == HOLD_LIMIT:
            return refusal
        query = attempt.request.parts[0].query
        host = self._farm.table.hosts.get(next(iter(query.selection.among or ()), ""))
        if host is None or host.real or query.needs.exclusive:
            raise RefusedError("only a fake host takes a fixed load from another machine")
        return [attempt.take(host, query.needs)]

    def confirm(self, hold: Hold, now: float) -> Work[None]:
        """The hold is safe, so give back the one that it replaced."""
        old, hold.replaces = hold.replaces, None
        if old:
            yield from self._uncharge(old, now)

    def revoke(self, hold: Hold, now: float) -> Work[None]:
        """Take back a hold that its client never heard of, and restore the one that it replaced."""
        if hold.jobs:
            return  # Its client asked again, got it then, and has started a job under it.
        hold.is_revoked = True
        for booking in hold.bookings:
            self._farm.calendar.cancel(booking, now)
            self._farm.effects.hand_overs.append(booking.key)
            yield
        if hold not in self._farm.ledger:
            return  # It has ended, or will when a newer hold is confirmed or revoked.
        self._remove(hold, is_loss=False)
        oldest = hold
        while oldest.replaces and oldest.replaces.is_revoked:
            oldest = oldest.replaces
        if old := oldest.replaces:
            oldest.replaces = None
            self._enter(old, now)
        self._farm.changes.key_changed(hold.user, hold.key)
        yield from self._uncharge(hold, now)

    def end(
        self, hold: Hold, now: float, *, event: str = "release", is_loss: bool = False
    ) -> Work[None]:
        """`is_loss` says that its owner did not ask for this. A hold with jobs stays charged."""
        if hold not in self._farm.ledger:
            return
        if not hold.jobs:
            self._remove(hold, is_loss=is_loss)
            yield from self._uncharge(hold, now, event)
        elif not hold.is_released:
            hold.is_released, hold.expires = True, None
            self._farm.ledger.expiries.cancel(hold)
            self._farm.ledger.amended(hold)
            if is_loss and (owner := self._farm.owners.find(hold.user, hold.request.session)):
                owner.lapses += 1

    def attach(self, hold: Hold, rank: int, pid: int, born: object) -> None:
        """Name the process that uses a charged slot. The caller amends the ledger."""
        hold.attach(rank, pid, born)
        slot = hold.slots[rank]
        slot.host.attached[hold.job_name(rank)] = slot
        self._farm.table.changed(slot.host)

    def disown(self, hold: Hold) -> None:
        if not hold.is_disowned:
            self._leave_owner(hold, is_loss=False)
            hold.is_disowned = True
            self._farm.ledger.amended(hold)

    def reinstate(self, hold: Hold, now: float, *, if_free: bool) -> Work[bool]:
        """Enter a hold that another chooser, or an earlier run of this one, granted."""
        charged, pace = [], Pace()
        if hold.stored:
            self.latest_stored = max(self.latest_stored, hold.granted_at)
        for slot in hold.slots:
            if if_free and not _is_free(slot, self._farm.policy):
                break
            slot.host.charge(slot)
            self._farm.table.changed(slot.host)
            charged.append(slot)
            if pace.is_due(CHARGE_COST + len(slot.cpu_set)):
                yield
        is_oversold = if_free and any(
            amount > self._farm.counters.unheld(name)
            for name, amount in taken_by(hold.slots).items()
        )
        if is_oversold or len(charged) < len(hold.slots):
            yield from self._discharge(hold, charged)
            return False
        hold.has_moved = bool(self._farm.role.why_standby)
        self._farm.hold_meter.resume(hold, now)
        yield from self._start(hold, now, is_new=False)
        if self._farm.ledger.find(hold.user, hold.key):  # A pick took the key between the steps.
            yield from self._uncharge(hold, now)
            return False
        self._enter(hold, now)
        self.borrow_again(hold)
        self._farm.changes.key_changed(hold.user, hold.key)
        return True

    def _start(self, hold: Hold, now: float, *, is_new: bool) -> Work[None]:
        """Count a hold whose slots are charged. No step may come between its quotas and this."""
        self._farm.table.version += 1  # An attempt that is under way must check its quotas again.
        self._farm.counters.count(hold, +1, now)
        if hold.request.parent:
            self._farm.loans.started(hold)
        self._count_holdings(hold, +1)
        if hold.request.app or hold.request.group:
            yield from self._farm.outcomes.started(hold, now, is_new=is_new)
        for count, slot in enumerate(hold.slots, 1):
            self._farm.ledger.note_on_host(hold, slot.host.key)
            if not count % (5 * _SLOTS_A_STEP):
                yield
        if self._farm.effects.resource_events is not None:
            yield from self._log(hold, "allocate")

    def _count_holdings(self, hold: Hold, sign: int) -> None:
        self._farm.shares.count(hold, sign)
        self._farm.turns.count(hold, sign)

    def borrow_again(self, hold: Hold) -> None:
        """Loans are not stored, so make them again for a hold that has been reinstated."""
        if lender := self._farm.loans.lender_for(hold.request):
            host = lender.host
            self._count_holdings(hold, -1)
            for slot in hold.slots:
                cpus = min(slot.load, lender.load - host.lent.get(lender, 0))
                if slot.host is host and cpus and not slot.lender and slot is not lender:
                    slot.lender, slot.borrowed = lender, cpus
                    host.lend(lender, cpus)
            self._count_holdings(hold, +1)
            self._farm.loans.started(hold)
            self._farm.table.changed(host)

    def _end_loans(self, hold: Hold) -> None:
        """Those that outlast their lender take over what it had borrowed, and hold the rest."""
        if not (borrowers := self._farm.loans.ended(hold)):
            return
        left: dict[Charge, float] = {slot: slot.borrowed for slot in hold.slots}
        for borrower in borrowers:
            self._count_holdings(borrower, -1)
            for slot in borrower.slots:
                if old := slot.lender:
                    slot.borrowed = min(slot.borrowed, left[old])
                    left[old] -= slot.borrowed
                    slot.lender = old.lender if slot.borrowed else None
                if slot.lender:
                    slot.host.lend(slot.lender, slot.borrowed)
            self._count_holdings(borrower, +1)
            borrower.request.parent = hold.request.parent
            self._farm.loans.started(borrower)

    def _enter(self, hold: Hold, now: float) -> None:
        self._farm.ledger.add(hold)
        if (session := hold.request.session) and not hold.is_disowned:
            self._farm.owners.add(hold, session, now, self._farm.policy.owner_silence)

    def _remove(self, hold: Hold, *, is_loss: bool) -> None:
        """Take a hold out of the ledger. Its room stays charged until `_uncharge`."""
        self._farm.ledger.remove(hold)
        if hold.request.session and not hold.is_disowned:
            self._leave_owner(hold, is_loss=is_loss)

    def _leave_owner(self, hold: Hold, *, is_loss: bool) -> None:
        if owner := self._farm.owners.find(hold.user, hold.request.session):
            del owner.holds[hold.key]
            if is_loss:
                owner.lapses += 1

    def _log(self, hold: Hold, event: str) -> Work[None]:
        for count, slot in enumerate(hold.slots, 1):
            self._farm.effects.log_resources(slot.host, event, hold.key, hold.user)
            if not count % (5 * _SLOTS_A_STEP):
                yield

    def _uncharge(self, hold: Hold, now: float, event: str = "release") -> Work[None]:
        hold.has_ended = True
        self._farm.counters.count(hold, -1, now)
        self._count_holdings(hold, -1)
        self._end_loans(hold)
        self._farm.changes.announce(("user", hold.user))
        yield from self._discharge(hold, hold.slots)
        if self._farm.effects.resource_events is not None:
            yield from self._log(hold, event)
        yield from self._farm.outcomes.ended(hold, now)
        if hold.request.key and not self._farm.hold_meter.end_if_brief(hold, now):
            yield from self._farm.hold_meter.end(hold, now)
        if hold.replaces:
            yield from self.confirm(hold, now)

    def _discharge(self, hold: Hold, slots: list[Slot]) -> Work[None]:
        self._farm.changes.unfinished_releases += 1
        try:
            for count, slot in enumerate(slots, 1):
                host = slot.host
                host.discharge(slot)
                self._farm.table.changed(host)
                self._farm.ledger.forget_on_host(hold, host.key)
                self._farm.changes.free(host)
                if slot.job:
                    self._farm.effects.unwatch(host, slot.job)
                if not count % _SLOTS_A_STEP:
                    yield
        finally:
            self._farm.changes.unfinished_releases -= 1


def _has_room_on(index: int, slot: Slot) -> bool:
    """Only what is held counts, since the claimed slot's own job may be using the GPU."""
    host = slot.host
    shares, is_whole = host.holds_on_gpu(index)
    if is_whole or (shares and not slot.gpu_mem):
        return False
    device = next((one for one in host.devices() if one.number == index), None)
    if device and device.is_exclusive and shares:
        return False
    total = device.mem_total if device else 0
    return not total or sum(one.gpu_mem for one in shares) + slot.gpu_mem <= total


def _is_free(slot: Slot, policy: Policy) -> bool:
    """Whether the exclusive things that a claimed slot names on its host are unclaimed."""
    host = slot.host
    if not all(_has_room_on(index, slot) for index in slot.gpus):
        return False
    if not set(slot.cpu_set).isdisjoint(host.held_cpus):
        return False
    return not host.joined or (
        host.held_load + slot.load <= host.load_limit + 1e-6
        and all(
            host.held_counters.get(name, 0) + amount <= counter_total(host, name, policy)
            for name, amount in slot.host_use
        )
    )
