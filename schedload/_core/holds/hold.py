"""Holds and their slots."""

from __future__ import annotations

from dataclasses import dataclass, field

from schedload._core.bookings.booking import Booking
from schedload._core.hosts.charge import Charge, Counters
from schedload._core.hosts.state import HostState
from schedload._core.jobs.job import TrackedJob
from schedload._core.request import Request
from schedload._model.messages import Slot as SlotRecord

_UNKEYED_SECONDS = 10
_KEYED_SECONDS = 70


class Slot(Charge):
    """What one job takes on one host, and from the farm's counters."""

    __slots__ = ("host", "farm_use", "pid", "born", "names_cpus")

    def __init__(
        self, host: HostState, load: float, mem: int, host_use: Counters, farm_use: Counters
    ) -> None:
        self.host = host
        self.load = load
        self.mem = mem
        self.host_use = host_use
        self.farm_use = farm_use
        self.gpus = self.cpu_set = self.gpu_excess = ()
        self.gpu_mem, self.gpu_user = 0, None
        self.lender, self.borrowed = None, 0
        # Whether its request gave `cpus`.
        self.names_cpus = False
        # Once a process is attached: its name at the reporter, its PID, and when it began.
        self.job = None
        self.pid = 0
        self.born: object = None

    def has_units(self) -> bool:
        return bool(self.gpus or self.cpu_set or self.host_use or self.farm_use)

    def is_exclusive(self) -> bool:
        return self.has_units() or "load_limit" in self.host.fields

    def record(self) -> SlotRecord:
        """The slot as the store, a grant and a listing give it."""
        record: SlotRecord = {"host": self.host.name, "load": self.load}
        if self.mem:
            record["mem"] = self.mem
        if self.gpus:
            record["gpus"] = list(self.gpus)
        if self.gpu_mem:
            record["gpu_mem"] = self.gpu_mem
        if self.cpu_set:
            record["cpu_set"] = list(self.cpu_set)
        if self.host_use or self.farm_use:
            record["use"] = dict(self.host_use + self.farm_use)
        if self.pid:
            record["pid"], record["born"] = self.pid, self.born
        return record


def lifetime(request: Request) -> float | None:
    """The seconds that a hold lasts from its grant or renewal. None is as long as its owner."""
    if request.hold_time is not None or request.session:
        return request.hold_time
    return _KEYED_SECONDS if request.key else _UNKEYED_SECONDS


@dataclass(slots=True, eq=False)
class Hold:
    key: str
    request: Request
    slots: list[Slot]
    granted_at: float
    user: str = field(init=False)
    expires: float | None = None
    exclusive: bool = False
    stored: bool = False
    # The hold that had this key. It stays charged until this one is safely stored.
    replaces: Hold | None = None
    is_revoked: bool = False
    has_ended: bool = False
    jobs: tuple[TrackedJob, ...] = ()
    # Only for a request with `terms`.
    bookings: tuple[Booking, ...] = ()
    # Whether it lasts only until its jobs have ended.
    is_released: bool = False
    # Whether its owner has released it or gone.
    is_disowned: bool = False
    # Whether this chooser is a standby, and its owner has also kept it at another chooser.
    has_moved: bool = False
    # The time up to which the meter has counted it. None until its grant is counted.
    metered_until: float | None = None

    def __post_init__(self) -> None:
        self.user = self.request.caller.user
        self.exclusive = any(map(Slot.is_exclusive, self.slots))

    @property
    def is_fixed_load(self) -> bool:
        """A fixed load may pass a load_limit, but it has no right to a device or a counter."""
        return bool(self.request.fixed_pid) and not any(map(Slot.has_units, self.slots))

    @property
    def needs_primary(self) -> bool:
        """Whether it has something that a standby would not grant."""
        if not self.exclusive or self.is_fixed_load:
            return False
        return any(slot.has_units() or not slot.host.real for slot in self.slots)

    @property
    def hostnames(self) -> list[str]:
        return [slot.host.name for slot in self.slots]

    @property
    def job_ids(self) -> list[str]:
        return [job.id for job in self.jobs] or list(filter(None, [self.request.job_id]))

    def job_name(self, rank: int) -> str:
        """The slot's name at its reporter. Every chooser gives it the same one."""
        return f"{self.request.session}.{self.request.serial}.{rank}"

    def attach(self, rank: int, pid: int, born: object) -> None:
        slot = self.slots[rank]
        slot.job, slot.pid, slot.born = self.job_name(rank), pid, born
