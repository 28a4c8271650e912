"""The listings of holds, and of jobs that wait, run or have ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from schedload._client.local_times import away_text, local_sentence
from schedload._model.endings import CANCELLED, EXITED, INTERRUPTED, MEMORY
from schedload._model.places import in_line
from schedload._model.text import counted, counts_in_words, some_of
from schedload._model.units import format_size
from schedload._views.columns import NUMBER, SECONDS, TIME, Column, Row, Table, named
from schedload._views.hosts import HOST
from schedload._views.listing import Values

_HOSTS_SHOWN = 3

HOLDS = [
    Column("USER", "user"),
    Column("UHOST", "user_host"),
    Column("UPID", "user_pid", NUMBER),
    Column("PRI", "priority", NUMBER),
    Column("L", "load", NUMBER),
    Column("S", lambda row: "A" if row["state"] == "held" else "P"),
    Column("WAIT", "age", SECONDS),
    Column("ON_HOST", lambda row: ",".join(dict.fromkeys(row["hostnames"]))),
    Column("COMMENT", lambda row: row["comment"] or row["command"]),
    Column("KEY", "key"),
]


def _hosts(job: Row) -> str:
    distinct = list(dict.fromkeys(job["hostnames"]))
    more = len(distinct) - _HOSTS_SHOWN
    return ",".join(distinct[:_HOSTS_SHOWN]) + (f",+{more}" if more > 0 else "")


def cpus_used(job: Row) -> Any:
    """Now, or on average if it has ended. None if it is not known."""
    if "ended" not in job:
        return job["used_cpus"]
    is_known = job["elapsed"] and job["cpu_time"] is not None
    return job["cpu_time"] / job["elapsed"] if is_known else None


def mem_used(job: Row) -> Any:
    return job["peak_mem" if "ended" in job else "used_mem"]


def _cpus(job: Row) -> str:
    used = cpus_used(job)
    return f"{'-' if used is None else f'{used:.1f}'}/{job['cpus']:.10g}"


def _memory(job: Row) -> str | None:
    sizes = mem_used(job), job["mem"]
    return "/".join(format_size(size) if size else "-" for size in sizes) if any(sizes) else None


def _gpu_figures(job: Row) -> str:
    """Such as `(85%,12G)`: the use of its GPUs' time, and its peak memory there."""
    parts = [f"{job['gpu_util']}%"] if "gpu_util" in job else []
    parts += [format_size(job["peak_gpu_mem"])] if "peak_gpu_mem" in job else []
    return f"({','.join(parts)})" if parts else ""


def _devices(job: Row) -> str:
    gpus = ",".join([str(gpu) for gpus in job["gpus"] for gpu in gpus])
    counters = (f"{name}={amount}" for name, amount in job["use"].items())
    return ",".join([*([f"gpu:{gpus}{_gpu_figures(job)}"] if gpus else []), *counters])


def why_it_waits(job: Row) -> str:
    return away_text(job["away"]) if "away" in job else in_line(job["place"], job["reason"])


def copies_in_words(job: Row) -> str:
    """Of a job whose copies differ: those that have failed by themselves, or have ended early."""
    copies = job.get("copies", [])
    is_over = "ended" in job
    odd = [
        f"rank {rank} "
        + (f"exited with {one['status']}" if one["state"] == EXITED else one["state"])
        for rank, one in enumerate(copies)
        if one["state"] not in ("running", CANCELLED, INTERRUPTED)
        and (one["status"] != 0 or not is_over)
    ]
    return some_of(odd, _HOSTS_SHOWN) if odd and any(one != copies[0] for one in copies) else ""


def progress_in_words(progress: Row) -> str:
    counts = {key: progress[key] for key in ("ok", "failed", "running", "waiting")}
    counts["not run"] = progress["jobs"] - sum(counts.values())
    return f"{counted(progress['jobs'], 'job')}: {counts_in_words(counts) or 'none'}"


def remark(job: Row) -> str:
    """What the listings say of a job, beside its state."""
    if job.get("state") == "waiting":
        return why_it_waits(job) if job["reason"] else ""
    return copies_in_words(job) or (away_text(job["away"]) if "away" in job else "")


def memory_excess(job: Row) -> str:
    """Only of a job that a signal ended, and that had used more than it asked for."""
    is_killed = job["signal"] and job["reason"] != MEMORY  # Otherwise its message says so.
    if not (is_killed and job["mem"] and (job["peak_mem"] or 0) > job["mem"]):
        return ""
    return f"it used {format_size(job['peak_mem'])} and asked for {format_size(job['mem'])}"


def why_it_ended(job: Row) -> str:
    if job["cancelled_by"]:
        return f"cancelled by {job['cancelled_by']}"
    if job["reason"] == EXITED and job["signal"]:
        return "; ".join(filter(None, [job["signal"], memory_excess(job)]))
    return str(job["reason"])


def _command(job: Row) -> str:
    command = "  # ".join(filter(None, [job["command"], job.get("comment")]))
    return f"({said}) {command}" if (said := remark(job)) else command


_USE = Column("CPUS", _cpus, NUMBER), Column("MEM", _memory, NUMBER), Column("WITH", _devices)
PS = [
    *named("id", "user", "state"),
    Column(
        "TIME", lambda job: job["waited"] if job["elapsed"] is None else job["elapsed"], SECONDS
    ),
    Column("HOSTS", _hosts),
    *_USE,
    Column("COMMAND", _command),
]
HISTORY = [
    *named("id", "user"),
    Column("ENDED", "ended", TIME),
    Column("WAIT", "waited", SECONDS),
    Column("RUN", "elapsed", SECONDS),
    Column("STATUS", "status", NUMBER),
    Column("WHY", lambda job: why_it_ended(job) if "ended" in job else job["state"]),
    Column("HOSTS", _hosts),
    Column("CPUTIME", "cpu_time", SECONDS),
    *_USE,
    Column("COMMAND", _command),
]
_EVENTS = [
    Column("TIME", "time", TIME),
    Column("EVENT", "event"),
    HOST,
    Column("USER", "user"),
    Column("TEXT", lambda event: local_sentence(event["text"])),
]


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _as_one(jobs: list[Row]) -> Row:
    """The jobs of a batch, as one row."""
    running = [job for job in jobs if job["state"] == "running"]
    counts = Counter(job["state"] for job in jobs)
    summary = counts_in_words(counts)
    if progress := jobs[0].get("progress"):
        summary = progress_in_words(progress)
    waiting = (job for job in jobs if job["state"] == "waiting" or "away" in job)
    why = next((f" ({why_it_waits(job)})" for job in waiting), "")
    name = f" {jobs[0]['batch_name']}" if "batch_name" in jobs[0] else ""
    return {
        **{
            key: _total(job[key] for job in running or jobs)
            for key in ("cpus", "mem", "used_cpus", "used_mem")
        },
        "id": jobs[0]["batch"],
        "user": jobs[0]["user"],
        "state": "running" if running else "waiting",
        "elapsed": max(job["waited"] + (job["elapsed"] or 0) for job in jobs),
        "hostnames": [name for job in running for name in job["hostnames"]],
        "gpus": [],
        "use": {},
        "reason": None,
        "command": f"batch{name}: {summary}{why}",
    }


def arrange_ps(table: Table, jobs: list[Row], values: Values) -> Table:
    """A terminal shows a batch as one line."""
    groups: dict[str, list[Row]] = {}
    for job in jobs:
        groups.setdefault((values.get("terminal") and job["batch"]) or job["id"], []).append(job)
    rows = [
        its[0] if name == its[0]["id"] != its[0]["batch"] else _as_one(its)
        for name, its in groups.items()
    ]
    return table._replace(rows=rows)


def arrange_history(table: Table, rows: list[Row], values: Values) -> Table:
    if values.keys().isdisjoint(("since", "batch", "search", "limit")):
        table = table._replace(if_empty="this covers one day; --since looks further back")
    return table._replace(columns=_EVENTS, keys="HistoryEvent") if values.get("events") else table
