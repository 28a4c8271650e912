"""Finding the control groups, v1 or v2, that limit jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from schedload_agent._collectors.procfs import read_file

_SYSTEMD_UNIT = re.compile(r".*\.(service|scope|slice)")
_CONTAINER_UNIT = re.compile(r"(docker|libpod|cri|crio|nerdctl|machine|lxc)-.*\.scope")


def _number(path: Path) -> int | None:
    text = read_file(str(path)).strip()
    return int(text) if text.isdigit() else None  # Without a limit, the file has `max` or -1.


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_file(str(path)).decode().splitlines())
    return {name: int(value) for name, value in rows}


@dataclass(frozen=True)
class Group:
    """One control group of one hierarchy."""

    folder: Path
    name: PurePosixPath
    unified: bool

    def cpu_limit(self) -> float | None:
        if self.unified:
            words = read_file(f"{self.folder}/cpu.max").split()
            return int(words[0]) / int(words[1]) if words and words[0].isdigit() else None
        quota, period = (_number(self.folder / f"cpu.cfs_{x}_us") for x in ("quota", "period"))
        return quota / period if quota and period else None

    def cpu_seconds(self) -> float:
        if self.unified:
            return _table(self.folder / "cpu.stat").get("usage_usec", 0) / 1e6
        return (_number(self.folder / "cpuacct.usage") or 0) / 1e9

    def pids(self) -> set[int]:
        lists = (read_file(f"{folder}/cgroup.procs") for folder, _, _ in os.walk(self.folder))
        return {int(pid) for listed in lists for pid in listed.split()}

    def memory_limit(self) -> int | None:
        # Above memory.high a job is not killed, but it is throttled almost to a stop.
        names = ("memory.max", "memory.high") if self.unified else ("memory.limit_in_bytes",)
        return min(filter(None, (_number(self.folder / name) for name in names)), default=None)

    def cpuset(self) -> set[int]:
        name = "cpuset.cpus.effective" if self.unified else "cpuset.effective_cpus"
        ranges = re.findall(rb"(\d+)(?:-(\d+))?", read_file(f"{self.folder}/{name}"))
        return {cpu for low, high in ranges for cpu in range(int(low), int(high or low) + 1)}

    def memory_use(self) -> tuple[int, int]:
        """Bytes in use, without the reclaimable file cache; and bytes in swap."""
        stat = _table(self.folder / "memory.stat")
        if self.unified:
            used, prefix = _number(self.folder / "memory.current"), ""
            swap = _number(self.folder / "memory.swap.current")
        else:
            used, prefix = _number(self.folder / "memory.usage_in_bytes"), "total_"
            swap = stat.get("total_swap")
        cache = stat.get(prefix + "active_file", 0) + stat.get(prefix + "inactive_file", 0)
        return max(0, (used or 0) - cache), swap or 0


class Cgroups:
    """The groups that contain this process, in the file tree under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._own: dict[str, PurePosixPath] = {}  # By controller; v2's is the empty name.
        for line in os.fsdecode(read_file(f"{root}/proc/self/cgroup")).splitlines():
            _, controllers, name = line.split(":", 2)
            self._own |= dict.fromkeys(controllers.split(","), PurePosixPath(name))

    @property
    def in_service(self) -> bool:
        return any(name.suffix == ".service" for name in self._own.values())

    def cpuset(self, unit: str = "user.slice") -> set[int]:
        """The CPUs that a top-level systemd unit may use. Empty if it has no cpuset."""
        groups = self.limiting_groups("cpuset", unit)
        return groups[0].cpuset() if groups else set()

    def limiting_groups(self, controller: str, unit: str = "user.slice") -> list[Group]:
        """The group of a top-level systemd unit, which need not exist, and then its ancestors.

        Jobs come by ssh, so they run in user.slice and not in the reporter's own unit or slices.
        """
        unified = controller not in self._own
        own = self._own.get("" if unified else controller)
        for top, mount_point in self._mounts(None if unified else controller):
            if own is None or not own.is_relative_to(top) or ".." in own.parts:
                continue
            while own != top and _is_own_unit(own.name):
                own = own.parent
            names = [name for name in (own / unit, own, *own.parents) if name.is_relative_to(top)]
            return [Group(mount_point / name.relative_to(top), name, unified) for name in names]
        return []

    def _mounts(self, controller: str | None) -> Iterator[tuple[PurePosixPath, Path]]:
        """For each mount of a hierarchy, the group at its top and the folder that shows it."""
        for line in os.fsdecode(read_file(f"{self._root}/proc/self/mountinfo")).split("\n"):
            mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
            if controller is None:
                wanted = filesystem[0] == "cgroup2"
            else:
                wanted = filesystem[0] == "cgroup" and controller in filesystem[-1].split(",")
            if wanted:
                top, mount_point = map(_unescaped, mount[3:5])
                yield PurePosixPath(top), self._root / mount_point.lstrip("/")


def _is_own_unit(name: str) -> bool:
    return bool(_SYSTEMD_UNIT.fullmatch(name)) and not _CONTAINER_UNIT.fullmatch(name)


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
