"""The listings of hosts, and of their processes, GPUs and reservations."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.host import cpus_slash
from schedload._model.errors import UsageError, suggestion
from schedload._model.fields import LABEL_FIELDS, Fields, as_size
from schedload._model.text import some_of
from schedload._model.units import as_number, format_size
from schedload._views.columns import (
    BYTES,
    DECIMAL,
    END,
    NUMBER,
    PERCENT,
    SECONDS,
    TIME,
    Column,
    Row,
    Table,
    Unit,
    format_time,
    named,
)
from schedload._views.listing import Values

# The fields that the columns of `hosts` need.
_SHOWN_FIELDS = (
    "cpus", "physical_cpus", "max_clock", "total_pctcpu", "adj_load", "rating_text", "reservable",
    "load_limit", "archname", "osname", "osvers", "reserved", "drained", "reserved_until",
    "drained_until",
)  # fmt: skip
_COMMAND_LENGTH, _MOST_RUNNING = 40, 5

HOST = Column("HOST", "hostname")


def closure_notes(host: Row) -> list[str]:
    """Since when a host is down, and why and until when it is drained or reserved."""
    notes = [f"down since {format_time(since)}"] if (since := host.get("down_since")) else []
    for kind in ("drained", "reserved"):
        if host.get(kind):
            until = host.get(f"{kind}_until")
            notes.append(f"{kind}: {host[kind]}" + (f" (until {END.show(until)})" if until else ""))
    return notes


def _limit_letters(host: Row) -> str:
    limit = host.get("load_limit")
    shown = "" if limit is None else "*" if limit > 9 else f"{limit:g}"
    return ("R" if host.get("reservable") else "") + shown


def _system(host: Row) -> str:
    system = "-".join(
        [str(host[name]) for name in ("archname", "osname", "osvers") if name in host]
    )
    return "  ".join([system or "-", *(note[0].upper() + note[1:] for note in closure_notes(host))])


def _while_up(field: str) -> Any:
    return lambda host: None if host.get("down") else host[field]


HOSTS = [
    HOST,
    Column("CPUs", cpus_slash, NUMBER),
    Column("FREQ", lambda host: host.get("max_clock") or None, Unit("MHz", "{:.0f}".format)),
    Column("TotCPU%", _while_up("total_pctcpu"), PERCENT),
    Column("LOAD", _while_up("adj_load"), DECIMAL),
    Column("RATE", "rating_text", NUMBER),
    Column("RL", _limit_letters),
    Column("ARCH/OS", _system),
]


def _sorted_by(rows: list[Fields], field: str) -> list[Fields]:
    """Numbers come before text, and hosts without the field come last either way."""
    name = field.removeprefix("-")

    def key(row: Fields) -> tuple[bool, object]:
        value = row[name] if name in LABEL_FIELDS else as_number(row[name])
        return isinstance(value, str), value

    having = sorted((row for row in rows if name in row), key=key, reverse=name != field)
    return having + [row for row in rows if name not in row]


async def fetch_hosts(
    api: ChooserApi,
    *,
    all: bool = False,
    fields: Sequence[str] = (),
    sort: str | None = None,
    columns_only: bool = False,
    **selection: Any,
) -> list[Fields]:
    """Without `fields`, each has every field, or those that its columns need."""
    names = [*fields, *([sort.removeprefix("-")] if sort else [])]
    wanted = names if fields else [*_SHOWN_FIELDS, *names] if columns_only else None
    rows = await api.host_fields(selection, wanted, with_down=all)
    for name in names:
        if rows and not any(name in row for row in rows):
            known = set[str]().union(*await api.host_fields({}))
            if name not in known:
                raise UsageError(f"no host has a field {name}{suggestion(name, known)}")
    return _sorted_by(rows, sort) if sort else rows


def arrange_hosts(table: Table, rows: list[Fields], values: Values) -> Table:
    names = list(dict.fromkeys(["hostname", *values.get("fields", ())]))
    if "fields" not in values:
        return table._replace(keys=names, cuts=not any(map(closure_notes, rows)))

    def column(name: str) -> Column:
        if not values.get("terminal"):
            return Column(name, name)
        return Column(name, lambda row: as_size(name, row.get(name)) or row.get(name))

    return table._replace(keys=names, columns=[HOST, *map(column, names[1:])])


def arrange_names(table: Table, names: list[str], values: Values) -> Table:
    rows = [{"hostname": name} for name in names]
    return table._replace(rows=rows, alone=" ".join(names))


def arrange_classes(table: Table, rows: list[Row], values: Values) -> Table:
    def column(name: str) -> Column:
        return Column(name, lambda row: "X" if name in row["classes"] else None)

    names = sorted({name for row in rows for name in row["classes"]})
    return table._replace(columns=[HOST, *map(column, names)])


def describe_process(row: Row) -> str:
    text = row.get("comment") or row["command"]
    return f"{text} (fixed load {row['fixed_load']:g})" if "fixed_load" in row else str(text)


_PID_AND_USER = Column("PID", "pid", NUMBER), Column("USER", "user")
_CPU = Column("RUNTM", "cpu_time", SECONDS), Column("CPU%", "pctcpu", PERCENT)
TOP = [
    HOST,
    *_PID_AND_USER,
    Column("NICE", "nice", NUMBER),
    Column("MEM", "mem", BYTES),
    Column("STATE", "state"),
    *_CPU,
    Column("COMMAND", lambda row: row.get("comment") or row["command"]),
]
LOADS = [
    HOST,
    Column("REQHOST", "req_host"),
    *_PID_AND_USER,
    Column("NIC", "nice", NUMBER),
    *_CPU,
    Column("COMMAND", describe_process),
]


def short_model(gpu: Row) -> str:
    """Without the maker's name."""
    return str(gpu["model"] or "").removeprefix("NVIDIA ").removeprefix("GeForce ")


def users_of_gpu(gpu: Row) -> tuple[list[str], list[str]]:
    """Its holders; and, marked with `*`, those who did not come through schedload."""
    holders = {hold["user"] for hold in gpu["holds"]}
    outsiders = {one["user"] or "?" for one in gpu["processes"] if one["outside"]}
    return sorted(holders), [f"{user}*" for user in sorted(outsiders)]


def _gpu_memory(gpu: Row) -> str | None:
    total = gpu["mem_total"]
    return f"{format_size(gpu['mem_free'])}/{format_size(total)}" if total else None


def _gpu_users(gpu: Row) -> str:
    users = ",".join(chain(*users_of_gpu(gpu))) if gpu["holds"] or gpu["processes"] else ""
    return f"{users or '-'} ({gpu['reason']})" if gpu["reason"] else users


GPUS = [
    HOST,
    Column("GPU", "index", NUMBER),
    Column("MODEL", short_model),
    Column("STATE", "state"),
    Column("UTIL", "util", Unit("%", "{:.0f}%".format)),
    Column("MEM_FREE", _gpu_memory, NUMBER),
    Column("IDLE", "idle", SECONDS),
    Column("USERS", _gpu_users),
]


def arrange_gpus(table: Table, rows: list[Row], values: Values) -> Table:
    has_outsiders = any(one["outside"] for row in rows for one in row["processes"])
    return table._replace(below=["", "* not through schedload"] * has_outsiders)


def still_running(booking: Row) -> str:
    def words(one: Row) -> str:
        what = f"process {one['pid']}" if one["pid"] else f"hold {one['key']}"
        what = f"job {' '.join(one['jobs'])}" if one["jobs"] else what
        text = one.get("comment") or one["command"]
        return f"{one['user']}'s {what}" + (f" ({text[:_COMMAND_LENGTH]})" if text else "")

    return some_of(list(map(words, booking["running"])), _MOST_RUNNING)


RESERVATIONS = [
    Column("ID", "id"),
    HOST,
    *named("user", "kind"),
    Column("FROM", lambda row: row["from"] or None, TIME),
    Column("UNTIL", "until", END),
    Column("COMMENT", "comment"),
    Column("STILL_RUNNING", still_running),
]
