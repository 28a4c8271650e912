"""A waiter's place in line, in words."""

from __future__ import annotations


def in_line(place: int | None, reason: str) -> str:
    if not place:
        return reason
    ending = (
        "th" if place % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    )
    return f"{'first' if place == 1 else f'{place:,}{ending}'} in line, {reason}"
