"""What a job uses of its GPUs, and which job must end when a share no longer fits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from schedload._core.hosts.charge import Charge
from schedload._core.hosts.gpus import FIELDS, DeviceProcess, size_of, utilisation
from schedload._core.hosts.state import HostState
from schedload._model.gpu_shares import tolerated
from schedload._model.units import format_size

if TYPE_CHECKING:
    from schedload._model.messages import GpuFigures


def _own(host: HostState, slot: Charge, index: int) -> list[DeviceProcess]:
    return [one for one in host.gpu_processes if one.gpu == index and slot.job in one.jobs]


def _use_of_device(host: HostState, slot: Charge, index: int) -> tuple[float | None, int]:
    """The percentage of its time, if that is known, and the memory."""
    own, util = _own(host, slot, index), utilisation(host.fields, index)
    mem = sum(one.mem for one in own)
    if not slot.gpu_mem:  # A container may hide its processes.
        return util, mem or size_of(host.fields.get(FIELDS[index].mem_used, 0))
    if own and len(own) == sum(one.gpu == index for one in host.gpu_processes):
        return util, mem
    known = [one.util for one in own if one.util is not None]
    return min(100, sum(known)) if known else None, mem


@dataclass(slots=True)
class GpuUse:
    """Of one copy of a job, over all its devices."""

    peak_mem: int = 0
    # The time for which its utilisation was known, and that time weighted by the percentage.
    seconds: float = 0
    percent_seconds: float = 0
    # The latest percentage, and its time.
    util: float | None = None
    noted_at: float = 0
    # Why it is being ended, if it is.
    overuse: str = ""

    def note(self, host: HostState, slot: Charge, now: float) -> None:
        if self.util is not None:
            self.seconds += now - self.noted_at
            self.percent_seconds += self.util * (now - self.noted_at)
        uses = [_use_of_device(host, slot, index) for index in slot.gpus if index < len(FIELDS)]
        self.util, self.noted_at = _mean(util for util, _ in uses), now
        self.peak_mem = max(self.peak_mem, sum(mem for _, mem in uses))

    @property
    def mean_util(self) -> float | None:
        return self.percent_seconds / self.seconds if self.seconds else self.util


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def figures(uses: list[GpuUse], *, has_ended: bool) -> GpuFigures:
    """Of all a job's copies. What was not measured is left out."""
    found: GpuFigures = {}
    if (util := _mean(one.mean_util if has_ended else one.util for one in uses)) is not None:
        found["gpu_util"] = round(util)
    if peak := sum(one.peak_mem for one in uses):
        found["peak_gpu_mem"] = peak
    return found


def mark_overuse(host: HostState, jobs: Mapping[Charge, tuple[str, GpuUse]]) -> None:
    """On each device where a share no longer fits, mark the job that is furthest over.

    `jobs` has the id and the use of each slot's job, if that is measured.
    """
    for device in host.devices():
        shares = host.holds_on_gpu(device.number)[0] if device.shortfall else []
        known = {slot: jobs[slot] for slot in shares if slot in jobs}
        is_one_job = len(known) == len(shares) and len({job for job, _ in known.values()}) < 2
        if is_one_job or any(use.overuse for _, use in known.values()):
            continue
        worst = 0
        for slot in known:
            own = _own(host, slot, device.number)
            used = sum(one.mem for one in own)
            excess = used - slot.gpu_mem
            if used > tolerated(slot.gpu_mem, len(own)) and excess > max(worst, device.excess):
                worst, culprit = excess, slot
        if worst:
            known[culprit][1].overuse = (
                f"it used {format_size(culprit.gpu_mem + worst)} of GPU {device.number} with a"
                f" share of {format_size(culprit.gpu_mem)}, and another share no longer fitted"
            )
