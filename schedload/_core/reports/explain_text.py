"""An explanation in words."""

from __future__ import annotations

from schedload._core.placement.match import show_value
from schedload._model.messages import Explanation, RatedHost
from schedload._model.text import counted, printable
from schedload._model.units import format_duration


def _rating_line(label: str, rated: RatedHost) -> str:
    terms = ", ".join(show_value(name, value) for name, value in rated["terms"].items())
    line = f"{label}: {rated['hostname']}, rating {rated['rating']:.4g} ({terms})"
    if "estimated_seconds" in rated:
        seconds = rated["estimated_seconds"]
        time = f"{seconds:.2g}s" if seconds < 10 else format_duration(seconds)
        line += f"; speed {rated['speed']:.2f}, estimated run time {time}"
    return line


def as_text(explanation: Explanation) -> str:
    lines = []
    if explanation["hosts"]:
        hosts = counted(explanation["hosts"], "host")
        lines.append(f"{explanation['remaining']:,} of {hosts} met every condition")
    lines += [f"  {one['text']}" for one in explanation["conditions"]]
    for miss in explanation["nearest"]:
        label = "nearest miss" if miss is explanation["nearest"][0] else "then"
        lines.append(f"{label}: {miss['hostname']}")
        lines += [f"  needs {fail['condition']}, but {fail['actual']}" for fail in miss["fails"]]
    for label, rated in ("winner", explanation["winner"]), ("runner-up", explanation["runner_up"]):
        lines += [_rating_line(label, rated)] if rated else []
    return "\n".join(printable(line) for line in lines + explanation["notes"])
