"""The listings of the farm as a whole: its state, its room, and its use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from schedload._client.api import ChooserApi
from schedload._client.local_times import local_sentence
from schedload._model.errors import UsageError
from schedload._model.text import counted
from schedload._model.units import GB, HOUR, format_duration, format_size
from schedload._views.columns import (
    BYTES,
    DECIMAL,
    FINE_SECONDS,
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
from schedload._views.hosts import HOST, closure_notes
from schedload._views.listing import Values

_EVENTS_SHOWN = 20
# With none of these, `capacity` tries a range of sizes.
_SIZES = {"cpus", "mem", "gpus", "gpu_mem", "gpu_model", "use", "hold_load", "bind"}
_APP_NAMES = {"*": "(starting jobs)", "-": "(no app)"}

STATUS = [
    HOST,
    *named("state", "version"),
    Column("AGE", "age", SECONDS),
    Column("SILENT", "silence", SECONDS),
    Column("NOTES", lambda row: "; ".join([*closure_notes(row), *row["problems"]])),
]


def arrange_status(table: Table, report: Row, values: Values) -> Table:
    chooser = report["chooser"]
    counts = ", ".join(counted(chooser[f"{noun}s"], noun) for noun in ("host", "hold", "waiter"))
    where = f"slchoosed {chooser['version']} on {chooser['hostname']} ({chooser['role']})"
    heading = f"{where}, up {format_duration(chooser['age'])}, store {chooser['store']}: {counts}"
    events = report["events"][-_EVENTS_SHOWN:]
    lines = (f"  {format_time(one['time'])} {local_sentence(one['text'])}" for one in events)
    return table._replace(
        rows=report["hosts"],
        above=[heading, *chooser["problems"], ""],
        below=["", "Recent events:", *lines],
        cuts=False,
    )


def check_bounds(values: Values) -> None:
    if values.get("min", 0) > values.get("max", values.get("min", 0)):
        raise UsageError("--min is above --max")


async def free_slots(api: ChooserApi, **values: Any) -> int:
    least, most = values.pop("min", 0), values.pop("max", None)
    free: int = max(await api.jobs(**values), least)
    return free if most is None else min(free, most)


def arrange_number(table: Table, jobs: int, values: Values) -> Table:
    return Table([{"jobs": jobs}], named("jobs", unit=NUMBER), ["jobs"], alone=str(jobs))


async def fetch_capacity(api: ChooserApi, *, verbose: bool = False, **request: Any) -> Any:
    """With no size, a row for each count of CPUs and then each memory, until none fits."""
    if request.keys() & _SIZES:
        found = (await api.consider("capacity", request))["capacity"]
        return found if verbose else found["jobs"]
    rows = []
    for sizes in (
        [{"cpus": 2**power, "mem": 0} for power in range(9)],
        [{"cpus": 1, "mem": 2**power * GB} for power in range(11)],
    ):
        counts = await api.capacities(request, sizes)
        rows += [size | {"jobs": jobs} for size, jobs in zip(sizes, counts, strict=False)]
    return rows


CAPACITY = [
    Column("CPUS", "cpus", NUMBER),
    Column("MEM", "mem", BYTES._replace(show=lambda size: format_size(size) if size else "")),
    Column("JOBS", "jobs", NUMBER),
]
_POOLS = [
    Column("POOL", "pool"),
    *named("jobs", "hosts", unit=NUMBER),
    Column("WITH_ROOM", "hosts_with_room", NUMBER),
    *named("free_cpus", "free_gpus", unit=NUMBER),
    Column("FREE_MEM", "free_mem", BYTES),
    Column("LARGEST", "largest_free_mem", BYTES),
]


def _why_no_more(found: Row, request: Values) -> Iterator[str]:
    pools, mem = found["pools"], request.get("mem")
    free = sum(row["free_mem"] for row in pools)
    if found["limited_by"] != "hosts":
        yield from ("", f"The hosts have more room, but {found['limited_by']} allows no more.")
    elif mem and free // mem > found["jobs"] * request.get("count", 1):
        largest = format_size(max(row["largest_free_mem"] for row in pools))
        hosts = counted(sum(row["hosts"] for row in pools), "host")
        yield ""
        yield (
            f"{format_size(free)} is free in all, but it is spread over {hosts}, and the largest"
            f" piece is {largest}."
        )
        yield f"Each job needs {format_size(mem)} on one host, with its CPUs."


def arrange_capacity(table: Table, found: Any, values: Values) -> Table:
    if not isinstance(found, dict):
        return table if isinstance(found, list) else arrange_number(table, found, values)
    fits = f"{counted(found['jobs'], 'job')} {'fits' if found['jobs'] == 1 else 'fit'} now"
    return Table(found["pools"], _POOLS, "PoolCapacity", [fits, ""], [*_why_no_more(found, values)])


COUNTERS = [
    Column("NAME", "name"),
    *named("total", "used", "outside", "waiting", unit=NUMBER),
    Column("USERS", lambda row: ",".join(f"{user}={held}" for user, held in row["held"].items())),
]


def arrange_counters(table: Table, rows: list[Row], values: Values) -> Table:
    lines = [
        f"{row['name']} grants nothing new, as {row['problem']}" for row in rows if row["problem"]
    ]
    return table._replace(below=lines and ["", *lines])


def _limits(account: Row) -> str:
    limits = account["limit"].items()
    return ",".join(f"{of}={format_size(most) if of == 'mem' else most}" for of, most in limits)


SHARES = [
    Column("ACCOUNT", "account"),
    *named("weight", "held", "deserved", "waiting", unit=NUMBER),
    Column("LIMIT", _limits),
    Column("PART", "part", PERCENT),
]


def app_name(record: Row) -> str:
    return _APP_NAMES.get(record["app"], str(record["app"]))


HEALTH = [
    HOST,
    Column("APP", app_name),
    Column("STATE", "state"),
    Column("ALLOWANCE", lambda row: row["allowance"] or "full", NUMBER),
    *named("running", "streak", "ok", "failed", "wrong", unit=NUMBER),
    Column("RUNTIME", "run_time", FINE_SECONDS),
    Column("TURNAROUND", "turnaround", FINE_SECONDS),
    Column("SPEED", "speed", DECIMAL),
]


def arrange_health(table: Table, report: Row, values: Values) -> Table:
    lines = [
        f"{row['app']}: host speed {row['speed_mean']:.2f}"
        f" (deviation {row['speed_deviation']:.2f}), job size {row['size_mean']:.3g}"
        f" (deviation {row['size_deviation']:.3g})"
        + ("; it fails on most hosts, so none is blamed" if row["failing_everywhere"] else "")
        for row in report["apps"]
    ]
    return table._replace(rows=report["records"], below=lines and ["", *lines])


def _hours(of: str, per: float = HOUR, form: str = ",.2f") -> Unit:
    return Unit(f"{of} hours", lambda amount: format(amount / per, form), per)


_WHO = Column("BY", "kind"), Column("NAME", "name")
USAGE = [
    *_WHO,
    Column("CPU_HOURS", "total", _hours("CPU", form=".3f")),
    Column("RECENT", "recent", _hours("CPU", form=".3f")),
]
_RESOURCES = {
    "cpu": ("CPU", _hours("CPU")),
    "mem": ("GB", _hours("GB", GB * HOUR)),
    "gpu": ("GPU", _hours("GPU")),
    "licence": ("LIC", _hours("licence")),
}
_WAITS = [
    Column("GRANTS", "grants", NUMBER),
    Column(
        "MEAN_WAIT",
        lambda row: row["wait_total"] / row["grants"] if row["grants"] else None,
        SECONDS,
    ),
    Column("MAX_WAIT", lambda row: row["wait_max"] if row["grants"] else None, SECONDS),
]
_OF_AN_APP = [
    *named("typical_mem", "largest_mem", unit=BYTES),
    Column("TYPICAL_RUN", "typical_elapsed", FINE_SECONDS),
    Column("LARGEST_RUN", "largest_elapsed", FINE_SECONDS),
]
_AMOUNTS = [
    Column(f"{heading}_{'HOURS' if how == 'held' else how.upper()}", f"{resource}_{how}", unit)
    for resource, (heading, unit) in _RESOURCES.items()
    for how in ("held", "used", "unused", "total")
]
# Keys that only the CSV has.
_UNSHOWN = [Column("", key, SECONDS) for key in ("covered", "wait_total", "wait_max")]


def arrange_usage(table: Table, rows: list[Row], values: Values) -> Table:
    """A resource is shown only if any was held, or it has a total to show."""
    if values.keys().isdisjoint(("since", "until", "by", "name", "step")):
        return table

    def is_shown(column: Column) -> bool:
        resource, _, how = str(column.source).partition("_")
        signs = (f"{resource}_held", f"{resource}_total")[: 2 if "by" in values else 1]
        has_any = any(row[key] for row in rows for key in signs)
        is_known = any(column.value(row) is not None for row in rows)
        return has_any and is_known and (how != "total" or "by" in values)

    is_of_apps = values.get("by") == "app" and "step" not in values
    columns = [Column("FROM", "from", TIME)] * ("step" in values)
    columns += [*_WHO, *filter(is_shown, _AMOUNTS), *_WAITS, *_OF_AN_APP * is_of_apps]
    keys = "AppSpan" if is_of_apps else "UsageSpan"
    return Table(rows, columns, keys, cuts=False, unshown=[*_AMOUNTS, *_UNSHOWN])
