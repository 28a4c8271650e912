"""The table of hosts, and the log of which changed, from which views catch up."""

from __future__ import annotations

from collections import Counter, OrderedDict
from operator import add, sub
from typing import NamedTuple

from schedload._core.hosts.gpus import WITHHELD, read_devices, size_of
from schedload._core.hosts.state import FarmClasses, HostState
from schedload._model.errors import RefusedError
from schedload._model.fields import CLOSURE_FIELDS, DERIVED_FIELDS, LOAD_FIELDS
from schedload._model.host_names import HostNames


class Size(NamedTuple):
    cpus: float = 0
    mem: int = 0
    gpus: int = 0
    gpu_mem: int = 0


def _size_of(host: HostState) -> Size:
    devices = read_devices(host.fields) if "gpus" in host.fields else []
    sizes = [one.mem_total for one in devices if one.state != WITHHELD]
    return Size(host.cpus, size_of(host.fields.get("mem_total", 0)), len(sizes), sum(sizes))


def not_connected(name: str) -> RefusedError:
    return RefusedError(f"the reporter of {name} is not connected; start it first")


class HostTable(HostNames):
    """Its `names` are all that were seen in the last months, so one that is down can be named."""

    def __init__(self) -> None:
        super().__init__(lambda key: (host := self.hosts.get(key)) and host.present)
        # Present hosts; and those gone for a short while, or drained, or that still have holds.
        self.hosts: dict[str, HostState] = {}
        # Hosts known only from a hold that names them. No request sees them until they join.
        self.unjoined: dict[str, HostState] = {}
        self.present_count = 0

        self.version = 0
        # A reader whose version is older than this has missed a removal, and must start again.
        self.oldest_version = 0
        self._log: OrderedDict[HostState, int] = OrderedDict()
        # How many hosts have each field, and on how many it is dynamic.
        self.known_fields = Counter(DERIVED_FIELDS.union(LOAD_FIELDS))
        self.moving_fields = self.known_fields.copy()
        self.classes = FarmClasses()
        # Of all the `hosts` together, and what each has added to that.
        self.size = Size()
        self._sizes: dict[HostState, Size] = {}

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

    def count_fields(self, host: HostState, sign: int) -> None:
        """Call this with -1 before a host's layers change, and with +1 after."""
        its = self._sizes.setdefault(host, _size_of(host)) if sign > 0 else self._sizes.pop(host)
        self.size = Size._make(map(add if sign > 0 else sub, self.size, its))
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
