"""Counting the part of each job that the meter missed, because the chooser was down or killed.

Each write of usage.db has a serial number. It covers the holds in force up to the latest sample,
and all the jobs that had ended. The time from that sample to the next start is a gap. A job's part
in the gaps is counted from its row of the history: when it ends, or, if it ended after the last
write, when the store is opened.
"""

from __future__ import annotations

import math
from typing import Any, TypedDict

from schedload._core.effects import Effects
from schedload._core.features.metering.sums import FARM, Subject, Sums, holder_subjects
from schedload._model.messages import HistoryRow

# The key of the store's record of the latest write.
PROGRESS = "meter/progress"

_MOST_GAPS = 20
_ROUNDING_SECONDS = 0.001
# The hosts get this long after a start to confirm the time of day.
_CLOCK_SECONDS = 30


class Metering(TypedDict):
    """It is stored with an ended job's row."""

    # The write of usage.db that will cover the job.
    serial: int
    app: str
    # A shared device counts as the job's part of it.
    gpus: float
    # The job's time before this is covered by another job of its hold.
    since: float
    # None if the hold's grant is counted otherwise.
    granted_at: float | None


class Gaps:
    def __init__(self, sums: Sums, effects: Effects) -> None:
        self._sums, self._effects = sums, effects
        self.next_serial = 1
        # The start and end of each, as times of day.
        self._gaps: list[list[float]] = []
        # By the scheduler's clock: when this run began, and its latest sample.
        self._began_at = self._sampled_at = 0.0
        # By id, the counted jobs whose submitters or reporters may yet end them again.
        self.counted: dict[str, Metering] = {}

    def restore(self, stored: dict[str, dict[str, Any]], wall: float) -> None:
        """This takes the key `metering` out of each ended job's row."""
        progress = stored["meter"].get("progress") or {"serial": 0, "sampled_until": wall}
        self._began_at = self._sampled_at = wall - self._effects.wall_offset
        since = min(progress["sampled_until"], wall)
        for start, end in progress.get("gaps", ())[-_MOST_GAPS:]:
            if end < since - _ROUNDING_SECONDS:
                self._gaps.append([start, end])
            else:  # No sample came after it.
                since = min(since, start)
        self._gaps.append([since, wall])
        for name, row in stored["ended"].items():
            if metering := row.pop("metering", None):
                self.counted[name] = metering
                if metering["serial"] > progress["serial"]:
                    self.count(row, metering, math.inf, with_cpu_time=True)
        serials = (metering["serial"] for metering in self.counted.values())
        self.next_serial = 1 + max([progress["serial"], *serials])

    def _follow_clock(self) -> None:
        """Just after a start the time of day may be put forward, which lengthens the last gap."""
        if self._gaps and self._sampled_at < self._began_at + _CLOCK_SECONDS:
            self._gaps[-1][1] = self._began_at + self._effects.wall_offset

    def sampled(self, now: float) -> None:
        """Every hold in force has been counted up to `now`."""
        self._follow_clock()
        self._sampled_at = now

    def next_write(self) -> dict[str, Any]:
        """The record of a write that takes all the sums as they are now."""
        self._follow_clock()
        serial, self.next_serial = self.next_serial, self.next_serial + 1
        until = self._sampled_at + self._effects.wall_offset
        return {"serial": serial, "sampled_until": until, "gaps": [[*one] for one in self._gaps]}

    def has_no_samples(self, started: float) -> bool:
        """Whether no earlier run can have sampled a job that started at this time of day."""
        return bool(self._gaps) and started >= self._gaps[-1][0]

    def count(
        self, row: HistoryRow, metering: Metering, resumed_at: float, *, with_cpu_time: bool
    ) -> None:
        """Count an ended job's part in the gaps. The last one lasted until its hold was resumed."""
        gaps = [[start, end] for start, end in self._gaps]
        if gaps:
            gaps[-1][1] = resumed_at + self._effects.wall_offset
        holder = holder_subjects((row["user"], row["account"], metering["app"]))
        hosts = [("host", name.lower(), "") for name in row["hostnames"]]
        ended = (row["started"] or 0) + (row["elapsed"] or 0)
        for start, end in gaps:
            if (when := metering["granted_at"]) is not None and start < when <= end:
                counters = [("licence", name, "") for name in row["use"]]
                subjects = {*holder, *hosts, *counters, FARM}
                self._sums.add_grants(subjects, when, 1, row["waited"], row["waited"])
            start, end = max(start, metering["since"]), min(end, ended)
            if end <= start:
                continue
            levels = {"cpu_held": row["cpus"], "mem_held": row["mem"]}
            if metering["gpus"]:
                levels["gpu_held"] = metering["gpus"]
            if with_cpu_time and row["cpu_time"] is not None and row["elapsed"]:
                load = row["cpu_time"] / row["elapsed"]
                self._sums.add_levels(holder, start, end, {"cpu_used": load})
                levels["cpu_unused"] = max(0, row["cpus"] - load)
            self._add_share([*holder, FARM], start, end, levels, row["use"], 1)
            for host in hosts:  # A row does not say how its amounts were divided among them.
                self._add_share([host], start, end, levels, row["use"], 1 / len(hosts))
            for name, units in row["use"].items():
                self._sums.add_levels(
                    [("licence", name, name)], start, end, {"licence_held": units}
                )

    def _add_share(
        self,
        subjects: list[Subject],
        start: float,
        end: float,
        levels: dict[str, float],
        use: dict[str, int],
        share: float,
    ) -> None:
        self._sums.add_levels(subjects, start, end, {n: x * share for n, x in levels.items()})
        for counter, units in use.items():
            takers = [(kind, name, counter) for kind, name, _ in subjects]
            self._sums.add_levels(takers, start, end, {"licence_held": units * share})
