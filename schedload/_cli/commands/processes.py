"""The commands that list processes."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from schedload._cli.call import Call
from schedload._cli.table import print_table
from schedload._model.errors import UsageError
from schedload._model.fields import parse_address
from schedload._model.text import printable
from schedload._model.units import format_duration, format_size

if TYPE_CHECKING:
    from schedload._model.messages import ProcessRow


BUSY_PCTCPU = 3


async def process_rows(call: Call) -> list[ProcessRow]:
    rows = await call.api.processes(call.selection())
    return sorted(rows, key=lambda row: (row["hostname"].lower(), -row["pctcpu"], row["pid"]))


def _cpu_cells(row: ProcessRow) -> list[str]:
    return [format_duration(row["cpu_time"]), f"{row['pctcpu']:.1f}%"]


async def top_rows(call: Call) -> list[ProcessRow]:
    order = call.values.get("sort", "").removeprefix("-")
    if order == "mem":
        rows = await call.api.rows("processes", call.selection(), large=True)
        return sorted(rows, key=lambda row: -row["mem"])
    rows = [row for row in await process_rows(call) if row["pctcpu"] >= BUSY_PCTCPU]
    return sorted(rows, key=lambda row: -row["pctcpu"]) if order == "cpu" else rows


async def top(call: Call) -> None:
    rows = await top_rows(call)
    if call.print_rows(rows, "ProcessRow"):
        return
    print_table(
        ["HOST", "PID", "USER", "NICE", "MEM", "STATE", "RUNTM", "CPU%", "COMMAND"],
        (
            [
                *map(row.get, ("hostname", "pid", "user", "nice")),
                format_size(row["mem"]),
                row["state"],
                *_cpu_cells(row),
                row.get("comment") or row["command"],
            ]
            for row in rows
        ),
        right=("PID", "NICE", "MEM", "RUNTM", "CPU%"),
    )


def _description(row: ProcessRow) -> str:
    text = row.get("comment") or row["command"]
    return f"{text} (fixed load {row['fixed_load']:g})" if "fixed_load" in row else text


def _kill_line(row: ProcessRow, signal: str) -> str | None:
    """These lines get piped to a shell, so text from other users goes only after the `#`."""
    try:
        where = row["req_host"] if row.get("remote") else row["address"] or row["hostname"]
        words = ["ssh", parse_address(where, "host"), "kill", *([f"-{signal}"] if signal else [])]
    except UsageError:
        return None
    if row["pid"] <= 1:
        return None
    remark = printable(f"{row['user']} {_description(row)}")
    return f"{shlex.join(words)} {row['pid']} </dev/null  # {remark}"


async def loads(call: Call) -> None:
    rows = await process_rows(call)
    if "kill" in call.values:
        lines = [line for row in rows if (line := _kill_line(row, call.values["kill"]))]
        if not call.print_rows(({"line": line} for line in lines), ["line"], lines):
            for line in lines:
                print(line)
    elif not call.print_rows(rows, "ProcessRow"):
        print_table(
            ["HOST", "REQHOST", "PID", "USER", "NIC", "RUNTM", "CPU%", "COMMAND"],
            (
                [
                    *map(row.get, ("hostname", "req_host", "pid", "user", "nice")),
                    *_cpu_cells(row),
                    _description(row),
                ]
                for row in rows
            ),
            right=("PID", "NIC", "RUNTM", "CPU%"),
        )
