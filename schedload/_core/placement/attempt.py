"""One try at placing a request: how it sees each host, and what it has taken so far."""

from __future__ import annotations

import enum
import math

from schedload._core.changes import Topic
from schedload._core.holds.cpu_binding import choose_cpus
from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.devices import chosen, host_memory
from schedload._core.policy import Policy
from schedload._core.request import Needs, Request
from schedload._core.work import Pace, Work

# The cost of copying a host, and of charging one.
DRAFT_COST = 30
CHARGE_COST = 20


class Horizon(enum.Enum):
    """The moment that a question is about."""

    NOW = enum.auto()
    HOLDS_ENDED = enum.auto()
    # With no holds and no load, and assuming that whatever can change will favour the request.
    EMPTY = enum.auto()


NOW, HOLDS_ENDED, EMPTY = Horizon


def slot_on(host: HostState, state: HostState, needs: Needs) -> Slot:
    """A slot for `host`, with GPUs and CPUs that are free in `state`."""
    slot = Slot(host, needs.load_on(state), needs.mem, needs.host_use, needs.farm_use)
    slot.names_cpus = needs.cpus > 0
    if needs.gpus:
        devices = chosen(state, needs)
        slot.mem = host_memory(state, needs)
        slot.gpus = tuple(sorted(one.number for one in devices))
        if needs.device and needs.device.shared:
            slot.gpu_mem = needs.device.mem
            slot.gpu_excess = tuple((one.number, one.excess) for one in devices)
    if needs.bind:
        slot.cpu_set = choose_cpus(state.topology, frozenset(state.held_cpus), needs.cpus)
    return slot


class Attempt:
    """With `is_real`, a slot that it takes is charged to the host. Otherwise only to a draft."""

    def __init__(
        self,
        request: Request,
        table: HostTable,
        policy: Policy,
        now: float,
        horizon: Horizon,
        replacing: Hold | None,
        is_real: bool,
    ) -> None:
        self.request = request
        self.table = table
        self.policy = policy
        self.now = now
        self.horizon = horizon
        self.is_real = is_real
        self.version = table.version
        self.pace = Pace()
        # Any refusal of this attempt also waits on these.
        self.topics: tuple[Topic, ...] = ()
        # Slots taken, by the host's key, and their load.
        self.taken_on: dict[str, int] = {}
        self.load_taken: float = 0
        # A cap on that load, where it depends on which hosts are chosen.
        self.most_load = math.inf
        # The slot of the job that made the request, and the slots taken that borrow from it.
        self.lender: Slot | None = None
        self.borrowers: tuple[Slot, ...] = ()
        # The slots of the hold that it would replace.
        self.given_back: dict[HostState, list[Slot]] = {}
        self._replacing = replacing
        self._drafts: dict[HostState, HostState] = {}
        for slot in replacing.slots if replacing else ():
            self.given_back.setdefault(slot.host, []).append(slot)

    @property
    def replacing(self) -> Hold | None:
        """The hold whose room this attempt may use again, while that hold is still charged."""
        hold = self._replacing
        return hold if hold and not hold.has_ended else None

    def state_of(self, host: HostState) -> HostState:
        """The host as this attempt sees it: the host itself, or a draft. Do not change it."""
        if self.lender and host is self.lender.host:
            self.pace.spent += DRAFT_COST
            return self._without_loan(host).lending(self.lender)
        return self._without_loan(host)

    def _without_loan(self, host: HostState) -> HostState:
        if self.horizon is NOW:
            if host in self._drafts:
                return self._drafts[host]
            if host not in self.given_back or not self.replacing:
                return host
            self.pace.spent += DRAFT_COST + 2 * len(self.given_back[host])
            return host.without(self.given_back[host])
        if self.horizon is HOLDS_ENDED and not host.slot_count:
            return host
        self.pace.spent += DRAFT_COST
        return host.emptied() if self.horizon is EMPTY else host.with_holds_ended()

    def take(self, host: HostState, needs: Needs) -> Slot:
        state = self._without_loan(host)
        slot = slot_on(host, state, needs)
        if self.lender and host is self.lender.host:
            slot.borrowed = min(slot.load, state.lendable(self.lender))
            if slot.borrowed:
                slot.lender, self.borrowers = self.lender, (*self.borrowers, slot)
        if slot.gpu_mem:
            slot.gpu_user = self.request.caller.user
        if self.is_real:
            host.charge(slot)
            self.table.changed(host)
        else:
            draft = self._drafts[host] = state.draft() if state is host else state
            draft.charge(slot)
            draft.recompute()
        self.taken_on[host.key] = self.taken_on.get(host.key, 0) + 1
        self.load_taken += slot.load
        return slot

    def undo(self, slots: list[Slot]) -> Work[None]:
        for slot in slots:
            host = slot.host
            if self.is_real:
                host.discharge(slot)
                self.table.changed(host)
            else:
                self._drafts[host].discharge(slot)
                self._drafts[host].recompute()
            if slot.lender:
                self.borrowers = tuple(one for one in self.borrowers if one is not slot)
            self.taken_on[host.key] -= 1
            self.load_taken = round(self.load_taken - slot.load, 9)
            if self.pace.is_due(CHARGE_COST):
                yield
