"""The commands that show who has each GPU and each counter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from schedload._cli.call import Call
from schedload._cli.table import print_table, short_model, users_of_gpu
from schedload._model.text import printable
from schedload._model.units import format_duration, format_size


def _memory(gpu: Mapping[str, Any]) -> str | None:
    if gpu["mem_total"] is None:
        return None
    return f"{format_size(gpu['mem_free'])}/{format_size(gpu['mem_total'])}"


def _users(gpu: Mapping[str, Any]) -> str:
    holders, outsiders = users_of_gpu(gpu)
    users = ",".join(holders + outsiders)
    return f"{users or '-'} ({gpu['reason']})" if gpu["reason"] else users


async def gpus(call: Call) -> None:
    rows = await call.api.gpus(**call.selection())
    if call.print_rows(rows, "GpuRow"):
        return
    lines = (
        [
            row["hostname"],
            row["index"],
            short_model(row["model"]),
            row["state"],
            None if row["util"] is None else f"{row['util']:.0f}%",
            _memory(row),
            row["idle"] and format_duration(row["idle"]),
            _users(row),
        ]
        for row in rows
    )
    headings = ["HOST", "GPU", "MODEL", "STATE", "UTIL", "MEM_FREE", "IDLE", "USERS"]
    print_table(headings, lines, right=("GPU", "UTIL", "MEM_FREE", "IDLE"))
    if any(one["outside"] for row in rows for one in row["processes"]):
        print("\n* not through schedload")


async def counters(call: Call) -> None:
    rows = await call.api.counters()
    if call.print_rows(rows, "CounterRow"):
        return
    numbers = ("total", "used", "outside", "waiting")
    lines = (
        [
            row["name"],
            *map(row.get, numbers),
            ",".join(f"{user}={amount}" for user, amount in row["held"].items()),
        ]
        for row in rows
    )
    headings = ["NAME", *map(str.upper, numbers), "USERS"]
    print_table(headings, lines, right=headings[1:-1])
    if problems := [row for row in rows if row["problem"]]:
        print()
    for row in problems:
        print(printable(f"{row['name']} grants nothing new, as {row['problem']}"))
