"""The table of hosts, and the log of which changed, from which views catch up."""

from __future__ import annotations

from collections import OrderedDict
from typing import NamedTuple

from schedload._core.hosts.state import HostState
from schedload._model.errors import RefusedError, UsageError, suggestion
from schedload._model.fields import DERIVED_FIELDS, LOAD_FIELDS


def _short(key: str) -> str:
    return key.partition(".")[0]


class FieldNames(NamedTuple):
    # The fields that any host has, and those of them that come and go by themselves.
    known: set[str]
    moving: set[str]


class HostTable:
    def __init__(self) -> None:
        # Present hosts, those gone for a short while, and those that still have holds.
        self.hosts: dict[str, HostState] = {}
        # Every name seen in the last months, so that a host which is down can be named.
        self.names: dict[str, str] = {}
        self._by_short_name: dict[str, set[str]] = {}
        self.present_count = 0

        self.version = 0
        # A reader whose version is older than this has missed a removal, and must start again.
        self.oldest_version = 0
        self._log: OrderedDict[HostState, int] = OrderedDict()
        self._field_names: FieldNames | None = None

    def changed(self, host: HostState) -> None:
        host.recompute()
        self.version += 1
        self._log[host] = self.version
        self._log.move_to_end(host)

    def changed_since(self, version: int) -> list[HostState]:
        changed = []
        for host, changed_at in reversed(self._log.items()):
            if changed_at <= version:
                break
            changed.append(host)
        return changed

    def remember_name(self, name: str) -> None:
        key = name.lower()
        self.names[key] = name
        self._by_short_name.setdefault(_short(key), set()).add(key)

    def forget_name(self, key: str) -> None:
        del self.names[key]
        self._by_short_name[_short(key)].remove(key)
        if not self._by_short_name[_short(key)]:
            del self._by_short_name[_short(key)]

    def entry(self, name: str) -> HostState:
        """The host of exactly this name, made, as an absent one, if it is not in the table."""
        host = self.hosts.get(name.lower())
        if host is None:
            host = self.hosts[name.lower()] = HostState(name)
            self.remember_name(name)
        return host

    def remove(self, host: HostState) -> None:
        del self.hosts[host.key]
        self.oldest_version = max(self.oldest_version, self._log.pop(host, 0))
        self.fields_removed()

    def keys_for(self, name: str) -> list[str]:
        """The hosts that a name may mean. A short name means its long ones, and the reverse."""
        key = name.lower()
        host = self.hosts.get(key)
        if host and host.present:
            return [key]
        short = _short(key)
        related = self._by_short_name.get(short, ())
        keys = sorted(related if short == key else {key, short}.intersection(related))
        present = [one for one in keys if one in self.hosts and self.hosts[one].present]
        if key in keys and (short != key or len(present) != 1):
            return [key]
        return present or keys

    def resolve(self, name: str) -> str:
        """The key of the one host that a name means."""
        keys = self.keys_for(name)
        if not keys:
            hint = suggestion(name, self.names.values()) or "; `rschedule hosts` lists the hosts"
            raise RefusedError(f"unknown host {name}{hint}")
        if len(keys) > 1:
            both = " and ".join(self.names[key] for key in keys[:10])
            raise UsageError(f"{name} could be {both}; give the full name")
        return keys[0]

    def fields_added(self, host: HostState) -> None:
        if self._field_names is not None:
            self._field_names.known.update(host.fields)
            self._field_names.moving.update(host.dynamic)

    def fields_removed(self) -> None:
        self._field_names = None

    def field_names(self) -> FieldNames:
        if self._field_names is None:
            always = DERIVED_FIELDS.union(LOAD_FIELDS)
            self._field_names = FieldNames(set(always), set(always))
            for host in self.hosts.values():
                self.fields_added(host)
        return self._field_names
