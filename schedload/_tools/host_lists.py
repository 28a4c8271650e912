"""The host lists of `slrsh`: names, classes and ALL, each added or, after a `-`, taken away."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._model.errors import NoHostError, UsageError, suggestion
from schedload._model.host_names import HostNames, short_name
from schedload._model.host_ranges import expand_hosts


class Roster:
    """The hosts that are reporting now, and the groups that they are in."""

    def __init__(self, api: ChooserApi) -> None:
        fields = ["address", "fake", "archname", "osvers"]
        known = block(api.host_fields({}, fields, with_down=True))
        rows = [row for row in known if not row["down"]]
        self._up = {row["hostname"].lower() for row in rows}
        self._names = HostNames(self._up.__contains__)
        for row in known:
            self._names.remember_name(row["hostname"])
        # Fake hosts are left out.
        self.addresses: dict[str, str] = {
            row["hostname"]: row.get("address") or row["hostname"]
            for row in rows
            if not row.get("fake")
        }
        self.groups: dict[str, list[str]] = defaultdict(list, ALL=[row["hostname"] for row in rows])
        for host in block(api.host_classes()):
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

    def _meaning(self, word: str, is_removal: bool) -> list[str]:
        keys = self._names.keys_for(word)
        is_a_host = any(word.lower() in (key, short_name(key)) for key in self._up & {*keys})
        if word == "ALL" or not is_a_host:
            for group in (word, f"CLASS_{word.upper()}", word.upper()):
                if group in self.groups:
                    return self.groups[group]
        # Refuse an unknown name even after a `-`: a typo would run the command on that host.
        if not keys:
            groups = (group.lower().removeprefix("class_") for group in self.groups)
            hint = suggestion(word, [*self._up, *map(short_name, self._up), *groups])
            raise UsageError(f"no host or class is called {word}{hint}")
        if is_removal and self._up.isdisjoint(keys):
            return []
        host = self._names.name_of(key := self._names.resolve(word))
        if key not in self._up:
            raise NoHostError(f"{word} is not reporting; `rschedule status` says since when")
        if host not in self.addresses and not is_removal:
            raise UsageError(f"{host} is a fake host, with no machine to log in to")
        return [host]
