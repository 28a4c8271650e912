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


def prefer_lender(attempt: Attempt, part: Part) -> Iterable[Preference]:
    lender = attempt.lender
    if not (lender and part.query.needs.load and lender.host.lendable(lender)):
        return ()
    host = lender.host
    return [Preference(lambda usable: host if host in dict(usable) else None, also=[host])]


def past_a_drain(attempt: Attempt, query: Query) -> Query:
    """A drain waits for the lender, which waits for this request."""
    if not attempt.lender or attempt.lender.host.undrained:
        return query
    return query._replace(selection=query.selection._replace(allow_drained=True))


def only_lent_if_drained(attempt: Attempt, part: Part) -> Iterable[Rule]:
    """It stands in for the rule that `past_a_drain` lifts."""
    lender, load = attempt.lender, part.query.needs.load
    if not lender or lender.host.undrained:
        return ()
    lent = lender.host.lendable(lender) // load if load > 0 else 0

    def slots(host: HostState) -> float:
        return math.inf if host.undrained else lent if host is lender.host else 0

    return [match.UNDRAINED._replace(test=slots, slots=slots)]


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
