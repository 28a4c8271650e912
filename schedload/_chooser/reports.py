"""Checking what a reporter sends."""

from __future__ import annotations

from functools import lru_cache
from itertools import zip_longest
from typing import Any

import msgpack

from schedload._chooser.privacy import PackedRows
from schedload._core.hosts.gpus import DeviceProcess
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import JobSocket, Topology
from schedload._core.work import Work, collect
from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.fields import (
    MAX_BOUND_CPUS,
    MAX_CPUS,
    MAX_FIELDS,
    check_fields,
    parse_hostname,
)
from schedload._model.job_frames import MAX_JOBS, read_ending
from schedload._model.messages import CopyEnding
from schedload._model.text import parse_name, parse_text
from schedload._model.units import parse_count, parse_number
from schedload._wire import MAX_FAULTS, Message

MAX_PROCESSES = 200

_PROCESS: dict[str, keywords.Parser] = {
    **dict.fromkeys(("pid", "mem"), parse_count),
    **dict.fromkeys(("nice", "cpu_time", "pctcpu", "fixed_load"), parse_number),
    **dict.fromkeys(("user", "state", "command", "comment", "req_host"), parse_text),
}
_JOB: dict[str, keywords.Parser] = {"load": keywords.parse_load, "mem": parse_count}
_BLANK_PROCESS = {
    **dict.fromkeys(("pid", "mem", "nice", "cpu_time", "pctcpu"), 0),
    **dict.fromkeys(("user", "state", "command"), ""),
}


def _read_jobs(jobs: object) -> Work[dict[str, tuple[float, int]]]:
    if not isinstance(jobs, dict) or len(jobs) > MAX_JOBS:
        raise UsageError(f"jobs must be a map of at most {MAX_JOBS} jobs")
    uses = yield from collect((keywords.read_keywords(use, _JOB) for use in jobs.values()), 15)
    return {
        job: (max(0, use.get("load", 0)), use.get("mem", 0))
        for job, use in zip(jobs, uses, strict=True)
    }


def _job_names(value: object, what: str) -> tuple[str, ...]:
    if not isinstance(value, list) or len(value) > MAX_JOBS:
        raise UsageError(f"{what} must be a list of at most {MAX_JOBS}")
    return tuple(parse_text(name, what) for name in value)


_GPU_PROCESS: dict[str, keywords.Parser] = {
    **dict.fromkeys(("gpu", "pid", "mem", "util"), parse_count),
    **dict.fromkeys(("user", "command"), parse_text),
    "jobs": _job_names,
}


def _read_gpu_processes(given: object) -> Work[tuple[DeviceProcess, ...]]:
    if not isinstance(given, list) or len(given) > MAX_PROCESSES:
        raise UsageError(f"gpu_processes must be a list of at most {MAX_PROCESSES}")
    maps = (keywords.read_map(one, "a GPU's process", _GPU_PROCESS, "gpu", "pid") for one in given)
    return tuple((yield from collect((DeviceProcess(**one) for one in maps), 30)))


def _read_ages(given: object) -> dict[str, float]:
    if not isinstance(given, dict) or len(given) > MAX_FIELDS:
        raise UsageError(f"sensed must be a map of at most {MAX_FIELDS} fields")
    return {name: parse_number(age, "a reading's age", minimum=0) for name, age in given.items()}


def read_report(frame: Message) -> Work[Report]:
    get = frame.get
    const, stored, dynamic, jobs = get("const"), get("stored"), get("dynamic"), get("jobs")
    on_gpus, sensed = get("gpu_processes"), get("sensed")
    return Report(
        None if const is None else check_fields(const, "const"),
        None if stored is None else check_fields(stored, "stored"),
        None if dynamic is None else check_fields(dynamic, "dynamic"),
        None if jobs is None else (yield from _read_jobs(jobs)),
        None if on_gpus is None else (yield from _read_gpu_processes(on_gpus)),
        None if sensed is None else _read_ages(sensed),
    )


def read_endings(ended: object) -> Work[list[tuple[str, CopyEnding]]]:
    if not isinstance(ended, dict) or len(ended) > MAX_JOBS:
        raise UsageError(f"ended must be a map of at most {MAX_JOBS} jobs")
    return (yield from collect(((name, read_ending(one)) for name, one in ended.items()), 30))


def read_faults(texts: object, codes: object) -> tuple[tuple[str, str], ...]:
    """Each fault's code and text."""
    if not isinstance(texts, list) or len(texts) > MAX_FAULTS:
        raise UsageError(f"faults must be a list of at most {MAX_FAULTS}")
    codes = codes or []
    if not isinstance(codes, list) or len(codes) > len(texts):
        raise UsageError("fault_codes must be a list no longer than faults")
    return tuple(
        (parse_name(code or "other", "a fault's code"), parse_text(text, "a fault"))
        for code, text in zip_longest(codes, texts)
    )


def read_job_socket(given: object) -> JobSocket:
    readers: dict[str, keywords.Parser] = {
        "name": parse_hostname,
        "uid": parse_count,
        "namespace": parse_name,
    }
    return JobSocket(**keywords.read_map(given, "job_socket", readers, *readers))


def packed_processes(processes: object) -> bytes:
    """Kept packed: as dictionaries, 10,000 hosts' processes would outweigh all else."""
    if not isinstance(processes, list) or len(processes) > MAX_PROCESSES:
        raise UsageError(f"processes must be a list of at most {MAX_PROCESSES}")
    rows = [_BLANK_PROCESS | keywords.read_keywords(process, _PROCESS) for process in processes]
    return PackedRows(msgpack.packb(rows)) if rows else b""


def read_topology(sockets: Any) -> Topology:
    try:
        if sum(len(core) or 1 for cores in sockets or () for core in cores) > MAX_BOUND_CPUS:
            raise UsageError(f"topology may name {MAX_BOUND_CPUS} CPUs")
        topology = tuple(
            tuple(
                tuple(parse_count(cpu, "topology", maximum=MAX_CPUS) for cpu in core)
                for core in cores
            )
            for cores in sockets or ()
        )
    except TypeError:
        raise UsageError("topology must be lists of sockets, of cores, of CPU numbers") from None
    cpus = [cpu for cores in topology for core in cores for cpu in core]
    if len(cpus) != len(set(cpus)):
        raise UsageError("topology names a CPU twice")
    return _shared(topology)


@lru_cache(maxsize=100)
def _shared(topology: Topology) -> Topology:
    """One copy for all hosts of a kind."""
    return topology
