"""Rounding with hysteresis, so that noise in a figure does not cause a report."""

from __future__ import annotations

# A figure must move this many steps, so that one which sits between two does not flip.
_HYSTERESIS = 0.75
# A load this near a whole number is rounded to it, or noise would cost a slot under `load_limit`.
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
