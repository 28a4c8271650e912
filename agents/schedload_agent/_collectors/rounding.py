"""Rounding figures so that noise is not news."""

from __future__ import annotations

# A figure must move this many steps, so that one which sits between two does not flip.
_HYSTERESIS = 0.75
# Within this of a whole number of threads, the rest is noise. A `load_limit` needs whole room.
_WHOLE_LOAD_MARGIN = 0.15


def steady(old: float | None, new: float, step: float, *, fraction: float = 0) -> float:
    """`new` in whole steps, or `old` if that is within a step or within `fraction` of it."""
    if old is not None and abs(new - old) < max(_HYSTERESIS * step, fraction * old):
        return old
    return round(round(new / step) * step, 2)


def steady_load(old: float | None, new: float) -> float:
    if abs(new - round(new)) <= _WHOLE_LOAD_MARGIN:
        return round(new)
    return steady(old, new, 0.1)
