"""A job's idle CPUs, lent to the jobs that it starts. The hosts have the accounts of the loans."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from schedload._core.changes import Changes, Topic
from schedload._core.holds.hold import Hold, Slot
from schedload._core.nested import remove_from
from schedload._core.placement import match
from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Preference, Rule
from schedload._core.request import Part, Query, Request

if TYPE_CHECKING:
    from schedload._core.hosts.charge import Charge
    from schedload._core.hosts.state import HostState


def topic_of(request: Request) -> Topic:
    """It comes up when the job that made this request gets CPUs back."""
    return "parent", request.parent or ""


def past_a_drain(attempt: Attempt, query: Query) -> Query:
    """A drain waits for the lender, which waits for this request."""
    if not attempt.lender or attempt.lender.host.undrained:
        return query
    return query._replace(selection=query.selection._replace(allow_drained=True))


def rules(attempt: Attempt, part: Part) -> Iterable[Rule | Preference]:
    """Prefer the lender's host. If that is drained, stand in for the rule that was lifted."""
    if not attempt.lender:
        return ()
    own, load = attempt.lender.host, part.query.needs.load
    lendable = own.lendable(attempt.lender)

    def slots(host: HostState) -> float:
        if host.undrained:
            return math.inf
        return lendable // load if host is own and load > 0 else 0

    found: list[Rule | Preference] = []
    if load and lendable:
        found.append(Preference(lambda usable: own if own in dict(usable) else None, also=[own]))
    if not own.undrained:
        found.append(match.UNDRAINED._replace(test=slots, slots=slots))
    return found


class Loans:
    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        # Gives the hold of the running job that has this id.
        self.hold_of: Callable[[str], Hold | None] = lambda job_id: None
        self._borrowers: dict[Charge, dict[Hold, None]] = {}

    def lender_for(self, request: Request) -> Slot | None:
        """The slot of the job that made this request, if it may lend."""
        hold, rank = self.hold_of(request.parent or ""), request.options.get("parent_rank", 0)
        if not hold or hold.user != request.caller.user or rank >= len(hold.slots):
            return None
        slot: Slot = hold.slots[rank]
        return None if slot.cpu_set else slot

    def started(self, hold: Hold) -> None:
        for slot in hold.slots:
            if slot.lender and slot.lender in slot.host.lent:
                self._borrowers.setdefault(slot.lender, {})[hold] = None
            else:  # A lender may end between the steps of a pick.
                slot.lender, slot.borrowed = None, 0

    def ended(self, hold: Hold) -> list[Hold]:
        """Return the holds that have borrowed from it."""
        for slot in hold.slots if hold.request.parent else ():
            if slot.lender:
                remove_from(self._borrowers, slot.lender, hold)
                self._changes.announce(topic_of(hold.request))
        if not self._borrowers:
            return []
        return [one for slot in hold.slots for one in self._borrowers.pop(slot, ())]
