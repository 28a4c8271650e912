"""`usage`: the running totals of CPU time, or what was held and used between two times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from schedload._cli.call import Call
from schedload._cli.options import USAGE
from schedload._cli.table import format_time, print_table
from schedload._client.usage import read_usage
from schedload._model.units import GB, HOUR, format_duration

Row = dict[str, Any]

# For each resource, its heading and its unit.
_RESOURCES = {"cpu": ("CPU", 1), "mem": ("GB", GB), "gpu": ("GPU", 1), "licence": ("LIC", 1)}
_SUFFIXES = {"held": "HOURS", "used": "USED", "unused": "UNUSED", "total": "TOTAL"}


def _is_over_time(call: Call) -> bool:
    return any(call.values.get(name) is not None for name in USAGE)


async def usage_rows(call: Call) -> list[Any]:
    """Each is a `UsageSpan`; or with no options, a `UsageRow`."""
    if not _is_over_time(call):
        kinds, rows = ("user", "account", "host"), (await call.api.ask("usage"))["rows"]
        return sorted(rows, key=lambda row: (kinds.index(row["kind"]), -row["total"], row["name"]))
    return await read_usage(call.api, **call.given(*USAGE))


def usage_columns(call: Call) -> str:
    return "UsageSpan" if _is_over_time(call) else "UsageRow"


def _hours(key: str, unit: int) -> Callable[[Row], object]:
    return lambda row: None if row[key] is None else f"{row[key] / unit / HOUR:,.2f}"


def _mean_wait(row: Row) -> str | None:
    return format_duration(row["wait_total"] / row["grants"]) if row["grants"] else None


def _figures(rows: list[Row], *, with_totals: bool) -> dict[str, Callable[[Row], object]]:
    """By heading. A resource is shown only if any was held, or it has a total to show."""
    columns: dict[str, Callable[[Row], object]] = {}
    for resource, (heading, unit) in _RESOURCES.items():
        keys = {f"{resource}_{how}": suffix for how, suffix in _SUFFIXES.items()}
        if not with_totals:
            del keys[f"{resource}_total"]
        signs = keys.keys() & {f"{resource}_held", f"{resource}_total"}
        if not any(row[key] for row in rows for key in signs):
            continue
        for key, suffix in keys.items():
            if any(row[key] is not None for row in rows):
                columns[f"{heading}_{suffix}"] = _hours(key, unit)
    return columns | {
        "GRANTS": lambda row: row["grants"],
        "MEAN_WAIT": _mean_wait,
        "MAX_WAIT": lambda row: format_duration(row["wait_max"]) if row["grants"] else None,
    }


def _print_spans(rows: list[Row], call: Call) -> None:
    labels: dict[str, Callable[[Row], object]] = {}
    if "step" in call.values:
        labels["FROM"] = lambda row: format_time(row["from"])
    labels |= {"BY": lambda row: row["kind"], "NAME": lambda row: row["name"]}
    figures = _figures(rows, with_totals="by" in call.values)
    columns = labels | figures
    lines = ([cell(row) for cell in columns.values()] for row in rows)
    print_table(list(columns), lines, right=figures, cuts=False)


async def usage(call: Call) -> None:
    rows = await usage_rows(call)
    if call.print_rows(rows, usage_columns(call)):
        return
    if _is_over_time(call):
        _print_spans(rows, call)
        return
    lines = (
        [row["kind"], row["name"], f"{row['total'] / HOUR:.3f}", f"{row['recent'] / HOUR:.3f}"]
        for row in rows
    )
    print_table(["BY", "NAME", "CPU_HOURS", "RECENT"], lines, right=("CPU_HOURS", "RECENT"))
