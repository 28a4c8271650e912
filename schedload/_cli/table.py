"""Plain tables: no colour, and cut to a width only on a terminal."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from schedload._model.sentences import LAST_DATE
from schedload._model.text import printable
from schedload._model.units import format_size


def cell(value: object) -> str:
    """An empty cell is a dash, so that columns can be told apart by white space."""
    if value is None or value == "":
        return "-"
    return f"{value:.10g}" if isinstance(value, float) else printable(value)


def format_limit(limit: Mapping[str, float]) -> str:
    """An account's limits, as in `cpus=8,mem=1T`."""
    return ",".join(
        f"{kind}={format_size(most) if kind == 'mem' else most}" for kind, most in limit.items()
    )


def short_model(model: str | None) -> str:
    """A GPU's model, without the maker's name."""
    return (model or "").removeprefix("NVIDIA ").removeprefix("GeForce ")


def users_of_gpu(gpu: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Its holders; and, marked with `*`, those who did not come through schedload."""
    holders = {hold["user"] for hold in gpu["holds"]}
    outsiders = {one["user"] or "?" for one in gpu["processes"] if one["outside"]}
    return sorted(holders), [f"{user}*" for user in sorted(outsiders)]


def format_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(moment, LAST_DATE)))


def format_end(moment: float) -> str:
    """Rounded up, so that a booking can start at the time that is shown."""
    return format_time(math.ceil(min(moment, LAST_DATE)))


def closure_notes(host: Mapping[str, Any]) -> list[str]:
    """Since when a host is down, and why and until when it is drained or reserved."""
    notes = [f"down since {format_time(since)}"] if (since := host.get("down_since")) else []
    for kind in ("drained", "reserved"):
        if host.get(kind):
            until = host.get(f"{kind}_until")
            ending = f" (until {format_end(until)})" if until else ""
            notes.append(f"{kind}: {host[kind]}{ending}")
    return notes


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    right: Collection[str] = (),
    cuts: bool = True,
) -> None:
    """`right` names the columns that are aligned to the right. Without `cuts`, long lines wrap."""
    lines = [list(headings), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    limit = os.get_terminal_size().columns or None if cuts and sys.stdout.isatty() else None
    for line in lines:
        cells = (
            text.rjust(width) if heading in right else text.ljust(width)
            for heading, text, width in zip(headings, line, widths, strict=True)
        )
        print("  ".join(cells).rstrip()[:limit])
