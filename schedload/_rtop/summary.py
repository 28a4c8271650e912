"""The lines above the panes: the farm's totals, the tabs and the filters."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from rich.style import Style
from rich.text import Text

from schedload._model.text import counted
from schedload._model.units import format_size
from schedload._rtop import cells
from schedload._rtop.panes import PANES, pane_title
from schedload._rtop.tracker import Row, Totals


def _counts(totals: Totals, queue: Row) -> Text:
    counts = [Text(counted(totals.hosts, "host"), "bold")]
    for number, what, style in (
        (totals.reserved, f"reserved ({totals.idle} idle)" if totals.idle else "reserved", "blue"),
        (totals.drained, "drained", "yellow"),
        (totals.down, "down", "red"),
        (totals.slow, "slow", "red"),
        (totals.troubled, "failing", "red"),
    ):
        if number:
            counts.append(Text(f"{number} {what}", style))
    counts.append(Text(counted(queue["held"], "hold"), "cyan"))
    if queue["waiting"]:
        counts.append(Text(f"{queue['waiting']} waiting", "bold yellow"))
    return Text("  ").join(counts)


def totals_lines(totals: Totals, queue: Row, width: int) -> Text:
    bar_width = max(10, width // 4)
    used = totals.mem_total - totals.mem_free
    load = Text.assemble(
        ("Load ", "bold"),
        cells.bar(totals.load, totals.cpus, bar_width),
        f" {totals.load:.0f} of {totals.cpus:.0f} CPUs, {totals.free_cpus} free  ",
    )
    if (room := width - load.cell_len) > 0:
        load.append_text(cells.history(totals.history, room))
    memory = Text.assemble(
        ("Mem  ", "bold"),
        cells.bar(used, totals.mem_total, bar_width),
        f" {format_size(used)} of {format_size(totals.mem_total)}",
    )
    return Text("\n").join([_counts(totals, queue), load, memory])


def tabs(available: Collection[str], current: str, width: int) -> Text:
    """If they do not fit, all but the current one are cut short."""
    line, fits = Text(), sum(len(name) + 4 for name in available) <= width
    for number, name in enumerate(PANES, 1):
        if name in available:
            title = pane_title(name)[: None if fits or name == current else 4]
            look = Style(bold=True, reverse=True) if name == current else Style()
            click = Style(meta={"@click": f"app.pane('{name}')"})
            line.append(f" {number} {title} ", look + click)
    return line


def filters(parts: Mapping[str, str]) -> Text:
    return Text("  ").join(
        Text.assemble((f"{name}: ", "dim"), cells.plain(text, "yellow"))
        for name, text in parts.items()
        if text
    )
