"""A host as a program sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import msgpack

from schedload._model import keywords
from schedload._model.fields import LOAD_FIELDS, stands_in, with_false_words, without_nil

if TYPE_CHECKING:
    from schedload._model.messages import LayersRow


def cpus_slash(fields: Mapping[str, Any]) -> str:
    logical = fields["cpus"]
    physical = fields.get("physical_cpus", logical)
    return f"{logical:g}" if physical == logical else f"{physical:g}/{logical:g}"


class Host:
    """One host at the moment it was listed. Any field is an attribute, or `host["name"]`."""

    __slots__ = ("const", "stored", "dynamic", "holds", "_fields", "_processes")

    def __init__(self, row: LayersRow) -> None:
        self.const: dict[str, Any] = with_false_words(row["const"])
        self.stored: dict[str, Any] = with_false_words(without_nil(row["stored"]))
        self.dynamic: dict[str, Any] = with_false_words(row["dynamic"])
        self.holds: list[dict[str, Any]] = [dict(hold) for hold in row["holds"]]
        self._processes: bytes = row["processes"]
        self._fields = (
            dict.fromkeys(LOAD_FIELDS, 0) | self.const | self.stored | self.dynamic | row["derived"]
        )

    def __repr__(self) -> str:
        return f"<Host {self._fields['hostname']}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fields:
            raise AttributeError(f"this host has no field {name}")
        return self._fields[name]

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def get(self, name: str, default: Any = None) -> Any:
        return self._fields.get(name, default)

    def exists(self, name: str) -> bool:
        return name in self._fields

    def fields(self) -> dict[str, Any]:
        """Every field by name: dynamic over stored over const, and those the chooser works out."""
        return dict(self._fields)

    def classes_match(self, classes: str | Sequence[str] | Set[str] | None) -> bool:
        """Whether it is in any of these classes. With none given, it matches."""
        own, names = self._fields, keywords.SELECTION["classes"](classes or (), "classes")
        return not names or any(
            own.get(name, stands_in(own, name.removeprefix("class_"))) for name in names
        )

    def eval_match(self, match: str | Callable[[Host], object] | None) -> bool:
        """Whether an expression, or a function of a host, is true of it. None is true."""
        if match is None or callable(match):
            return match is None or bool(match(self))
        from schedload._expr.expression import compile_expression

        expression = compile_expression(keywords.SELECTION["match"](match, "match"))
        return bool(expression.evaluate_values(*map(self._fields.get, expression.names)))

    def host_match(
        self,
        *,
        classes: str | Sequence[str] | Set[str] | None = None,
        match: str | Callable[[Host], object] | None = None,
        allow_reserved: bool | None = None,
    ) -> bool:
        """Whether it passes these keywords of `Client.hosts`, going by its own fields."""
        if self.get("reserved") and allow_reserved is not None and not allow_reserved:
            return False
        return self.classes_match(classes) and self.eval_match(match)

    @property
    def cpus_slash(self) -> str:
        """`physical/logical` CPUs, or one number if they are the same."""
        return cpus_slash(self._fields)

    @property
    def top_processes(self) -> list[dict[str, Any]]:
        """Its busy, commented and fixed-load processes, busiest first."""
        processes = msgpack.unpackb(self._processes) if self._processes else []
        return sorted(processes, key=lambda process: -process["pctcpu"])
