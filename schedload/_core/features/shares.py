"""What each user and account holds, against their limits and their weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from schedload._core.holds.hold import Slot
from schedload._core.policy import Policy
from schedload._core.request import Part, Request
from schedload._model.units import format_size


class Amounts(NamedTuple):
    """The field names are the keys of a limit."""

    cpus: float = 0
    mem: int = 0
    gpus: int = 0
    jobs: int = 0


NOTHING = Amounts()


def asked_for(parts: Iterable[Part]) -> Amounts:
    """A slot that takes every CPU counts as one until its host is known."""
    cpus: float = 0
    mem = gpus = jobs = 0
    for part in parts:
        needs = part.query.needs
        cpus += abs(needs.load) * part.slots
        mem += needs.mem * part.slots
        gpus += needs.gpus * part.slots
        jobs += part.slots
    return Amounts(cpus, mem, gpus, jobs)


def taken_by(slots: list[Slot]) -> Amounts:
    cpus: float = 0
    mem = gpus = 0
    for slot in slots:
        cpus += slot.load
        mem += slot.mem
        gpus += len(slot.gpus)
    return Amounts(cpus, mem, gpus, len(slots))


def deserved_shares(
    capacity: float, weights: Mapping[str, float], demands: Mapping[str, float]
) -> dict[str, float]:
    """Divide by weight, and pass what an account does not want on to the others."""
    shares = {}
    weight_left = sum(weights.values())
    for name in sorted(weights, key=lambda name: demands.get(name, 0) / weights[name]):
        shares[name] = min(demands.get(name, 0), capacity * weights[name] / weight_left)
        capacity -= shares[name]
        weight_left = max(weight_left - weights[name], 1e-12)
    return shares


class Shares:
    def __init__(self, policy: Policy) -> None:
        self.by_account: dict[str, Amounts] = {}
        self.by_user: dict[str, Amounts] = {}
        self.by_member: dict[str, Amounts] = {}
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self.is_fair = bool(policy.accounts)
        self.has_limits = bool(
            policy.user_limit
            or policy.user_limits
            or any(account.limit for account in policy.accounts.values())
        )

    def count(self, request: Request, slots: list[Slot], sign: int) -> None:
        cpus, mem, gpus, jobs = taken_by(slots)
        user, account = request.caller.user, request.account
        for totals, name in (
            (self.by_account, account),
            (self.by_user, user),
            (self.by_member, f"{account}\0{user}"),
        ):
            held = totals.get(name, NOTHING)
            if held.jobs + sign * jobs:
                totals[name] = Amounts(
                    round(held.cpus + sign * cpus, 6),
                    held.mem + sign * mem,
                    held.gpus + sign * gpus,
                    held.jobs + sign * jobs,
                )
            else:
                del totals[name]

    def account_level(self, account: str) -> float:
        """What an account holds for its weight. With no accounts, order is by age alone."""
        if not self.is_fair:
            return 0
        return self.by_account.get(account, NOTHING).cpus / self._policy.account(account).weight

    def member_level(self, account: str, user: str) -> float:
        return self.by_member.get(f"{account}\0{user}", NOTHING).cpus if self.is_fair else 0

    def _limits(self, request: Request) -> Iterable[tuple[str, str, float, float]]:
        user, account = request.caller.user, request.account
        for who, limit, held in (
            (f"user {user}", self._policy.limit_for(user), self.by_user.get(user, NOTHING)),
            (
                f"account {account}",
                self._policy.account(account).limit,
                self.by_account.get(account, NOTHING),
            ),
        ):
            for kind, most in limit.items():
                yield who, kind, most, getattr(held, kind)

    def past_limit(self, request: Request, extra: Amounts, *, alone: bool = False) -> str | None:
        """Why a limit forbids `extra`, if one does; `alone` asks it with nothing else held."""
        for who, kind, most, held in self._limits(request):
            more = getattr(extra, kind)
            if more and more + (0 if alone else held) > most + 1e-9:
                show = format_size if kind == "mem" else "{:g}".format
                return (
                    f"{who} is limited to {kind} = {show(most)},"
                    f" holds {show(held)} and asks for {show(more)}"
                )
        return None

    def times_within_limits(self, request: Request, each: Amounts) -> float:
        return min(
            (
                max(0, int((most - held + 1e-9) / getattr(each, kind)))
                for _, kind, most, held in self._limits(request)
                if getattr(each, kind)
            ),
            default=float("inf"),
        )
