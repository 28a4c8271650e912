"""When to sample, and the samples of the hosts' and the counters' own totals."""

from __future__ import annotations

from schedload._core.features.metering.readings import host_levels
from schedload._core.features.metering.sums import FARM, Subject, Sums
from schedload._core.placement.fit import counter_total, host_counter_names
from schedload._core.state import FarmState
from schedload._core.work import Pace, Work

_SHORTEST_SECONDS = 10
# A large farm is sampled less often: by this much for each hold or host, up to a limit.
_SECONDS_A_HOLD, _LONGEST_FOR_HOLDS = 0.003, 30
_SECONDS_A_HOST, _LONGEST_FOR_HOSTS = 0.006, 60
# A request for a report causes an early sample, once this fraction of the interval has passed.
_FOR_A_REPORT = 0.25
_HOST_COST = 70


class Meter:
    def __init__(self, farm: FarmState, sums: Sums) -> None:
        self._farm, self._sums = farm, sums
        self._holds_at: float | None = None
        self._hosts_at = 0.0

    def sample(self, now: float, *, for_report: bool = False, is_last: bool = False) -> Work[None]:
        """Call this every second or so. A report, or the last call, takes a sample early."""
        if self._holds_at is None:  # The first call only starts the clock.
            self._holds_at = self._hosts_at = now

        def is_due(last: float, seconds: float, longest: float) -> bool:
            seconds = min(seconds, longest)
            if for_report:
                return now >= last + seconds * _FOR_A_REPORT
            return is_last or now >= last + max(seconds, _SHORTEST_SECONDS)

        farm = self._farm
        if is_due(self._holds_at, len(farm.ledger) * _SECONDS_A_HOLD, _LONGEST_FOR_HOLDS):
            start, self._holds_at = self._holds_at, now
            self._sample_counters(start, now)
            yield from farm.hold_meter.sample(list(farm.ledger), now)
            farm.hold_meter.gaps.sampled(now)
        if is_due(self._hosts_at, len(farm.table.hosts) * _SECONDS_A_HOST, _LONGEST_FOR_HOSTS):
            start, self._hosts_at = self._hosts_at, now
            yield from self._sample_hosts(start, now)

    def _add(
        self, subjects: list[Subject], start: float, end: float, levels: dict[str, float]
    ) -> None:
        if end > start:
            offset = self._farm.effects.wall_offset
            self._sums.add_levels(subjects, start + offset, end + offset, levels)

    def _sample_counters(self, start: float, now: float) -> None:
        counters = self._farm.counters
        for name, total in self._farm.policy.counters.items():
            levels: dict[str, float] = {"licence_total": total}
            if (used := counters.in_use(name, now)) is not None:
                levels["licence_used"] = used
                levels["licence_unused"] = max(0, counters.held.get(name, 0) - used)
            self._add([("licence", name, ""), FARM], start, now, levels)
            self._add([("licence", name, "")], start, now, {"covered": 1})

    def _sample_hosts(self, start: float, now: float) -> Work[None]:
        policy, pace = self._farm.policy, Pace()
        names = host_counter_names(self._farm.table, policy)
        self._add([FARM, *(("licence", name, "") for name in names)], start, now, {"covered": 1})
        for host in list(self._farm.table.hosts.values()):
            if host.answering:
                since, levels = max(start, host.joined_at), host_levels(host)
                for name in names:
                    if total := counter_total(host, name, policy):
                        levels["licence_total"] = levels.get("licence_total", 0) + total
                        self._add([("licence", name, "")], since, now, {"licence_total": total})
                self._add([FARM], since, now, levels)
                self._add([("host", host.key, "")], since, now, levels | {"covered": 1})
            if pace.is_due(_HOST_COST + 10 * len(names)):
                yield
