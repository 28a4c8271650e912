"""The scheduler as a whole. Every change of state enters through a method of `Farm`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from schedload._core.effects import Effects
from schedload._core.features.platform_groups import Groups
from schedload._core.features.shares import Shares
from schedload._core.features.track_records.outcomes import Outcomes, Result
from schedload._core.features.track_records.records import Records
from schedload._core.features.usage import Usage
from schedload._core.holds.hold import KEYED_SECONDS, UNKEYED_SECONDS, Hold, Slot
from schedload._core.holds.ledger import Ledger
from schedload._core.holds.owners import Owners
from schedload._core.hosts.membership import Fields, Membership, Report
from schedload._core.hosts.state import HostState, Topology
from schedload._core.hosts.table import HostTable
from schedload._core.index.ranked_views import Views
from schedload._core.placement.place import Placer
from schedload._core.policy import Policy
from schedload._core.queue.buckets import Waiter
from schedload._core.queue.service import Waiting
from schedload._core.queue.starvation import StarvationGuard
from schedload._core.request import Request
from schedload._model.errors import RefusedError


class Farm:
    def __init__(self, policy: Policy, *, epoch: str = "0", wall_offset: float = 0) -> None:
        self.policy = policy
        # Names this run of the chooser, so that its keys differ from an earlier one's.
        self.epoch = epoch
        self.effects = Effects(wall_offset=wall_offset)
        self.table = HostTable()
        self.membership = Membership(self.table, self.effects)
        self.ledger = Ledger(self.table, self.effects)
        self.owners = Owners()
        self.shares = Shares(policy)
        self.records = Records(policy, self.effects)
        self.usage = Usage(self.effects)
        self.groups = Groups(self.effects)
        self.outcomes = Outcomes(self.table, self.records, self.usage, self.groups)
        self.views = Views(self.table, policy, self.records.unit_time_for)
        self.placer = Placer(self)
        self.starvation = StarvationGuard(self)
        self.waiting = Waiting(self)
        self.queue = self.waiting.queue
        self._key_numbers = itertools.count(1)

    def set_policy(self, policy: Policy, now: float) -> None:
        self.policy = self.records.policy = policy
        self.shares.set_policy(policy)
        self.views = Views(self.table, policy, self.records.unit_time_for)
        self.waiting.requeue_all(now)

    # Hosts

    def join(
        self, report: Report, now: float, *, interval: float = 1, topology: Topology = ()
    ) -> HostState:
        host = self.membership.join(report, interval=interval, topology=topology, now=now)
        self.waiting.serve(now)
        return host

    def report(self, host: HostState, report: Report, now: float) -> None:
        self.membership.report(host, report, now)
        self.waiting.serve(now)

    def leave(self, host: HostState, now: float) -> None:
        self.membership.leave(host, now)
        self.waiting.serve(now, obstacles_moved=True)

    def set_drain(self, key: str, fields: Fields | None, now: float) -> None:
        self.membership.set_drain(key, fields)
        self.waiting.serve(now)

    # Holds

    def new_key(self) -> str:
        return f"auto-{self.epoch}-{next(self._key_numbers)}"

    def pick(self, request: Request, now: float) -> Hold | None:
        """Grant a request now, or return None and leave everything as it was."""
        user = request.caller.user
        old = self.ledger.find(user, request.key)
        if old is None and self._has_most_holds(user):
            raise RefusedError(f"{user} has {self.policy.max_holds_per_user} holds, the limit")
        if old and request.session and old.request.origin == request.origin:
            return old  # The owner asked again because it missed the answer.
        hold = self.grant(request, request.key, now)
        if self.queue.length:
            if hold and (waiter := self.queue.find(user, request.key)):
                self.waiting.displace(waiter, now)
            self.waiting.serve(now, obstacles_moved=old is not None)
        return hold

    def _has_most_holds(self, user: str) -> bool:
        return len(self.ledger.by_user.get(user, ())) >= self.policy.max_holds_per_user

    def grant(self, request: Request, key: str | None, now: float) -> Hold | None:
        """Place a request, in place of any hold with its key. It serves no waiters."""
        old = self.ledger.find(request.caller.user, request.key)
        if old:
            self._uncharge(old)
        elif self._has_most_holds(request.caller.user):
            self.placer.obstructed = True
            return None
        slots = self._fixed_slots(request) if request.fixed_pid else self.placer.place(request, now)
        if slots is None:
            if old:
                self._charge(old, old.slots)
            return None
        if old:
            self._remove_hold(old, "release", now, is_loss=old.request.session != request.session)
        hold = Hold(key or self.new_key(), request, slots, now)
        seconds = request.hold_time
        if seconds is None and not request.session:
            seconds = KEYED_SECONDS if request.key else UNKEYED_SECONDS
        if seconds == 0:
            self.placer.undo(slots)
            return hold
        hold.expires = None if seconds is None else now + seconds
        self._charge(hold, ())
        self.enter(hold, now, is_new=True)
        return hold

    def _fixed_slots(self, request: Request) -> list[Slot]:
        """A fixed load states a fact, so it needs no room."""
        query = request.parts[0].query
        host = self.table.hosts.get(next(iter(query.selection.among or ()), ""))
        if host is None or host.real or query.needs.exclusive:
            raise RefusedError("only a fake host takes a fixed load from another machine")
        return [self.placer.take(host, query.needs)]

    def _charge(self, hold: Hold, uncharged: Iterable[Slot]) -> None:
        for slot in uncharged:
            self.ledger.charge(slot)
        self.shares.count(hold.request, hold.slots, +1)
        self.queue.holdings_changed(hold.request)

    def _uncharge(self, hold: Hold) -> None:
        self.placer.undo(hold.slots)
        self.shares.count(hold.request, hold.slots, -1)
        self.queue.holdings_changed(hold.request)

    def enter(self, hold: Hold, now: float, *, is_new: bool) -> None:
        self.ledger.add(hold)
        self.outcomes.started(hold, now, is_new=is_new)
        if session := hold.request.session:
            owner = self.owners.find(hold.user, session)
            owner = owner or self.owners.heard(hold.user, session, now, self.policy.owner_silence)
            owner.holds[hold.key] = hold

    def reinstate(self, hold: Hold, now: float, *, if_free: bool) -> bool:
        """Enter a hold that another chooser, or an earlier run of this one, granted."""
        for index, slot in enumerate(hold.slots):
            if if_free and not self.ledger.is_free(slot, self.policy):
                self.placer.undo(hold.slots[:index])
                return False
            self.ledger.charge(slot)
        self._charge(hold, ())
        self.enter(hold, now, is_new=False)
        return True

    def _remove_hold(self, hold: Hold, event: str, now: float, *, is_loss: bool) -> None:
        self.ledger.remove(hold, event)
        self.outcomes.ended(hold, now)
        if owner := self.owners.find(hold.user, hold.request.session):
            del owner.holds[hold.key]
            owner.lapses += is_loss

    def end(self, hold: Hold, now: float, *, event: str = "release", is_loss: bool = False) -> None:
        """End a hold. It serves no waiters."""
        self._uncharge(hold)
        self._remove_hold(hold, event, now, is_loss=is_loss)

    def release(
        self,
        user: str,
        key: str,
        now: float,
        result: Result | None = None,
        session: str | None = None,
    ) -> bool:
        """End a user's hold or wait, and say whether there was one. `session` is its owner."""
        hold = self.ledger.find(user, key)
        if hold and session and hold.request.session != session:
            return False  # Its key has been given to a newer hold.
        if hold:
            self.end(hold, now, is_loss=session is None)
        if result:
            self.outcomes.of_hold(user, key, result)
        waiter = None if session else self.queue.find(user, key)
        if waiter:
            self.waiting.fail(waiter, RefusedError(f"the wait for hold {key} was cancelled"), now)
        self.waiting.serve(now, obstacles_moved=True)
        return bool(hold or waiter)

    def renew(self, hold: Hold, hold_time: float | None, now: float) -> None:
        request = hold.request
        if hold_time is not None:
            request.hold_time = hold_time
        if request.hold_time is not None or not request.session:
            hold.expires = now + (KEYED_SECONDS if request.hold_time is None else request.hold_time)
            self.ledger.amended(hold)

    def attach(self, hold: Hold, rank: int, pid: int, born: object, now: float) -> None:
        slot = hold.slots[rank]
        hold.attach(rank, pid, born)
        slot.host.attached[hold.job_name(rank)] = slot
        self.table.changed(slot.host)
        self.ledger.amended(hold)
        self.waiting.serve(now)

    def wait(self, request: Request, now: float) -> Waiter:
        """Put a request that `pick` could not grant in line."""
        return self.waiting.add(request, now)

    def withdraw(self, waiter: Waiter, now: float) -> None:
        self.waiting.remove(waiter, now)
        self.waiting.serve(now)

    # Time

    def discount_stall(self, stall: float, now: float) -> None:
        """The chooser itself was not listening for `stall` seconds: that is nobody's silence."""
        self.membership.discount_stall(stall, now)
        self.owners.discount_stall(stall, now)

    def tick(self, now: float) -> None:
        self.membership.tick(now)
        ended = False
        for hold in self.ledger.expiries.due(now):
            self.end(hold, now, event="expire", is_loss=True)
            ended = True
        for hold in self.owners.lapsed(now):
            self.end(hold, now, event="lapse", is_loss=True)
            ended = True
        self.waiting.tick(now, obstacles_moved=ended)
        self.views.catch_up()
        self.effects.save_due(now)
