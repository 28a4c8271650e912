"""Maps of maps, in which no inner map is empty."""

from typing import Any


def remove_from(maps: dict[Any, dict[Any, Any]], outer: object, inner: object) -> None:
    """Remove `maps[outer][inner]` if it is there, and `maps[outer]` if that leaves it empty."""
    if (found := maps.get(outer)) is not None:
        found.pop(inner, None)
        if not found:
            del maps[outer]
