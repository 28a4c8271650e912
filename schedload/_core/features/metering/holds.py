"""Metering holds: what they take, what their jobs use of it, and how long they waited.

Each hold is counted up to `Hold.metered_until`, by a sample or by its end, so the held amounts are
exact. Use is sampled from the hosts' reports, and corrected when a job ends with its CPU time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from schedload._core.effects import Effects
from schedload._core.features.metering.gaps import Gaps, Metering
from schedload._core.features.metering.readings import gpu_part, gpu_util
from schedload._core.features.metering.sums import FARM, Holder, Subject, Sums, holder_subjects
from schedload._core.holds.hold import Hold, Slot
from schedload._core.jobs.job import Copy, TrackedJob
from schedload._core.request import UNNAMED_APP
from schedload._core.work import Pace, Work
from schedload._model.endings import LOST
from schedload._model.messages import CopyEnding, HistoryRow

_SLOT_COST = 100
_MOST_BRIEF_HOLDERS = 1000


@dataclass(slots=True)
class _ProcessUse:
    """A process in a slot, and the CPU seconds that samples have counted for it."""

    sampled_until: float
    used: float = 0
    unused: float = 0
    # Set when it ends, to the job's copy that it ran.
    ended: Copy | None = None
    ended_job: TrackedJob | None = None
    # The start and the CPU time of the jobs that shared its slot, and ended before it.
    busy_since: float = math.inf
    cpu_time: float = 0


# For each slot of a hold, by PID.
_SlotUses = dict[Slot, dict[int, _ProcessUse]]


class _Brief:
    """The sum of plain holds that began and ended between two samples."""

    def __init__(self, first: float) -> None:
        self.first = self.last = first
        self.cpu = self.mem = self.grants = self.wait_total = self.wait_max = 0.0


def _holder(hold: Hold) -> Holder:
    request = hold.request
    get = request.options.get
    return hold.user, request.account, get("app") or get("program") or UNNAMED_APP


def _sharer(hold: Hold, job: TrackedJob, rank: int) -> Copy | None:
    """A copy of another job that still runs in the same slot."""
    copies = (copy for other in hold.jobs if other is not job for copy in other.running)
    return next((copy for copy in copies if copy.start["rank"] == rank), None)


class HoldMeter:
    """It does not count holds with no key, which exist only to spread picks over hosts."""

    def __init__(
        self, sums: Sums, effects: Effects, is_elsewhere: Callable[[Hold, float], bool]
    ) -> None:
        """`is_elsewhere` says whether another chooser counts a hold at that time."""
        self._sums, self._effects, self._is_elsewhere = sums, effects, is_elsewhere
        self._brief_by_holder: dict[Holder, _Brief] = {}
        self._brief_by_host: dict[str, _Brief] = {}
        self._processes: dict[Hold, _SlotUses] = {}
        self._resumed_at: dict[Hold, float] = {}
        self.gaps = Gaps(sums, effects)
        # The holds that another store's chooser has counted so far, gaps included.
        self._taken_over: set[Hold] = set()
        # When each hold's latest job ended; and those holds that are not yet counted that far.
        self._job_ended_at: dict[Hold, float] = {}
        self._behind: dict[Hold, None] = {}

    def resume(self, hold: Hold, now: float) -> None:
        """Count a hold from now. Another chooser, or an earlier run, has counted it so far."""
        hold.metered_until = now
        if hold.request.key:
            self._resumed_at[hold] = now

    def take_over(self, hold: Hold) -> None:
        """Note that a resumed hold comes from a chooser with another store."""
        self._taken_over.add(hold)

    def attached(self, hold: Hold, slot: Slot, now: float) -> None:
        """Count the use of a process that has just been attached to a slot."""
        self._processes.setdefault(hold, {})[slot] = {slot.pid: _ProcessUse(now)}

    def end_if_brief(self, hold: Hold, now: float) -> bool:
        """The cheap way to end a hold that has only CPUs and memory, and was never sampled."""
        slot, by_holder = hold.slots[0], self._brief_by_holder
        if (
            hold.metered_until is not None
            or len(hold.slots) > 1
            or (hold.exclusive and (slot.gpus or slot.host_use or slot.farm_use))
            or slot.job
            or hold.is_revoked
            or len(by_holder) >= _MOST_BRIEF_HOLDERS
        ):
            return False
        if self._processes or self._job_ended_at:
            self._forget(hold)
        host, start, holder = slot.host, hold.granted_at, _holder(hold)
        seconds = now - start if now > start else 0
        cpu = (slot.load - slot.borrowed) * seconds if host.general else 0
        mem, wait = slot.mem * seconds, start - hold.request.since
        by_host = self._brief_by_host
        for brief in (
            by_holder.get(holder) or by_holder.setdefault(holder, _Brief(start)),
            by_host.get(host.key) or by_host.setdefault(host.key, _Brief(start)),
        ):
            if start < brief.first:
                brief.first = start
            brief.last = now
            brief.cpu += cpu
            brief.mem += mem
            brief.grants += 1
            if wait > 0:
                brief.wait_total += wait
                if wait > brief.wait_max:
                    brief.wait_max = wait
        return True

    def end(self, hold: Hold, now: float) -> Work[None]:
        if not (hold.is_revoked or self._is_elsewhere(hold, now)):
            yield from self._count(hold, now, Pace())
        self._forget(hold)

    def _forget(self, hold: Hold) -> None:
        for table in self._processes, self._resumed_at, self._job_ended_at, self._behind:
            table.pop(hold, None)
        self._taken_over.discard(hold)

    def job_ended(self, hold: Hold, row: HistoryRow, now: float) -> bool:
        """Call this once the store has been given the row. False if the job was counted before."""
        gaps, effects = self.gaps, self._effects
        is_new = row["id"] not in gaps.counted
        if is_new and self._is_elsewhere(hold, now):
            return True
        metering = self._metering(hold, row) if is_new else gaps.counted[row["id"]]
        effects.changes["ended/" + row["id"]] = {**row, "metering": metering}
        self._job_ended_at[hold], self._behind[hold] = now, None
        if is_new and hold in self._resumed_at:
            is_whole = self._has_all_samples(hold, row["started"] or 0)
            gaps.count(row, metering, self._resumed_at[hold], with_cpu_time=not is_whole)
            # It may end again if its end is a guess, or if its owner has yet to claim it.
            was_resumed = (row["started"] or 0) < self._resumed_at[hold] + effects.wall_offset
            if row["status"] is None or was_resumed:
                gaps.counted[row["id"]] = metering
        return is_new

    def _metering(self, hold: Hold, row: HistoryRow) -> Metering:
        offset, earlier = self._effects.wall_offset, self._job_ended_at.get(hold)
        since, granted_at = row["started"] or 0, None
        if hold in self._taken_over:
            since = max(since, self._resumed_at[hold] + offset)
        elif row["id"] == hold.request.job_id:  # The hold was granted for this job.
            granted_at = hold.granted_at + offset
        if earlier is not None and not hold.request.job_id:  # Such jobs may overlap in a slot.
            since = max(since, earlier + offset)
        gpus: float = sum(map(len, row["gpus"]))
        if gpus:
            parts = [gpu_part(one.host, one, index) for one in hold.slots for index in one.gpus]
            gpus *= sum(parts) / len(parts)
        return {
            "serial": self.gaps.next_serial,
            "app": _holder(hold)[2],
            "gpus": gpus,
            "since": since,
            "granted_at": granted_at,
        }

    def _has_all_samples(self, hold: Hold, started: float) -> bool:
        """Whether no other run or chooser has sampled a job that started at this time of day."""
        if started >= self._resumed_at.get(hold, -math.inf) + self._effects.wall_offset:
            return True
        return hold not in self._taken_over and self.gaps.has_no_samples(started)

    def catch_up(self) -> Work[None]:
        """Put in the sums all the use of the holds and the jobs that have ended."""
        pace = Pace()
        for hold in list(self._behind):
            if hold in self._behind:
                del self._behind[hold]
                yield from self._count(hold, self._job_ended_at[hold], pace)
        for holder in list(self._brief_by_holder):
            self._add_brief(
                [*holder_subjects(holder), FARM], self._brief_by_holder.pop(holder, None)
            )
            if pace.is_due(_SLOT_COST):
                yield
        for key in list(self._brief_by_host):
            self._add_brief([("host", key, "")], self._brief_by_host.pop(key, None))
            if pace.is_due(_SLOT_COST // 3):
                yield

    def sample(self, holds: list[Hold], now: float) -> Work[None]:
        pace = Pace()
        yield from self.catch_up()
        for hold in holds:
            if self._is_elsewhere(hold, now):
                self.resume(hold, now)
            elif hold.request.key and not hold.has_ended:
                yield from self._count(hold, now, pace)
            if pace.is_due(1):
                yield

    def _add_brief(self, subjects: list[Subject], brief: _Brief | None) -> None:
        if brief:
            self._add(
                subjects, brief.first, brief.last, {"cpu_held": brief.cpu, "mem_held": brief.mem}
            )
            when = brief.first + self._effects.wall_offset
            self._sums.add_grants(subjects, when, brief.grants, brief.wait_total, brief.wait_max)

    def _add(
        self, subjects: list[Subject], start: float, end: float, amounts: dict[str, float]
    ) -> None:
        offset = self._effects.wall_offset
        self._sums.add(subjects, start + offset, end + offset, amounts)

    def _count(self, hold: Hold, now: float, pace: Pace) -> Work[None]:
        start, is_new = hold.metered_until, hold.metered_until is None
        start = hold.granted_at if start is None else start
        now = hold.metered_until = max(now, start)
        holder, granted = holder_subjects(_holder(hold)), set[Subject]()
        when = hold.granted_at + self._effects.wall_offset
        wait = max(0, hold.granted_at - hold.request.since)
        # Looked up once, since the hold may end between two steps.
        has_processes = hold.jobs or any(slot.job for slot in hold.slots)
        processes = self._processes.setdefault(hold, {}) if has_processes else {}
        for slot in hold.slots:
            subjects = [*holder, ("host", slot.host.key, ""), FARM]
            if is_new:
                counters = [("licence", name, "") for name, _ in slot.host_use + slot.farm_use]
                fresh = {*subjects, *counters} - granted
                granted |= fresh
                self._sums.add_grants(fresh, when, 1, wait, wait)
            if now > start:
                self._count_held(slot, subjects, start, now)
            if slot.job:
                process = self._process_in(hold, slot, slot.pid, processes, start)
                self._count_used(slot, process, holder, now)
            if pace.is_due(_SLOT_COST):
                yield

    def _count_held(self, slot: Slot, subjects: list[Subject], start: float, now: float) -> None:
        host, seconds = slot.host, now - start
        # A host that is used only by request stands for a licence, and has no CPUs.
        cpu_held = (slot.load - slot.borrowed) * seconds if host.general else 0
        held = {"cpu_held": cpu_held, "mem_held": slot.mem * seconds}
        for index in slot.gpus:
            whole = gpu_part(host, slot, index) * seconds
            held["gpu_held"] = held.get("gpu_held", 0) + whole
            if host.answering and (util := gpu_util(host, index)) is not None:
                held["gpu_unused"] = held.get("gpu_unused", 0) + whole * (1 - util)
                self._add(subjects[:-2], start, now, {"gpu_used": whole * util})
        self._add(subjects, start, now, held)
        for counter, units in slot.host_use + slot.farm_use:
            takers = [(kind, name, counter) for kind, name, _ in subjects]
            takers.append(("licence", counter, counter))
            self._add(takers, start, now, {"licence_held": units * seconds})

    def _process_in(
        self, hold: Hold, slot: Slot, pid: int, processes: _SlotUses, earliest: float
    ) -> _ProcessUse:
        known = processes.get(slot, {})
        # A runner keeps its PID from one job to the next.
        if pid not in known or known[pid].ended_job not in (None, *hold.jobs):
            if hold.jobs:
                earliest = max(earliest, hold.jobs[-1].started - self._effects.wall_offset)
            earliest = max([earliest, *(one.sampled_until for one in known.values())])
            known = processes[slot] = {its: one for its, one in known.items() if not one.ended}
            known[pid] = _ProcessUse(earliest)
        return known[pid]

    def _count_used(
        self, slot: Slot, process: _ProcessUse, holder: list[Subject], now: float
    ) -> None:
        host, start = slot.host, process.sampled_until
        process.sampled_until = now
        use = host.jobs.get(slot.job or "") if host.answering and host.general else None
        if use is None or process.ended or now <= start:
            return
        (load, mem), seconds = use, now - start
        used = {"cpu_used": load * seconds, "mem_used": mem * seconds}
        unused = {
            "cpu_unused": max(0, slot.load - load) * seconds,
            "mem_unused": max(0, slot.mem - mem) * seconds,
        }
        process.used += used["cpu_used"]
        process.unused += unused["cpu_unused"]
        self._add(holder, start, now, used | unused)
        # What a host and the farm use comes from the hosts' own totals, which include this.
        self._add([("host", host.key, ""), FARM], start, now, unused)

    def copies_ended(
        self, hold: Hold, job: TrackedJob, endings: Mapping[Copy, CopyEnding], now: float
    ) -> Work[None]:
        """Call this before the copies are given their endings."""
        pace = Pace()
        is_counted = hold.request.key and not self._is_elsewhere(hold, now)
        for copy, ending in endings.items() if is_counted else ():
            if copy.is_unknown and ending["reason"] != LOST and not hold.has_ended:
                self._copy_ended(hold, job, copy, ending, now)
                if pace.is_due(_SLOT_COST):
                    yield

    def _copy_ended(
        self, hold: Hold, job: TrackedJob, copy: Copy, ending: CopyEnding, now: float
    ) -> None:
        """Replace the samples of a copy's CPU use with its CPU time."""
        slot, pid = hold.slots[copy.start["rank"]], copy.start["session"]
        holder, processes = holder_subjects(_holder(hold)), self._processes.setdefault(hold, {})
        counted = hold.granted_at if hold.metered_until is None else hold.metered_until
        sharer = _sharer(hold, job, copy.start["rank"])
        heir = sharer and self._process_in(hold, slot, sharer.start["session"], processes, counted)
        process = self._process_in(hold, slot, pid, processes, counted)
        if slot.pid == pid:  # A host reports only the latest job in a slot.
            self._count_used(slot, process, holder, now)
        if process.ended is copy:  # Both its reporter and its submitter report the end.
            return
        process.ended, process.ended_job = copy, job
        started = job.started - self._effects.wall_offset
        # Samples that an earlier chooser took are not known here, so they must stand.
        is_whole = self._has_all_samples(hold, job.started) and job.id not in self.gaps.counted
        if not (is_whole and slot.host.general and "cpu_time" in ending):
            return
        cpu_time, elapsed = ending["cpu_time"], ending.get("elapsed", now - started)
        start = max(hold.granted_at, min(started, now - elapsed))
        end = min(now, start + elapsed)
        self._add(holder, start, end, {"cpu_used": cpu_time - process.used})
        start, cpu_time = min(start, process.busy_since), cpu_time + process.cpu_time
        if heir:  # What jobs that overlap left unused is known only when the last one ends.
            heir.busy_since = min(heir.busy_since, start)
            heir.cpu_time += cpu_time
            heir.unused += process.unused
        else:
            unused = max(0, slot.load * (end - start) - cpu_time) - process.unused
            subjects = [*holder, ("host", slot.host.key, ""), FARM]
            self._add(subjects, start, end, {"cpu_unused": unused})
        processes[slot][pid] = _ProcessUse(now, ended=copy, ended_job=job)
