"""The host lists of `slrsh`: names, classes and ALL, each added or, after a `-`, taken away."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from schedload._client.client import Client, api_of
from schedload._model.errors import NoHostError, UsageError, suggestion


class Roster:
    """The hosts that are reporting now, and the groups that they are in."""

    def __init__(self, client: Client) -> None:
        self._api = api = api_of(client)
        rows = api.host_fields({}, ["address", "fake", "archname", "osvers"])
        self._names = {row["hostname"].lower(): row["hostname"] for row in rows}
        # Of the real hosts only.
        self.addresses: dict[str, str] = {
            row["hostname"]: row.get("address") or row["hostname"]
            for row in rows
            if not row.get("fake")
        }
        self.groups: dict[str, list[str]] = defaultdict(list, ALL=list(self._names.values()))
        for host in api.host_classes({}):
            for name in host["classes"]:
                self.groups[f"CLASS_{name.upper()}"].append(host["hostname"])
        for row in rows:
            for platform in filter(None, (row.get("archname"), row.get("osvers"))):
                self.groups[platform.upper()].append(row["hostname"])

    def choose(self, lists: Iterable[str], current: Sequence[str] = ()) -> list[str]:
        """`current` is what HOSTS stands for, and what a list that starts with a `-` takes from."""
        words = [word for text in lists for word in re.split(r"[\s,:]+", text) if word]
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
        raise NoHostError(f"no real host is in {' '.join(words)}; `rschedule hosts` lists them")

    def _meaning(self, word: str, is_removal: bool) -> list[str]:
        if word != "ALL" and (hosts := _named(word, self._names.values())):
            if len(hosts) > 1:
                raise UsageError(f"{word} could be {' and '.join(hosts)}; give the full name")
            if hosts[0] not in self.addresses and not is_removal:
                raise UsageError(f"{hosts[0]} is a fake host, with no machine to log in to")
            return hosts
        for group in (word, f"CLASS_{word.upper()}", word.upper()):
            if group in self.groups:
                return self.groups[group]
        # Refuse an unknown name even after a `-`: a typo would run the command on that host.
        if not _named(word, (row["hostname"] for row in self._api.status()["rows"])):
            known = [*self._names, *(name.lower().removeprefix("class_") for name in self.groups)]
            raise UsageError(f"no host or class is called {word}{suggestion(word, known)}")
        if not is_removal:
            raise NoHostError(f"{word} is not reporting; `rschedule status` says since when")
        return []


def _named(word: str, hostnames: Iterable[str]) -> list[str]:
    wanted = word.lower()
    found = [name for name in hostnames if wanted in (name.lower(), name.lower().split(".")[0])]
    return [name for name in found if name.lower() == wanted] or found
