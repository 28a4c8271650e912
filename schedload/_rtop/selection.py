"""Which hosts rtop shows. The chooser applies it."""

from __future__ import annotations

from typing import Any, NamedTuple

from schedload._expr.check import checked_tree
from schedload._model.fields import class_field


class Selection(NamedTuple):
    """Each part is as the user typed it; an empty one selects every host."""

    classes: str = ""
    match: str = ""
    pool: str = ""
    mine: str = ""

    def changed(self, part: str, text: str) -> Selection:
        """Raises UsageError for a bad class name or expression."""
        selection = self._replace(**{part: text.strip()})
        selection.keywords()
        if selection.match:
            checked_tree(selection.match)
        return selection

    def keywords(self) -> dict[str, Any]:
        classes = [class_field(name) for name in self.classes.replace(",", " ").split()]
        given = {"classes": classes, "match": self.match, "pool": self.pool, "mine": self.mine}
        return {name: value for name, value in given.items() if value}
