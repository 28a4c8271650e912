"""The kinds of rule that the pipeline is made of, and the refusal that they end in."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from schedload._core.changes import Topic
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.request import Query

Test = Callable[[HostState], Any]

# Hosts are tried by rank, and by rating within a rank.
PREFERRED, NORMAL, BOOKED_SOON, DOUBTED, FAILING, LAST_RESORT = range(-1, 5)


def always(host: HostState, table: HostTable) -> bool:
    return True


def never(host: HostState, table: HostTable) -> bool:
    return False


class Rule(NamedTuple):
    """A condition on one host."""

    # What a host must be or have, in words that can follow "needs".
    condition: str
    # What is true of a host that fails, such as "is reserved". Its first word is a verb that
    # `explain` can put in the plural.
    failure: str
    # What a waiter that it refuses needs, in words that can follow "waiting for".
    awaited: str
    test: Test
    # These three are asked only of a host that fails: what it has instead, whether waiting could
    # change that, and how far off it is, where an ordinary miss is at most 1.
    actual: Callable[[HostState], str]
    could_pass_later: Callable[[HostState, HostTable], Any] = always
    gap: Callable[[HostState], float] = lambda host: 1
    # For a rule about something that slots use up: how many more the host could take.
    slots: Callable[[HostState], float] | None = None
    # The cost of `test`, in the units of `work.py`.
    cost: int = 1
    # Smaller rules that together say the same, for explanations.
    clauses: Callable[[], Iterable[Rule]] | None = None
    # For code that must tell this rule from others. `condition` is only for people.
    code: str = ""

    # The rest are for live rules, which depend on more than the host and the query.

    # A field that the caller named, in the keyword `code`. A misspelt one is pointed out.
    field: str | None = None
    # The rank of a host that passes.
    rank: Callable[[HostState], int] | None = None
    # For a rule that may rank most of the farm as BOOKED_SOON: narrows a query to the hosts
    # that it ranks as NORMAL, so that the index can find those without a scan.
    normal_hosts: Callable[[Query], Query] | None = None
    # Whether it may let a host through later though the host has not changed. A waiter that it
    # blocks is then tried again every second or so, and at once when one of `topics` comes up.
    is_temporary: bool = False
    topics: tuple[Topic, ...] = ()
    # Whether the same request from another caller, or an older one, might pass.
    is_personal: bool = False
    # Whether `test` is dropped unless the request can wait for hosts that pass it.
    is_waivable: bool = False


class Grouping(NamedTuple):
    """Slots must all be on hosts that have the same `key`."""

    key: Callable[[HostState], Hashable]
    # Such as "of one platform".
    words: str
    # Whether it binds all the parts of a request together, or only the slots of each.
    spans_parts: bool = False


class Preference(NamedTuple):
    """Puts one host first, whatever its rating."""

    # It is given usable hosts and their ranks, best first: `also`, and the best `among_first`.
    choose: Callable[[list[tuple[HostState, int]]], HostState | None]
    also: Sequence[HostState] = ()
    among_first: int = 1


class Quota(NamedTuple):
    """A rule's answer about the request as a whole."""

    code: str
    # For people: `capacity` says that it is limited by this.
    name: str
    # What a waiter that it refuses needs, in words that can follow "waiting for".
    awaited: str
    # How many such requests it would allow, one after another.
    times: float
    # Why it allows none.
    reason: Callable[[], str]
    topics: tuple[Topic, ...] = ()
    is_personal: bool = False
    # If it depends on hosts: makes a `Refusal.watch`, which says whether it allows one more.
    watch: Callable[[], Test] | None = None
    # What to say after `awaited`, if `reason` would repeat it.
    state: str = ""


class Kind(enum.Enum):
    NO_ROOM = enum.auto()
    # Something other than room is in the way, such as a counter or a track record.
    BLOCKED = enum.auto()
    # The same, but another caller could have it.
    CALLER_BLOCKED = enum.auto()


class Refusal(NamedTuple):
    """Why a request was not placed, and which changes could help."""

    kind: Kind
    # The code of the quota or the rule in the way, if it has one. `reason` is only for people.
    code: str
    reason: str
    # The index of the part, if one part is the cause.
    part: int | None = None
    topics: tuple[Topic, ...] = ()
    # It is shown each host that changes, and says whether another try is worthwhile.
    watch: Test | None = None
    watch_cost: int = 1
    # If given, `watch` need only be shown hosts that can take a slot of this query.
    query: Query | None = None
    is_temporary: bool = False
    # The version of the host table when the attempt began.
    version: int = 0
    # Words that can follow "waiting for". It is empty if one part lacks room.
    awaited: str = ""
