"""Whether this chooser is the primary or a standby, and what a standby leaves to the primary.

Choosers without etcd share no store. So only one of them grants what must not be given twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from schedload._core.changes import Changes
from schedload._core.effects import Effects
from schedload._core.nested import remove_from
from schedload._core.placement.attempt import EMPTY, Attempt
from schedload._core.placement.rule import Quota, Rule
from schedload._core.policy import Policy, Primary
from schedload._core.request import Part, Request
from schedload._model.addresses import Address, format_address, is_loopback
from schedload._model.errors import NoHostError, UnavailableError

# The code of a refusal by a standby, and the cause of its error.
STANDBY = "standby"
# `capacity` says that it is limited by this.
STANDBY_LIMIT = "the standby chooser"

_TOPICS = (("role", ""),)


class ChooserList(NamedTuple):
    """A reporter's `dhost` in lower case, and the index of this chooser in it."""

    addresses: tuple[Address, ...]
    place: int


def _is_named(primary: Primary, listed: ChooserList) -> bool:
    host, port = listed.addresses[listed.place]
    return host == primary.host and primary.port in (None, port)


def _namesakes(primary: Primary, listed: ChooserList) -> list[Address]:
    """Earlier choosers that the name may fit as well, because it has no port or is `localhost`.

    One on another port may share this machine, however its host is spelled.
    """
    own, own_port = listed.addresses[listed.place]
    fits_any_machine = is_loopback(primary.host) and not is_loopback(own)
    return [
        (host, port)
        for host, port in listed.addresses[: listed.place]
        if (primary.port is None and port != own_port)
        or (primary.port in (None, port) and (host == own or fits_any_machine))
    ]


def _wanted(request: Request) -> str | None:
    """What a request asks for that only the primary grants."""
    if request.terms:
        return "books hosts"
    if any(part.query.needs.exclusive for part in request.parts):
        return "grants GPUs, counters and bound CPUs"
    return None


class Role:
    def __init__(self, policy: Policy, effects: Effects, changes: Changes) -> None:
        self._policy, self._effects, self._changes = policy, effects, changes
        # By its key, each host's latest list. It counts until the host gives another or is
        # forgotten, since a standby must not become the primary when a reporter goes down.
        self._lists: dict[str, ChooserList] = {}
        self._hosts: dict[ChooserList, dict[str, None]] = {}
        # Why this chooser is a standby, in words that say who the primary is. None if it is not.
        self.why_standby: str | None = None
        self._decide(is_quiet=True)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self._decide()

    def restore(self, records: Mapping[str, Any]) -> None:
        for key, record in records.items():
            addresses = tuple((host, port) for host, port in record["choosers"])
            self._enter(key, ChooserList(addresses, len(addresses) - 1))
        self.why_standby = None  # So that a standby says what it is as it starts.
        self._decide()

    def set_list(self, key: str, listed: ChooserList | None) -> None:
        """Note a host's list. None is for a reporter that gives none, or a forgotten host."""
        old = self._lists.pop(key, None)
        if old:
            remove_from(self._hosts, old, key)
        if listed:
            self._enter(key, listed)
        if listed and listed.place:
            choosers = [list(one) for one in listed.addresses[: listed.place + 1]]
            self._effects.changes["later/" + key] = {"choosers": choosers}
        elif old and old.place:
            self._effects.changes["later/" + key] = None
        self._decide()

    def set_second_place(self, key: str, listed: ChooserList | None) -> None:
        """A host's list names this chooser twice. The earlier place counts."""
        if listed and key in self._lists and listed.place < self._lists[key].place:
            self.set_list(key, listed)

    def _enter(self, key: str, listed: ChooserList) -> None:
        self._lists[key] = listed
        self._hosts.setdefault(listed, {})[key] = None

    @property
    def is_known(self) -> bool:
        """Whether chooser.yaml or any reporter has said which chooser is first."""
        return bool(self._policy.primary or self._lists)

    def why_second(self) -> str | None:
        """Why this chooser would be a standby without etcd."""
        primary = self._policy.primary
        if primary and not (primary.is_here or any(_is_named(primary, one) for one in self._hosts)):
            return f"chooser.yaml names {primary} as the primary"
        for listed, keys in self._hosts.items():
            earlier = _namesakes(primary, listed) if primary else listed.addresses[: listed.place]
            if earlier:
                first = format_address(earlier[0])
                why = f"the reporter of {next(iter(keys))} lists {first} before it"
                lacks_port = primary and primary.port is None
                return f"{why}, and `primary` in chooser.yaml has no port" if lacks_port else why
        return None

    def _decide(self, *, is_quiet: bool = False) -> None:
        was = self.why_standby
        self.why_standby = None if self._policy.is_replicated else self.why_second()
        if bool(was) != bool(self.why_standby):
            self._changes.announce(_TOPICS[0])
            if not (is_quiet or self._policy.is_replicated):
                self._effects.note("role", self.description)

    @property
    def name(self) -> Literal["primary", "standby", "leader"]:
        if self._policy.is_replicated:
            return "leader"
        return "standby" if self.why_standby else "primary"

    @property
    def description(self) -> str:
        if self.why_standby:
            return f"this chooser is a standby, since {self.why_standby}"
        return "this chooser is the primary"

    def only_primary(self, does: str) -> str:
        return f"only the primary chooser {does}; {self.description}"

    def defers(self, request: Request) -> bool:
        """Whether the request must go to the primary, whatever hosts there are."""
        return bool(self.why_standby and _wanted(request))

    def check_may_book(self) -> None:
        if self.why_standby:
            raise NoHostError(f"not now: {self.only_primary('books hosts')}", cause=STANDBY)

    def check_knows_all(self, what: str) -> None:
        """Call this before saying that there is no such thing. The primary may have it."""
        if self.why_standby:
            raise UnavailableError(self.only_primary(f"may know of {what}"), cause=STANDBY)

    # Rules of the pipeline

    def quotas(self, attempt: Attempt) -> Iterable[Quota]:
        if self.why_standby and attempt.horizon is not EMPTY and (does := _wanted(attempt.request)):
            reason = self.only_primary(does)
            return [
                Quota(STANDBY, STANDBY_LIMIT, "the primary chooser", 0, lambda: reason, _TOPICS)
            ]
        return ()

    def rules(self, attempt: Attempt, part: Part) -> Iterable[Rule]:
        """A real host's reports show what the primary has granted. A fake host's do not."""
        if not self.why_standby or attempt.request.hold_time == 0:
            return ()
        description = self.description
        return [
            Rule(
                "the primary chooser, for a slot under a fake host's load_limit",
                "is fake and under a load_limit, and so left to the primary chooser",
                "the primary chooser, which alone grants a slot under a fake host's load_limit",
                test=lambda host: host.real or "load_limit" not in host.fields,
                actual=lambda host: description,
                code=STANDBY,
                is_temporary=True,
                topics=_TOPICS,
            )
        ]
