"""The host lists of `slrsh`: names, classes and ALL, each added or, after a `-`, taken away."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._model.errors import NoHostError, UsageError, suggestion
from schedload._model.host_ranges import expand_hosts


class Roster:
    """The hosts that are reporting now, and the groups that they are in."""

    def __init__(self, api: ChooserApi) -> None:
        self._api = api
        rows = block(api.host_fields({}, ["address", "fake", "archname", "osvers"]))
        self._names = _by_name(row["hostname"] for row in rows)
        # Fake hosts are left out.
        self.addresses: dict[str, str] = {
            row["hostname"]: row.get("address") or row["hostname"]
            for row in rows
            if not row.get("fake")
        }
        self.groups: dict[str, list[str]] = defaultdict(list, ALL=[row["hostname"] for row in rows])
        for host in block(api.host_classes({})):
            for name in host["classes"]:
                self.groups[f"CLASS_{name.upper()}"].append(host["hostname"])
        for row in rows:
            for platform in filter(None, (row.get("archname"), row.get("osvers"))):
                self.groups[platform.upper()].append(row["hostname"])

    def choose(self, lists: Iterable[str], current: Sequence[str] = ()) -> list[str]:
        """`current` is what HOSTS stands for, and what a list that starts with a `-` takes from."""
        text = " ".join(lists)
        words = expand_hosts(text)
        if not words:
            raise UsageError("the list of hosts is empty; give names, classes or ALL")
        current = current or self.groups["ALL"]
        chosen = dict.fromkeys(current if words[0].startswith("-") else ())
        for word in words:
            name, is_removal = word.removeprefix("-"), word.startswith("-")
            for host in current if name == "HOSTS" else self._meaning(name, is_removal):
                if is_removal:
                    chosen.pop(host, None)
                else:
                    chosen[host] = None
        if real := [host for host in chosen if host in self.addresses]:
            return real
        raise NoHostError(f"no real host is in {text}; `rschedule hosts` lists them")

    @cached_property
    def _remembered(self) -> dict[str, list[str]]:
        """Every host by name, including those that have stopped reporting."""
        return _by_name(row["hostname"] for row in block(self._api.status())["rows"])

    def _meaning(self, word: str, is_removal: bool) -> list[str]:
        name = word.lower()
        if word == "ALL" or name not in self._names:
            for group in (word, f"CLASS_{word.upper()}", word.upper()):
                if group in self.groups:
                    return self.groups[group]
            # As in the chooser, a long name that is unknown means the host with its short name.
            related = self._remembered.get(_short(name), ())
            if name not in self._remembered and _short(name) in map(str.lower, related):
                name = _short(name)
        hosts = self._names.get(name, [])
        if name != word.lower():  # A long name must not match a host in another domain.
            hosts = [host for host in hosts if host.lower() == name]
        if hosts:
            if len(hosts) > 1:
                raise UsageError(f"{word} could be {' and '.join(hosts)}; give the full name")
            if hosts[0] not in self.addresses and not is_removal:
                raise UsageError(f"{hosts[0]} is a fake host, with no machine to log in to")
            return hosts
        # Refuse an unknown name even after a `-`: a typo would run the command on that host.
        if name not in self._remembered:
            known = [*self._names, *(group.lower().removeprefix("class_") for group in self.groups)]
            raise UsageError(f"no host or class is called {word}{suggestion(word, known)}")
        if not is_removal:
            raise NoHostError(f"{word} is not reporting; `rschedule status` says since when")
        return []


def _short(name: str) -> str:
    return name.partition(".")[0]


def _by_name(hostnames: Iterable[str]) -> dict[str, list[str]]:
    """The hosts that each full or short name means, in lower case. A full name wins."""
    full = {name.lower(): [name] for name in hostnames}
    short: dict[str, list[str]] = defaultdict(list)
    for name, hosts in full.items():
        short[_short(name)] += hosts
    return {**short, **full}
