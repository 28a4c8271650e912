"""What each user and account holds, against their limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from schedload._core.changes import Changes, Topic
from schedload._core.holds.hold import Hold, Slot
from schedload._core.holds.ledger import Ledger
from schedload._core.nested import remove_from
from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.rule import Quota, Rule
from schedload._core.policy import Policy
from schedload._core.request import Part
from schedload._core.work import Pace, Work
from schedload._model.keywords import EVERY_CPU
from schedload._model.units import format_count, format_size

HOLD_LIMIT = "hold_limit"
LIMIT = "limit"
UNDER_A_LIMIT = "room under a limit"


class Amounts(NamedTuple):
    """The field names are the keys of a limit."""

    cpus: float = 0
    mem: int = 0
    gpus: int = 0
    jobs: int = 0


NOTHING = Amounts()


def shown(kind: str, amount: float) -> str:
    return format_size(amount) if kind == "mem" else format_count(amount)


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


def asked_by(attempt: Attempt) -> Amounts:
    """Less what it borrows. Until it has its hosts, it is taken to borrow all that it may."""
    asked, lender = asked_for(attempt.request.parts), attempt.lender
    if attempt.load_taken:
        cpus = attempt.load_taken - sum(slot.borrowed for slot in attempt.borrowers)
        jobs = asked.jobs - sum(slot.borrowed == slot.load for slot in attempt.borrowers)
    elif lender and asked.cpus:
        cpus = max(0, asked.cpus - lender.host.lendable(lender))
        jobs = math.ceil(asked.jobs * cpus / asked.cpus)
    else:
        return asked
    return asked._replace(cpus=round(cpus, 6), jobs=jobs)


def taken_by(slots: list[Slot], sign: int = 1) -> tuple[float, int, int, int]:
    """What a hold takes, in the order of the fields of `Amounts`.

    What it borrows counts for its lender, and so does a slot that borrows all its CPUs.
    """
    cpus: float = 0
    mem = gpus = jobs = 0
    for slot in slots:
        cpus += slot.load - slot.borrowed
        jobs += not slot.lender or slot.borrowed < slot.load
        mem += slot.mem
        gpus += len(slot.gpus)
    return sign * cpus, sign * mem, sign * gpus, sign * jobs


class Held:
    """Running totals of `Amounts`."""

    def __init__(self) -> None:
        self.cpus: float = 0
        self.mem = self.gpus = self.jobs = 0


def _add(totals: dict[Any, Held], key: object, cpus: float, mem: int, gpus: int, jobs: int) -> None:
    held = totals.get(key) or totals.setdefault(key, Held())
    held.jobs += jobs
    held.cpus = held.cpus + cpus if type(cpus) is int else round(held.cpus + cpus, 6)
    held.mem += mem
    held.gpus += gpus
    if not (held.jobs or held.mem or held.gpus):
        del totals[key]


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


class _Limit(NamedTuple):
    topic: Topic
    kind: str
    most: float
    held: float
    spare: float

    def describe(self, asked: float) -> str:
        show = partial(shown, self.kind)
        return (
            f"{' '.join(self.topic)} is limited to {self.kind} = {show(self.most)},"
            f" holds {show(self.held)} and asks for {show(asked)}"
        )

    def quota(self, asked: float) -> Quota:
        return Quota(
            LIMIT,
            "a limit on the user or account",
            UNDER_A_LIMIT,
            max(0, int(self.spare / asked)),
            lambda: self.describe(asked),
            (self.topic,),
            is_personal=True,
        )


def hold_limit(ledger: Ledger, attempt: Attempt) -> Iterable[Quota]:
    request, most = attempt.request, attempt.policy.max_holds_per_user
    user = request.caller.user
    held = ledger.by_user.get(user, ())
    left = most - len(held)
    if attempt.horizon is EMPTY or (attempt.is_real and left > 0):  # A pick needs no count.
        return ()
    if request.key in held:
        left = max(left, 0) + 1
    return [
        Quota(
            HOLD_LIMIT,
            "the limit on a user's holds",
            UNDER_A_LIMIT,
            max(0, left),
            lambda: f"{user} has {most} holds, the limit",
            (("user", user),),
            is_personal=True,
        )
    ]


class Shares:
    def __init__(self, policy: Policy, changes: Changes) -> None:
        self._changes = changes
        # The holds that count, in order of grant.
        self._holds: dict[Hold, None] = {}
        # These sums are kept only while there are limits.
        self.has_limits = False
        self._by_account: dict[str, Held] = {}
        self._by_user: dict[str, Held] = {}
        self._by_holder: dict[Topic, dict[Hold, None]] = {}
        self.set_policy(policy)

    def set_policy(self, policy: Policy) -> None:
        self._policy, had_limits = policy, self.has_limits
        self.has_limits = bool(
            policy.user_limit
            or policy.user_limits
            or any(account.limit for account in policy.accounts.values())
        )
        if self.has_limits and not had_limits:
            self._by_account, self._by_user, self._by_holder = {}, {}, {}
            for hold in self._holds:
                self._add_to_sums(hold, +1)

    def count(self, hold: Hold, sign: int) -> None:
        if sign > 0:
            self._holds[hold] = None
        else:
            del self._holds[hold]
        if self.has_limits:
            self._add_to_sums(hold, sign)

    def _add_to_sums(self, hold: Hold, sign: int) -> None:
        cpus, mem, gpus, jobs = taken_by(hold.slots, sign)
        user, account = hold.user, hold.request.account
        _add(self._by_account, account, cpus, mem, gpus, jobs)
        _add(self._by_user, user, cpus, mem, gpus, jobs)
        for holder in ("user", user), ("account", account):
            if sign > 0:
                self._by_holder.setdefault(holder, {})[hold] = None
            else:
                remove_from(self._by_holder, holder, hold)
        if sign < 0:
            self._changes.announce(("account", account))

    def by_account(self) -> Work[dict[str, Held]]:
        totals: dict[str, Held] = {}
        pace = Pace()
        for hold in list(self._holds):
            _add(totals, hold.request.account, *taken_by(hold.slots))
            if pace.is_due(6 + len(hold.slots)):
                yield
        return totals

    def holds_of(self, holder: Topic) -> Iterable[Hold]:
        """The holds of a user or an account. They are known only while there are limits."""
        return self._by_holder.get(holder, ())

    def held_by(self, holder: Topic) -> Held | Amounts:
        return (self._by_user if holder[0] == "user" else self._by_account).get(holder[1], NOTHING)

    def limits(self, user: str, account: str) -> list[tuple[Topic, Mapping[str, float]]]:
        """The user and the account, each with its limit, if it has one."""
        policy = self._policy
        both = [
            (("user", user), policy.limit_for(user)),
            (("account", account), policy.account(account).limit),
        ]
        return [(holder, limit) for holder, limit in both if limit]

    def _limits(self, attempt: Attempt) -> Iterator[_Limit]:
        request, old = attempt.request, attempt.replacing
        given_back = Amounts(*taken_by(old.slots)) if old else NOTHING
        for topic, limit in self.limits(request.caller.user, request.account):
            gets_back = topic[0] == "user" or (old and old.request.account == request.account)
            for kind, most in limit.items():
                amount = getattr(self.held_by(topic), kind)
                amount -= getattr(given_back, kind) if gets_back else 0
                spare = most - (0 if attempt.horizon is EMPTY else amount) + 1e-9
                yield _Limit(topic, kind, most, amount, spare)

    def quotas(self, attempt: Attempt) -> Iterable[Quota]:
        if not self.has_limits or attempt.request.terms:
            return ()
        asked = asked_by(attempt)
        return [
            limit.quota(getattr(asked, limit.kind))
            for limit in self._limits(attempt)
            if getattr(asked, limit.kind)
        ]

    def small_enough_hosts(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        """A slot that takes every CPU counts as many against a limit as its host has."""
        if not self.has_limits or part.query.needs.load != EVERY_CPU:
            return ()
        limits = [limit for limit in self._limits(attempt) if limit.kind == "cpus"]
        if not limits:
            return ()
        tightest = min(limits, key=attrgetter("spare"))
        attempt.most_load = tightest.spare
        whose = f"the limit of {' '.join(tightest.topic)}"
        return [
            Rule(
                f"few enough CPUs for {whose}",
                f"has too many CPUs for {whose}",
                f"room for a whole host's CPUs under {whose}",
                lambda host: attempt.load_taken + host.cpus <= tightest.spare,
                lambda host: tightest.describe(host.cpus),
                lambda host, table: host.cpus <= tightest.most,
                is_temporary=True,
                topics=tuple(limit.topic for limit in limits),
                is_personal=True,
            )
        ]
