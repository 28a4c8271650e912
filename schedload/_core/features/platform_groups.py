"""Keeping related requests on one platform class, and each class's share of the queue."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from schedload._core.changes import Changes
from schedload._core.effects import Effects
from schedload._core.holds.hold import Hold
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Grouping, Rule, never
from schedload._core.policy import Policy
from schedload._core.request import Part, Query, Request

MAX_GROUPS = 20_000
_THROUGHPUT_HALF_LIFE = 3600


@dataclass(slots=True)
class Group:
    level: str
    platform: str
    succeeded: bool = False
    failed: bool = False
    holds: int = 0


def queue_shares(size: int, throughputs: Mapping[str, float]) -> tuple[int, dict[str, int]]:
    """The places for uncommitted requests, and for each platform class."""
    uncommitted = size // 2
    total = sum(throughputs.values())
    return uncommitted, {
        platform: max(
            1, int((size - uncommitted) * (done / total if total else 1 / len(throughputs)))
        )
        for platform, done in throughputs.items()
    }


def platform_of(host: HostState, level: str) -> str:
    get = host.fields.get
    facts: list[Any] = [get("osname"), get("archname")]
    if level == "fine":
        facts += [get("distro") or get("libc"), get("cpu_model")]
    return "/".join([str(fact or "unknown") for fact in facts])


def on_platform(query: Query, policy: Policy) -> Iterable[Rule]:
    if query.selection.platform:
        level, platform = query.selection.platform
        yield Rule(
            f"on the group's platform, {platform}",
            f"is not on the group's platform, {platform}",
            f"a host on the group's platform, {platform}",
            lambda host: platform_of(host, level) == platform,
            lambda host: f"it is {platform_of(host, level)}",
            never,
            cost=6,
        )


def _key(request: Request) -> str:
    user = request.caller.user
    return f"group/{len(user)}/{user}/{request.group}"


class Groups:
    def __init__(self, effects: Effects, changes: Changes) -> None:
        self._changes = changes
        self._effects = effects
        self._groups: OrderedDict[str, Group] = OrderedDict()
        self._throughputs: dict[str, float] = {}
        self._decayed_at = 0.0

    def restore(self, records: dict[str, Any]) -> None:
        for name, record in records.items():
            self._groups["group/" + name] = Group(
                level=record["level"],
                platform=record["platform"],
                succeeded=record["succeeded"],
                failed=record["failed"],
            )
            self._throughputs.setdefault(record["platform"], 0)

    def _save(self, key: str, group: Group) -> None:
        self._effects.changes[key] = {
            "level": group.level,
            "platform": group.platform,
            "succeeded": group.succeeded,
            "failed": group.failed,
        }

    def _drop(self, key: str) -> None:
        del self._groups[key]
        self._effects.changes[key] = None
        self._changes.announce(("group", key))

    def commitment(self, request: Request) -> tuple[str, str] | None:
        group = self._groups.get(_key(request)) if request.group else None
        return (group.level, group.platform) if group else None

    def keep_to_platform(self, attempt: Attempt, query: Query) -> Query:
        """A group that has a platform uses only that."""
        if attempt.request.group and (platform := self.commitment(attempt.request)):
            attempt.topics = (("group", _key(attempt.request)),)
            return query._replace(selection=query.selection._replace(platform=platform))
        return query

    def choose_platform(self, attempt: Attempt, part: Part) -> Iterable[Grouping]:
        """A group with no platform yet takes the best one that has room for the whole request."""
        request = attempt.request
        if not request.group or self.commitment(request):
            return ()
        return [Grouping(lambda host: platform_of(host, request.platform), "of one platform", True)]

    def started(self, hold: Hold) -> None:
        key, level = _key(hold.request), hold.request.platform
        if key not in self._groups:
            hosts = [slot.host for slot in hold.slots]
            host = next((host for host in hosts if host.general), hosts[0])
            if not host.joined:
                return
            self._groups[key] = Group(level, platform_of(host, level))
            self._throughputs.setdefault(platform_of(host, level), 0)
            self._save(key, self._groups[key])
        self._groups[key].holds += 1
        self._groups.move_to_end(key)
        if len(self._groups) > MAX_GROUPS:
            self._drop(next(iter(self._groups)))

    def ended(self, hold: Hold, now: float) -> None:
        group = self._groups.get(_key(hold.request))
        if group:
            group.holds = max(0, group.holds - 1)
            decay = 0.5 ** (max(0, now - self._decayed_at) / _THROUGHPUT_HALF_LIFE)
            self._throughputs = {name: done * decay for name, done in self._throughputs.items()}
            self._throughputs[group.platform] += 1
            self._decayed_at = now

    def judge(self, request: Request, *, ok: bool | None) -> None:
        """Note an outcome, if there is one, and free a group that has had only failures."""
        key = _key(request)
        group = self._groups.get(key)
        if group is None:
            return
        if ok is not None and not (group.succeeded if ok else group.failed):
            group.succeeded |= ok
            group.failed |= not ok
            self._save(key, group)
        if group.failed and not group.succeeded and not group.holds:
            self._drop(key)

    def places(self, size: int, platform: str | None) -> int:
        uncommitted, by_platform = queue_shares(size, self._throughputs)
        return uncommitted if platform is None else by_platform[platform]
