"""Reading options: of a command line, a line of a job file, or a query."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from schedload._model.errors import UsageError, suggestion
from schedload._model.keywords import Parser
from schedload._model.units import parse_switch, shortened


class Option:
    """With no `metavar` it is a switch, and `--no-NAME` turns it off.

    Its value is found under `keyword`, or else its own name. If it `repeats`, that is one list.
    """

    def __init__(
        self,
        metavar: str | None,
        parse: Parser | None,
        help: str,
        *,
        keyword: str | None = None,
        repeats: bool = False,
    ) -> None:
        self.metavar = metavar
        self.parse = parse
        self.help = help
        self.keyword = keyword
        self.repeats = repeats


def flag(name: str) -> str:
    return ("-" if len(name) == 1 else "--") + name.replace("_", "-")


def spelling(typed: str) -> str:
    """What all the ways to type an option share. A single letter keeps its case."""
    name = typed.replace("-", "").replace("_", "")
    return name.lower() if len(name.removeprefix("no")) > 1 else name


def opposite(typed: str) -> str:
    """The spelling of the switch that this one turns off."""
    name = spelling(typed)
    return name[2:] if name.startswith("no") else "no" + name


def unknown_option(typed: str, known: Iterable[str], advice: str = "") -> UsageError:
    return UsageError(f"unknown option {shortened(typed)}{suggestion(typed, known) or advice}")


class Reader:
    """Gathers `values`, by keyword. `shown` writes an option's name for a message."""

    def __init__(
        self,
        options: Mapping[str, Option],
        aliases: Mapping[str, str] | None = None,
        shown: Callable[[str], str] = flag,
    ) -> None:
        self.values: dict[str, Any] = {}
        self.options: dict[str, Option] = {}
        self._names = {spelling(alias): name for alias, name in (aliases or {}).items()}
        self._shown = shown
        self.add(options)

    def add(self, options: Mapping[str, Option]) -> None:
        """Each goes by its name, and by its keyword. One that is known already stays as it is."""
        self.options = {**options, **self.options}
        for name, option in self.options.items():
            self._names[spelling(name)] = self._names[spelling(option.keyword or name)] = name

    def find(self, typed: str) -> tuple[str, bool] | None:
        """The option's name, and False if it is a switch that is turned off."""
        if (name := self._names.get(spelling(typed), "")) in self.options:
            return name, True
        name = self._names.get(opposite(typed), "")
        is_switch = name in self.options and not self.options[name].metavar
        return (name, False) if is_switch and spelling(typed).startswith("no") else None

    def read(self, typed: str, text: str | None, advice: str = "") -> str:
        """Take an option and its text, if it has any, and return its name.

        `advice` is for an unknown option that is like no known one.
        """
        if not (found := self.find(typed)):
            raise unknown_option(typed, map(self._shown, self.options), advice)
        name, is_on = found
        option, what = self.options[name], self._shown(name)
        if not option.metavar:
            self.put(name, is_on == (text is None or parse_switch(text, what)))
        elif text is None:
            raise UsageError(f"{what} needs a value: {what} {option.metavar}")
        else:
            self.put(name, option.parse(text, what) if option.parse else text)
        return name

    def read_word(
        self, word: str, next_word: Callable[[], str | None], advice: str = ""
    ) -> tuple[str, str | None]:
        """Take `--name=text`, or `--name` and perhaps the next word. Return the name and text."""
        typed, equals, after = word.partition("=")
        found = self.find(typed)
        needs_text = found and self.options[found[0]].metavar
        text = after if equals else next_word() if needs_text else None
        return self.read(typed, text, advice), text

    def put(self, name: str, value: Any) -> None:
        option = self.options[name]
        keyword = option.keyword or name
        if option.repeats:
            self.values.setdefault(keyword, []).extend(value if type(value) is list else [value])
        elif self.values.setdefault(keyword, value) != value:
            raise UsageError(f"{self._shown(name)} is given twice, with different values")
