"""The commands that list hosts and holds."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from schedload._cli.call import Call
from schedload._cli.table import closure_notes, print_table
from schedload._client.host import cpus_slash
from schedload._model.errors import NoHostError, UsageError, suggestion
from schedload._model.fields import LABEL_FIELDS, Fields, as_size
from schedload._model.units import as_number, format_duration

_TABLE_FIELDS = (
    "cpus", "physical_cpus", "max_clock", "total_pctcpu", "adj_load", "rating_text", "reservable",
    "load_limit", "archname", "osname", "osvers", "reserved", "drained", "reserved_until",
    "drained_until",
)  # fmt: skip
# For each tool: its entry, and how an IPv6 address is written there. MPICH takes no such address.
_SLOT_FORMATS = {
    "parallel": ("{slots}/{host}", "{address}"),
    "distcc": ("{host}/{slots}", "[{address}]"),
    "mpi": ("{host} slots={slots}", "{address}"),
    "mpich": ("{host}:{slots}", "{hostname}"),
}


def _limit_letters(host: Fields) -> str:
    limit = host.get("load_limit")
    shown = "" if limit is None else "*" if limit > 9 else f"{limit:g}"
    return ("R" if host.get("reservable") else "") + shown


def _host_line(host: Fields) -> list[object]:
    system = "-".join(str(host[name]) for name in ("archname", "osname", "osvers") if name in host)
    notes = [note[0].upper() + note[1:] for note in closure_notes(host)]
    is_up = host["rating_text"] != "down"
    return [
        host["hostname"],
        cpus_slash(host),
        round(host["max_clock"]) if host.get("max_clock") else None,
        f"{host['total_pctcpu']:.1f}%" if is_up else None,
        f"{host['adj_load']:.2f}" if is_up else None,
        host["rating_text"],
        _limit_letters(host),
        "  ".join([system or "-", *notes]),
    ]


def _sorted_by(rows: list[Fields], field: str) -> list[Fields]:
    """Numbers come before text, and hosts without the field come last either way."""
    name = field.removeprefix("-")

    def key(row: Fields) -> tuple[bool, object]:
        value = row[name] if name in LABEL_FIELDS else as_number(row[name])
        return isinstance(value, str), value

    having = sorted((row for row in rows if name in row), key=key, reverse=name != field)
    return having + [row for row in rows if name not in row]


async def _check_known(call: Call, rows: list[Fields], names: list[str]) -> None:
    for name in names:
        if rows and not any(name in row for row in rows):
            known = {field for row in await call.api.host_fields({}) for field in row}
            if name not in known:
                raise UsageError(f"no host has a field {name}{suggestion(name, known)}")


async def host_rows(call: Call, by_default: Sequence[str] | None = None) -> list[Fields]:
    """Without --fields, each has the fields `by_default`, or else all."""
    get = call.values.get
    columns, order = get("fields", ()), get("sort")
    sorted_by = [order.removeprefix("-")] if order else []
    wanted = [*chosen, *sorted_by] if (chosen := columns or by_default) else None
    rows = await call.api.host_fields(call.selection(), wanted, with_down=bool(get("all")))
    await _check_known(call, rows, [*columns, *sorted_by])
    return _sorted_by(rows, order) if order else rows


def host_columns(call: Call) -> list[str]:
    return list(dict.fromkeys(["hostname", *call.values.get("fields", ())]))


async def hosts(call: Call) -> None:
    get = call.values.get
    columns = get("fields", ())
    rows = await host_rows(call, None if get("json") or get("csv") else _TABLE_FIELDS)
    if call.print_rows(rows, host_columns(call)):
        return
    if columns:
        columns = [name for name in columns if name != "hostname"]
        if sys.stdout.isatty():
            rows = [{name: as_size(name, its) or its for name, its in row.items()} for row in rows]
        lines = ([row["hostname"], *map(row.get, columns)] for row in rows)
        print_table(["HOST", *columns], lines)
    else:
        headings = ["HOST", "CPUs", "FREQ", "TotCPU%", "LOAD", "RATE", "RL", "ARCH/OS"]
        cuts = not any(map(closure_notes, rows))
        print_table(headings, map(_host_line, rows), right=headings[1:6], cuts=cuts)


def _print_names(call: Call, names: list[str]) -> None:
    if not call.print_rows(({"hostname": name} for name in names), ["hostname"], names):
        print(*names)


def _slot_entry(tool: str, row: Fields) -> str:
    entry, ipv6 = _SLOT_FORMATS[tool]
    host = row["address"] or row["hostname"]
    return entry.format(host=ipv6.format_map(row) if ":" in host else host, slots=row["slots"])


async def hostnames(call: Call) -> None:
    tool = call.values.get("format")
    if tool is None:
        _print_names(call, await call.api.hostnames(**call.selection()))
        return
    entries = [
        _slot_entry(tool, row)
        for row in await call.api.rows("slots", call.selection())
        if row["slots"] and not row["fake"]
    ]
    if not entries:  # Given an empty list, these tools would run everything on this machine.
        raise NoHostError("no real host has a free slot now")
    if not call.print_rows(({"entry": entry} for entry in entries), ["entry"], entries):
        print(*entries, sep=" " if tool == "distcc" else "\n")


async def idle_host_names(call: Call) -> None:
    _print_names(call, await call.api.idle_host_names(**call.selection()))


async def free_slots(call: Call) -> int:
    free = await call.api.jobs(**call.selection())
    at_least: int = max(free, call.values.get("min", 0))
    return min(at_least, call.values.get("max", at_least))


async def jobs(call: Call) -> None:
    free = await free_slots(call)
    if not call.print_rows([{"jobs": free}], ["jobs"], free):
        print(free)


async def classes(call: Call) -> None:
    rows = await call.api.host_classes(call.selection())
    if not call.print_rows(rows, "ClassesRow"):
        names = sorted({name for row in rows for name in row["classes"]})
        grid = (
            [row["hostname"], *("X" if name in row["classes"] else None for name in names)]
            for row in rows
        )
        print_table(["HOST", *names], grid)


async def holds(call: Call) -> None:
    rows = await call.api.holds(**call.selection())
    if call.print_rows(rows, "HoldRow"):
        return
    print_table(
        ["USER", "UHOST", "UPID", "PRI", "L", "S", "WAIT", "ON_HOST", "COMMENT", "KEY"],
        (
            [
                *map(row.get, ("user", "user_host", "user_pid", "priority", "load")),
                "A" if row["state"] == "held" else "P",
                format_duration(row["age"]),
                ",".join(dict.fromkeys(row["hostnames"])),
                row["comment"] or row["command"],
                row["key"],
            ]
            for row in rows
        ),
        right=("UPID", "PRI", "L", "WAIT"),
    )
