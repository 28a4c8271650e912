"""Printing a listing, and what the options that only its command takes do instead."""

from __future__ import annotations

import gc
import os
import shlex
import sys
from contextlib import closing
from typing import Any

from schedload._cli.call import Call
from schedload._model.errors import NoHostError, UsageError
from schedload._model.fields import parse_address
from schedload._model.text import printable
from schedload._system.program import complain
from schedload._views.columns import Row
from schedload._views.hosts import describe_process
from schedload._views.listing import Printout
from schedload._views.table import LISTINGS

# For each tool: its entry, and how an IPv6 address is written there. MPICH takes no such address.
_SLOT_FORMATS = {
    "parallel": ("{slots}/{host}", "{address}"),
    "distcc": ("{host}/{slots}", "[{address}]"),
    "mpi": ("{host} slots={slots}", "{address}"),
    "mpich": ("{host}:{slots}", "{hostname}"),
}


async def listing(call: Call) -> None:
    gc.set_threshold(200_000)  # Rows form no cycles, so looking through them frees nothing.
    one, get = LISTINGS[call.name], call.values.get
    values = call.selection(one.keywords) | ({"id": call.argument} if one.takes_id else {})
    form: Any = "json" if get("json") else "csv" if get("csv") else "text"
    width = os.get_terminal_size().columns if sys.stdout.isatty() else None
    with closing(Printout(one, call.api, values, form, width)) as printout:
        while not printout.is_done:
            sys.stdout.write(await printout.next())
    if printout.note:
        complain("rschedule", f"note: {printout.note}")


def _print_lines(call: Call, key: str, lines: list[str], between: str = "\n") -> None:
    if not call.print_rows([{key: line} for line in lines], [key], lines) and lines:
        print(*lines, sep=between)


def _slot_entry(tool: str, row: Row) -> str:
    entry, ipv6 = _SLOT_FORMATS[tool]
    host = row["address"] or row["hostname"]
    return entry.format(host=ipv6.format_map(row) if ":" in host else host, slots=row["slots"])


async def hostnames(call: Call) -> None:
    if not (tool := call.values.get("format")):
        return await listing(call)
    rows = await call.api.rows("slots", call.selection())
    entries = [_slot_entry(tool, row) for row in rows if row["slots"] and not row["fake"]]
    if not entries:  # Given an empty list, these tools would run everything on this machine.
        raise NoHostError("no real host has a free slot now")
    _print_lines(call, "entry", entries, " " if tool == "distcc" else "\n")


def _kill_line(row: Row, signal: str) -> str | None:
    """These lines get piped to a shell, so text from other users goes only after the `#`."""
    try:
        where = row["req_host"] if row.get("remote") else row["address"] or row["hostname"]
        words = ["ssh", parse_address(where, "host"), "kill", *([f"-{signal}"] if signal else [])]
    except UsageError:
        return None
    if row["pid"] <= 1:
        return None
    remark = printable(f"{row['user']} {describe_process(row)}")
    return f"{shlex.join(words)} {row['pid']} </dev/null  # {remark}"


async def loads(call: Call) -> None:
    if "kill" not in call.values:
        return await listing(call)
    lines = (
        _kill_line(row, call.values["kill"])
        for row in await LISTINGS["loads"].get(call.api, **call.selection())
    )
    _print_lines(call, "line", list(filter(None, lines)))


async def health(call: Call) -> None:
    if not call.values.get("reset"):
        return await listing(call)
    from schedload._client.changes import Changes

    await Changes(call.api).apply("health_reset", call.values["host"], **call.given("app"))
