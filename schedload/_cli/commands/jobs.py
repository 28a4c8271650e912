"""The commands that list jobs, and cancel, wait for or read one by its id."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from schedload._cli.call import Call
from schedload._cli.table import format_time, print_table
from schedload._client.history import read_history
from schedload._client.local_times import local_sentence
from schedload._jobs import following
from schedload._model.errors import RUN_FAILED, UsageError
from schedload._model.messages import JobRow
from schedload._model.units import format_duration, format_size
from schedload._system.program import complain

_HOSTS_SHOWN = 3


def _hosts(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _HOSTS_SHOWN
    return ",".join(distinct[:_HOSTS_SHOWN]) + (f",+{more}" if more > 0 else "")


def _beside(used: str | None, asked: str | None) -> str | None:
    return f"{used or '-'}/{asked or '-'}" if used or asked else None


def _size(size: int | None) -> str | None:
    return format_size(size) if size else None


def _devices(row: Mapping[str, Any]) -> str:
    gpus = ",".join(str(gpu) for gpus in row["gpus"] for gpu in gpus)
    counters = (f"{name}={amount}" for name, amount in row["use"].items())
    return ",".join([*([f"gpu:{gpus}"] if gpus else []), *counters])


def _use_cells(rows: list[JobRow]) -> list[str | None]:
    cpus = [row["used_cpus"] for row in rows if row["used_cpus"] is not None]
    return [
        _beside(f"{sum(cpus):.1f}" if cpus else None, f"{sum(row['cpus'] for row in rows):g}"),
        _beside(*(_size(sum(row[key] or 0 for row in rows)) for key in ("used_mem", "mem"))),
    ]


def _command(row: Mapping[str, Any]) -> str:
    return "  # ".join(filter(None, [row["command"], row.get("comment")]))


def _why(row: JobRow) -> str:
    place = f"number {row['place']} in line: " if row["place"] else ""
    return f"{place}{row['reason']}"


def _job_line(row: JobRow) -> list[object]:
    is_running = row["elapsed"] is not None
    return [
        row["id"],
        row["user"],
        row["state"],
        format_duration(row["waited"] if row["elapsed"] is None else row["elapsed"]),
        _hosts(row["hostnames"]),
        *_use_cells([row]),
        _devices(row),
        _command(row) if is_running else f"({_why(row)}) {_command(row)}",
    ]


def _batch_line(rows: list[JobRow]) -> list[object]:
    running = [row for row in rows if row["state"] == "running"]
    counts = Counter(row["state"] for row in rows)
    summary = ", ".join(f"{count} {state}" for state, count in counts.items())
    in_line = next((f" ({_why(row)})" for row in rows if row["place"]), "")
    return [
        rows[0]["batch"],
        rows[0]["user"],
        "running" if running else "waiting",
        format_duration(max(row["waited"] + (row["elapsed"] or 0) for row in rows)),
        _hosts(name for row in running for name in row["hostnames"]),
        *_use_cells(running or rows),
        None,
        f"batch: {summary}{in_line}",
    ]


async def ps(call: Call) -> None:
    rows: list[Any] = await call.api.ps(user=call.values.get("user"), **call.selection())
    if call.print_rows(rows, "JobRow"):
        return
    folds = sys.stdout.isatty()
    groups: dict[str, list[JobRow]] = {}
    for row in rows:
        groups.setdefault((folds and row["batch"]) or row["id"], []).append(row)
    print_table(
        ["ID", "USER", "STATE", "TIME", "HOSTS", "CPUS", "MEM", "WITH", "COMMAND"],
        (
            _job_line(its[0]) if name == its[0]["id"] else _batch_line(its)
            for name, its in groups.items()
        ),
        right=("TIME", "CPUS", "MEM"),
    )


async def cancel(call: Call) -> None:
    from schedload._jobs.cancel import cancel
    from schedload._jobs.job import ssh_command

    ssh = ssh_command(call.api, call.values.get("ssh"))
    await cancel(call.api, call.argument, ssh, **call.given("grace", "signal"))


def logs(call: Call) -> None:
    from schedload._jobs.job import ssh_command
    from schedload._jobs.logs import print_logs
    from schedload._jobs.streams import writer

    ssh, follow = ssh_command(call.api, call.values.get("ssh")), bool(call.values.get("follow"))
    print_logs(call.api, call.argument, ssh, writer(1), follow=follow)


async def wait(call: Call) -> int:
    """Return the status of the first job that failed, or 0."""
    for name in call.argument:  # Check every id before waiting for any.
        await following.find(call.api, name)
    statuses: dict[str, int | None] = {}
    for name in call.argument:
        try:
            state = await following.final_state(call.api, name)
            assert state
            statuses[name] = state["status"]
            if why := following.why_cut_short(name, state):
                complain("rschedule", why)
        except following.NoStatus as error:
            complain("rschedule", error)
            statuses[name] = None
    call.print_json([{"id": name, "status": status} for name, status in statuses.items()])
    return next((RUN_FAILED if one is None else one for one in statuses.values() if one != 0), 0)


def _ended_line(row: dict[str, Any]) -> list[object]:
    elapsed, cpu_time = row["elapsed"], row["cpu_time"]
    used = f"{cpu_time / elapsed:.1f}" if elapsed and cpu_time is not None else None
    return [
        row["id"],
        row["user"],
        format_time(row["ended"]),
        *(None if span is None else format_duration(span) for span in (row["waited"], elapsed)),
        row["status"],
        f"cancelled by {row['cancelled_by']}" if row["cancelled_by"] else row["reason"],
        _hosts(row["hostnames"]),
        None if cpu_time is None else format_duration(cpu_time),
        _beside(used, f"{row['cpus']:g}"),
        _beside(_size(row["peak_mem"]), _size(row["mem"])),
        _devices(row),
        _command(row),
    ]


async def history_rows(call: Call) -> list[dict[str, Any]]:
    get = call.values.get
    if get("events") and get("app"):
        raise UsageError("--app means nothing with --events")
    filters = call.given("user", "host", "app", "events")
    return await read_history(call.api, get("since"), get("until"), **filters)


def history_columns(call: Call) -> str:
    return "HistoryEvent" if call.values.get("events") else "EndedJob"


async def history(call: Call) -> None:
    get, rows = call.values.get, await history_rows(call)
    if call.print_rows(rows, history_columns(call)):
        return
    if get("events"):
        cells = ("event", "hostname", "user")
        lines = (
            [format_time(row["time"]), *map(row.get, cells), local_sentence(row["text"])]
            for row in rows
        )
        print_table(["TIME", "EVENT", "HOST", "USER", "TEXT"], lines)
    else:
        headings = ["ID", "USER", "ENDED", "WAIT", "RUN", "STATUS", "WHY", "HOSTS"]
        headings += ["CPUTIME", "CPUS", "MEM", "WITH", "COMMAND"]
        print_table(headings, map(_ended_line, rows), right=[*headings[3:6], *headings[8:11]])
    if not rows and get("since") is None:
        complain("rschedule", "note: this covers one day; --since looks further back")
