"""Whose turn it is: the part of the farm that each user and account holds, and who went last."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from schedload._core.changes import Changes
from schedload._core.holds.hold import Hold
from schedload._core.hosts.table import HostTable, Size
from schedload._core.policy import Policy
from schedload._core.request import Request, arrivals

# An account and a user.
Member = tuple[str, str]
# A time, and a number in order of arrival.
Age = tuple[float, int]

# The farm's size is read again when it has changed by this much, since every waiter then moves.
_NOTABLE_CHANGE = 0.01
# A user whose hold has just ended counts as holding at least this much of it. Otherwise a sweep
# on the only GPU, which holds nothing between jobs, would always go before a user with a shell.
_JUST_ENDED = 0.99


class Turn(NamedTuple):
    """Lower is served first."""

    priority: int
    account_level: float
    member_level: float
    # Its age; or, if later, when a hold of its user's last began or ended.
    since: Age
    age: Age


class _Held:
    __slots__ = ("holds", "cpus", "mem", "gpus", "gpu_mem", "part")

    def __init__(self) -> None:
        self.cpus: float = 0
        # A GPU counts in `gpus` if it is held whole, and a share in `gpu_mem`.
        self.holds = self.mem = self.gpus = self.gpu_mem = 0
        # Its part of the farm, once that has been worked out.
        self.part: float | None = None


def _add(totals: dict[Hashable, _Held], key: Hashable, hold: Hold, sign: int) -> None:
    held = totals.get(key) or totals.setdefault(key, _Held())
    held.holds += sign
    if not held.holds:
        del totals[key]
        return
    held.part = None
    for slot in hold.slots:
        held.cpus += sign * (slot.load - slot.borrowed)
        held.mem += sign * slot.mem
        if slot.gpu_mem:
            held.gpu_mem += sign * slot.gpu_mem * len(slot.gpus)
        elif slot.gpus:
            held.gpus += sign * len(slot.gpus)


class Turns:
    def __init__(self, table: HostTable, policy: Policy, changes: Changes) -> None:
        self._table, self.policy, self._changes = table, policy, changes
        self._size = Size()
        self._by_member: dict[Hashable, _Held] = {}
        self._by_account: dict[Hashable, _Held] = {}
        # Only of members who are waiting.
        self._went_at: dict[Member, Age] = {}
        # The least part that a member counts as holding, until another hold begins or ends.
        self._just_ended: dict[Member, float] = {}

    def count(self, hold: Hold, sign: int) -> None:
        member = hold.request.account, hold.user
        _add(self._by_member, member, hold, sign)
        _add(self._by_account, member[0], hold, sign)
        if self._just_ended:
            self._changes.holdings_changed(*self._just_ended.popitem()[0])
        if self._changes.is_watched:
            self._changes.holdings_changed(*member)
            least = _JUST_ENDED * self.part_asked(hold.request) if sign < 0 else 0
            if least and least > self._part(self._by_member.get(member)):
                self._just_ended[member] = least

    def send_to_back(self, member: Member, now: float) -> None:
        """Among those who hold as much. Without this, one GPU would go to the oldest waiters."""
        self._went_at[member] = now, next(arrivals)

    def forget(self, member: Member) -> None:
        self._went_at.pop(member, None)

    def follow_size(self) -> bool:
        """Say whether the levels have changed, because hosts have come or gone."""
        size = self._table.size
        if size is self._size or all(
            abs(new - old) <= _NOTABLE_CHANGE * old
            for new, old in zip(size, self._size, strict=True)
        ):
            return False
        self._size = size
        for held in *self._by_member.values(), *self._by_account.values():
            held.part = None
        return True

    def _part(self, held: _Held | None) -> float:
        """Of the resource of which that is the largest part of the farm."""
        if held is None:
            return 0
        if held.part is None:
            cpus, mem, gpus, gpu_mem = self._size
            on_gpus = held.gpus / (gpus or 1) + (held.gpu_mem / gpu_mem if gpu_mem else 0)
            on_cpus = round(held.cpus, 6) / (cpus or 1)
            held.part = max(on_cpus, held.mem / mem if mem else 0, on_gpus)
        return held.part

    def part_asked(self, request: Request) -> float:
        asked = _Held()
        for part in request.parts:
            needs = part.query.needs
            asked.cpus += abs(needs.load) * part.slots
            asked.mem += needs.mem * part.slots
            if needs.device and needs.device.shared:
                asked.gpu_mem += needs.device.mem * needs.gpus * part.slots
            else:
                asked.gpus += needs.gpus * part.slots
        return self._part(asked)

    def part_held(self, account: str) -> float:
        return self._part(self._by_account.get(account))

    def account_level(self, account: str) -> float:
        """What an account holds for its weight."""
        if not self.policy.accounts:
            return 0
        return self.part_held(account) / self.policy.account(account).weight

    def _member_level(self, member: Member) -> float:
        return self._just_ended.get(member) or self._part(self._by_member.get(member))

    def levels(self, request: Request) -> tuple[float, float]:
        """Of its account, and of its user within that."""
        member = request.account, request.caller.user
        return self.account_level(request.account), self._member_level(member)

    def in_account(self, member: Member, age: Age) -> tuple[float, Age, Age]:
        """The part of a `Turn` that orders waiters of one priority and account."""
        return self._member_level(member), max(age, self._went_at.get(member, age)), age

    def turn(self, request: Request, age: Age) -> Turn:
        own = self.in_account((request.account, request.caller.user), age)
        return Turn(request.priority, self.account_level(request.account), *own)
