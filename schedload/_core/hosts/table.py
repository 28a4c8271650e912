"""The table of hosts, and the log of which changed, from which views catch up."""

from __future__ import annotations

from collections import Counter, OrderedDict

from schedload._core.hosts.state import FarmClasses, HostState
from schedload._core.nested import remove_from
from schedload._model.errors import RefusedError, UsageError, suggestion
from schedload._model.fields import CLOSURE_FIELDS, DERIVED_FIELDS, LOAD_FIELDS


def _short(key: str) -> str:
    return key.partition(".")[0]


def unknown_host(message: str, name: str) -> RefusedError:
    return RefusedError(message, cause="unknown_host", host=name, keyword="host")


def not_connected(name: str) -> RefusedError:
    return RefusedError(f"the reporter of {name} is not connected; start it first")


class HostTable:
    def __init__(self) -> None:
        # Present hosts; and those gone for a short while, or drained, or that still have holds.
        self.hosts: dict[str, HostState] = {}
        # Hosts known only from a hold that names them. No request sees them until they join.
        self.unjoined: dict[str, HostState] = {}
        # Every name seen in the last months, so that a host which is down can be named.
        self.names: dict[str, str] = {}
        self._by_short_name: dict[str, dict[str, None]] = {}
        self.present_count = 0

        self.version = 0
        # A reader whose version is older than this has missed a removal, and must start again.
        self.oldest_version = 0
        self._log: OrderedDict[HostState, int] = OrderedDict()
        # How many hosts have each field, and on how many it is dynamic.
        self.known_fields = Counter(DERIVED_FIELDS.union(LOAD_FIELDS))
        self.moving_fields = self.known_fields.copy()
        self.classes = FarmClasses()

    def changed(self, host: HostState) -> None:
        host.recompute()
        self.version += 1
        if host.joined:
            self._log[host] = self.version
            self._log.move_to_end(host)

    def _log_every_host(self) -> None:
        """Have views and waiters look at each host again."""
        self.version += 1
        self._log = OrderedDict.fromkeys(self._log, self.version)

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
        self._by_short_name.setdefault(_short(key), {})[key] = None

    def forget_name(self, key: str) -> None:
        del self.names[key]
        remove_from(self._by_short_name, _short(key), key)

    def find(self, key: str) -> HostState | None:
        return self.hosts.get(key) or self.unjoined.get(key)

    def entry(self, name: str) -> HostState:
        """The host of exactly this name. If there is none, an unjoined one is made."""
        host = self.find(name.lower())
        if host is None:
            host = self.unjoined[name.lower()] = HostState(name, self.classes)
        return host

    def admit(self, host: HostState) -> None:
        self.hosts[host.key] = self.unjoined.pop(host.key)
        host.joined = True
        self.remember_name(host.name)
        self.count_fields(host, +1)

    def remove(self, host: HostState) -> None:
        del (self.hosts if host.joined else self.unjoined)[host.key]
        if host.joined:
            self.oldest_version = max(self.oldest_version, self._log.pop(host, 0))
            self.count_fields(host, -1)

    def dismiss(self, host: HostState) -> None:
        """The reverse of `admit`."""
        self.remove(host)
        self.unjoined[host.key], host.joined = host, False

    def keys_for(self, name: str) -> list[str]:
        """The hosts that a name may mean. A short name means its long ones, and the reverse."""
        key = name.lower()
        host = self.hosts.get(key)
        if host and host.present:
            return [key]
        short = _short(key)
        if not (related := self._by_short_name.get(short)):
            return []
        keys = sorted(related if short == key else {key, short}.intersection(related))
        present = [one for one in keys if one in self.hosts and self.hosts[one].present]
        if key in keys and (short != key or len(present) != 1):
            return [key]
        return present or keys

    def name_of(self, key: str) -> str:
        """A host's name; or its key, if it has been forgotten."""
        return self.names.get(key, key)

    def resolve(self, name: str, *, exactly: bool = False) -> str:
        """The key of the one host that a name means. It need not be up.

        With `exactly`, a host of just that name beats one that is up under a longer name.
        """
        keys = [name.lower()] if exactly and name.lower() in self.names else self.keys_for(name)
        if not keys:
            hint = suggestion(name, self.names.values()) or "; `rschedule hosts` lists the hosts"
            raise unknown_host(f"unknown host {name}{hint}", name)
        if len(keys) > 1:
            both = " and ".join(self.names[key] for key in keys[:10])
            raise UsageError(f"{name} could be {both}; give the full name", keyword="host")
        return keys[0]

    def count_fields(self, host: HostState, sign: int) -> None:
        """Call this with -1 before a host's layers change, and with +1 after."""
        known = len(self.known_fields)
        for counts, names in (self.known_fields, host.fields), (self.moving_fields, host.dynamic):
            for name in names:
                counts[name] += sign
                if not counts[name]:
                    del counts[name]
        if len(self.known_fields) > known:
            self._note_classes(host)

    def _note_classes(self, host: HostState) -> None:
        classes, shuts_out_a_field = self.classes, False
        for name in host.fields:
            if name.startswith("class_") and name not in classes and not classes.is_full:
                classes.add(name)
                is_field = name.removeprefix("class_") in self.known_fields
                shuts_out_a_field |= is_field or classes.is_full
        if shuts_out_a_field:
            self._log_every_host()

    def set_awaiting(self, awaits_hosts: bool) -> None:
        if awaits_hosts != self.classes.awaits_hosts:
            self.classes.awaits_hosts = awaits_hosts
            self._log_every_host()

    def is_moving(self, name: str) -> bool:
        """Whether a field gets new values, on any host, with nobody configuring it."""
        return name in self.moving_fields or name in CLOSURE_FIELDS

    def may_change(self, host: HostState, name: str) -> bool:
        is_fact = name not in host.dynamic and (name in host.const or name in host.stored)
        return name in CLOSURE_FIELDS or (not is_fact and name in self.moving_fields)
