"""What a site decides in the chooser's configuration, in the form that the scheduler uses."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from schedload._model.addresses import format_address
from schedload._model.errors import RefusedError, UsageError

DEFAULT_ACCOUNT = "default"


class Pool(NamedTuple):
    parent: str | None = None
    # Whether requests for a pool above this one may spill over into it.
    lend: bool = True
    rating: str | None = None


class Account(NamedTuple):
    weight: float = 100
    # None lets anyone name the account.
    members: frozenset[str] | None = None
    limit: Mapping[str, float] = {}


class CounterSensor(NamedTuple):
    # The field in which a sensor reports the free seats.
    free_field: str
    checkout_time: float = 30
    stale_after: float = 300


class Primary(NamedTuple):
    """The chooser that chooser.yaml names as the primary. `host` is in lower case."""

    host: str
    port: int | None = None
    # Whether that name leads to this chooser from its own machine.
    is_here: bool = False

    def __str__(self) -> str:
        return format_address((self.host, self.port)) if self.port else self.host


@dataclass(frozen=True)
class Policy:
    primary: Primary | None = None
    # Whether the choosers share a store in etcd. Then whichever leads may grant everything.
    is_replicated: bool = False
    pools: Mapping[str, Pool] = field(default_factory=dict)
    accounts: Mapping[str, Account] = field(default_factory=dict)
    user_limit: Mapping[str, float] = field(default_factory=dict)
    user_limits: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    counters: Mapping[str, int] = field(default_factory=dict)
    counter_sensors: Mapping[str, CounterSensor] = field(default_factory=dict)
    host_counters: Mapping[str, int] = field(default_factory=dict)
    memory_quantum: int = 0
    gpu_idle_after: float = 900
    starvation_age: float = 300
    owner_silence: float = 30
    job_lost_after: float = 600
    max_reservation: float | None = None
    default_timeout: float | None = None
    max_timeout: float | None = None
    queue_limit: int | None = None
    daily_quota: int | None = None
    average_weight: float = 0.01
    # Both are twice what one user needs to occupy the largest farm, a slot a host.
    max_holds_per_user: int = 20_000
    max_waiters_per_user: int = 10_000

    @property
    def usual_timeout(self) -> float | None:
        """For a job that names none."""
        return self.default_timeout or self.max_timeout

    def pools_in_order(self, name: str) -> list[str]:
        """The pools that a request for `name` may use: itself, then each child and its own."""
        if name not in self.pools:
            raise UsageError(f"unknown pool {name}; {_known('pools', self.pools)}", keyword="pool")
        order, pending = [], [name]
        while pending:
            order.append(pending.pop())
            pending += [
                child
                for child, pool in reversed(list(self.pools.items()))
                if pool.parent == order[-1] and pool.lend
            ]
        return order

    def account(self, name: str) -> Account:
        return self.accounts.get(name) or Account()

    def account_for(self, user: str, asked: str | None) -> str:
        """The account that a request is charged to: the one asked for, else the user's first."""
        if asked is None:
            for name, account in self.accounts.items():
                if account.members and user in account.members:
                    return name
            return DEFAULT_ACCOUNT
        if asked not in self.accounts and asked != DEFAULT_ACCOUNT:
            known = _known("accounts", self.accounts)
            raise UsageError(f"unknown account {asked}; {known}", keyword="account")
        members = self.account(asked).members
        if members is not None and user not in members:
            raise RefusedError(
                f"{user} is not a member of account {asked}; ask an administrator",
                keyword="account",
            )
        return asked

    def limit_for(self, user: str) -> Mapping[str, float]:
        return self.user_limits.get(user, self.user_limit)


def _known(plural: str, names: Mapping[str, object]) -> str:
    return f"the {plural} are {', '.join(names)}" if names else f"the chooser has no {plural}"
