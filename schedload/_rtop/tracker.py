"""What rtop remembers of each host, and the farm's totals."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from schedload._views.mirror import state_of

# A row of any pane: columns read rows by key, and rtop adds keys to what the chooser sent.
Row = dict[str, Any]

FIELDS = (
    "cpus", "adj_load", "report_load", "free_cpus", "total_pctcpu", "mem_total", "mem_free",
    "rating", "rating_text", "load_limit", "pool", "gpus", "fake", "by_request",
    "reserved", "reserved_by", "reserved_until", "drained", "drained_by", "drained_until",
)  # fmt: skip

SAMPLE_SECONDS = 5
SAMPLES_KEPT = 120
# A reserved host is idle when its load has stayed below this for so long.
IDLE_LOAD = 0.5
IDLE_SECONDS = 60
_UNMEASURED = {"adj_load": 0, "rating": 0}
_LEVELS = "▁▂▃▄▅▆▇"


@dataclass
class Totals:
    hosts: int = 0
    down: int = 0
    slow: int = 0
    drained: int = 0
    reserved: int = 0
    idle: int = 0
    troubled: int = 0
    cpus: float = 0
    load: float = 0
    free_cpus: int = 0
    mem_total: int = 0
    mem_free: int = 0
    history: str = ""

    def add(self, host: Row) -> None:
        if host.get("down"):
            self.down += 1
            return
        self.hosts += 1
        self.slow += host["slow"]
        self.drained += bool(host.get("drained"))
        self.reserved += bool(host.get("reserved"))
        self.idle += host["idle"]
        self.troubled += bool(host["troubles"])
        if host.get("by_request"):  # A host that stands for a licence adds no CPUs to the totals.
            return
        self.cpus += host["cpus"]
        self.load += host["adj_load"]
        if state_of(host) == "up":
            self.free_cpus += host["free_cpus"]
        if "mem_total" in host:
            self.mem_total += host["mem_total"]
            self.mem_free += min(host.get("mem_free", math.inf), host["mem_total"])


def _extended(history: str, load: float, cpus: float) -> str:
    level = _LEVELS[round(min(1, load / cpus) * (len(_LEVELS) - 1))] if cpus else " "
    return history[1 - SAMPLES_KEPT :] + level


class Tracker:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        self._troubles: dict[str, list[Row]] = {}
        self._histories: dict[str, str] = {}
        self._busy_at: dict[str, float] = {}
        self._farm_history = ""
        self._sampled_at = -math.inf

    def start_over(self) -> None:
        """After the selection changes, drop the totals' history."""
        self._farm_history = ""

    def note_troubles(self, records: list[Row]) -> None:
        self._troubles = defaultdict(list)
        for record in records:
            if record["state"] != "good":
                self._troubles[record["hostname"]].append(record)

    def update(self, hosts: dict[str, Row], now: float) -> tuple[list[Row], Totals]:
        """Take in a mirror's hosts. Each row gains history, idle, troubles and classes."""
        is_sample = now - self._sampled_at >= SAMPLE_SECONDS
        if is_sample:
            self._sampled_at = now
            self._age_absent_hosts(hosts)
        totals = Totals()
        for key, host in hosts.items():
            if host.get("down"):
                host |= _UNMEASURED
            self._annotate(key, host, now, is_sample)
            totals.add(host)
        if is_sample or not self._farm_history:
            self._farm_history = _extended(self._farm_history, totals.load, totals.cpus)
        totals.history = self._farm_history
        return list(hosts.values()), totals

    def _annotate(self, key: str, host: Row, now: float, is_sample: bool) -> None:
        if is_sample or key not in self._histories:
            before, cpus = self._histories.get(key, ""), 0 if host.get("down") else host["cpus"]
            self._histories[key] = _extended(before, host["adj_load"], cpus)
        if host["adj_load"] >= IDLE_LOAD:
            self._busy_at[key] = now
        # Nothing measures the use of a fake host, and a slow one's load is out of date.
        host["idle"] = (
            bool(host.get("reserved"))
            and not (host.get("fake") or host["slow"] or host.get("down"))
            and now - self._busy_at.get(key, -math.inf) >= IDLE_SECONDS
        )
        host["history"] = self._histories[key]
        host["troubles"] = self._troubles.get(host["hostname"], ())
        host["classes"] = self.classes.get(host["hostname"], "")

    def _age_absent_hosts(self, hosts: dict[str, Row]) -> None:
        """A host that returns, as all do after a chooser's restart, has a gap in its history."""
        for key in self._histories.keys() - hosts.keys():
            self._histories[key] = _extended(self._histories[key], 0, 0)
            if self._histories[key].isspace():
                del self._histories[key]
                self._busy_at.pop(key, None)
