"""What opens over the panes: one host's details, a prompt, and the keys."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.suggester import SuggestFromList
from textual.widgets import Input, Static

from schedload._client.host import Host
from schedload._model.errors import UsageError
from schedload._model.fields import as_size, unit_of
from schedload._model.messages import Explanation
from schedload._model.sentences import LAST_DATE
from schedload._model.text import printable_lines
from schedload._model.units import format_duration, format_size
from schedload._rtop import cells
from schedload._rtop.cells import plain
from schedload._rtop.tracker import Row
from schedload._views.farm import app_name

# A longer value gets a line to itself, so that it does not widen every column.
_LONG_FIELD = 36

KEYS = """\
1 to 9, Tab      go to a pane
Up, Down, j, k   move; also PgUp, PgDn, Home, End
Enter            this host's fields and rating
s, Left, Right   sort by another column, or click its heading
r                reverse the order
/                find rows by host, user, job, command or comment
c                only hosts in these classes
m                only hosts that match, as in mem_free > 8*GB
p                only hosts in a pool, where there are pools
l                any listing of rschedule, such as ps or history
Esc              clear the filters
q                quit

In a load bar, cyan is load that is held but not yet measured.
IDLE marks a reserved host or a held GPU that nobody is using.
On a GPU, * marks a user who did not come through schedload."""


def _field(name: str, value: Any) -> Text:
    if size := as_size(name, value):
        value = size
    elif unit_of(name, value) == "time" and value < LAST_DATE:
        value = time.strftime("%Y-%m-%d %H:%M", time.localtime(value))
    elif name == "rating" and isinstance(value, float):
        value = round(value, 2)
    return Text.assemble(plain(name, "dim"), " ", plain(value))


def _fields(fields: Row) -> list[RenderableType]:
    texts = [_field(name, value) for name, value in fields.items()]
    short = [text for text in texts if len(text) <= _LONG_FIELD]
    grid = [Columns(short, padding=(0, 3), column_first=True)] if short else []
    return [*grid, *(text for text in texts if len(text) > _LONG_FIELD)]


def _rating(host: Host, explanation: Explanation) -> Iterator[RenderableType]:
    if winner := explanation["winner"]:
        yield Text(f"{winner['rating']:.2f}; lower is better, and it can be picked now", "green")
        yield from _fields(winner["terms"])
        return
    yield Text(f"{host.rating_text}; it cannot be picked now", "yellow")
    for miss in explanation["nearest"]:
        if miss["hostname"] == host.hostname:
            for fail in miss["fails"]:
                yield plain(f"needs {fail['condition']}, but {fail['actual']}")


def _hold(hold: Row) -> Text:
    age = format_duration(hold["age"])
    words = [*hold.get("jobs", ()), hold["user"], f"load {hold['load']:g} for {age}"]
    return plain("  ".join([*words, hold["comment"] or hold["command"] or hold["key"]]))


def _process(process: Row) -> Text:
    figures = f"{process['pid']:>7} {process['pctcpu']:5.0f}% {format_size(process['mem']):>6}  "
    return Text.assemble(figures, plain(process["user"]), "  ", cells.command(process, 0))


def _record(record: Row) -> Text:
    line = f"{app_name(record)}: {record['state']}, {record['ok']} ok"
    line += f", {record['failed']} failed"
    if record["allowance"]:
        line += f", allowed {record['allowance']} at once"
    return plain(line, "" if record["state"] == "good" else "red")


def _sections(details: Row) -> Iterator[RenderableType]:
    host = details["host"]
    sections: dict[str, list[RenderableType]] = {
        "Rating": list(_rating(host, details["explanation"])),
        "Holds": list(map(_hold, host.holds)),
        "Processes": list(map(_process, host.top_processes)),
        "Track records": list(map(_record, details["records"])),
        "Fields": _fields(dict(sorted(host.fields().items()))),
    }
    for heading, lines in sections.items():
        if lines:
            yield from (Text(heading, "bold cyan"), *lines, Text())


class Sheet(ModalScreen[None]):
    DEFAULT_CSS = """
    Sheet { align: center middle; }
    Sheet > VerticalScroll {
        width: 100%; max-width: 130; height: auto; max-height: 100%;
        border: round $primary; padding: 0 1; scrollbar-size-vertical: 1;
    }
    """
    BINDINGS = [Binding("escape,enter,q,question_mark", "dismiss")]

    def __init__(self, heading: str, text: str = "") -> None:
        super().__init__()
        self.heading = heading
        self._body = Static(Text(text))

    def compose(self) -> ComposeResult:
        with VerticalScroll() as frame:
            frame.border_title, frame.border_subtitle = plain(self.heading), "Esc closes"
            yield self._body


class ListingSheet(Sheet):
    DEFAULT_CSS = """
    ListingSheet > VerticalScroll { max-width: 100%; }
    ListingSheet Static { text-wrap: nowrap; text-overflow: ellipsis; }
    """

    def show(self, text: str) -> None:
        self._body.update(Text(text))


class HostSheet(Sheet):
    def show(self, details: Row) -> None:
        gone = Text("This host is not reporting.", "red")
        self._body.update(Group(*_sections(details)) if details["host"] else gone)


class Prompt(ModalScreen[None]):
    """Asks for a line until `accept` takes it without a UsageError."""

    DEFAULT_CSS = """
    Prompt { align: left bottom; background: transparent; }
    Prompt > Vertical { height: auto; border: round $primary; background: $surface; }
    Prompt Static { color: $text-error; }
    """
    BINDINGS = [Binding("escape", "dismiss")]

    def __init__(
        self, question: str, text: str, accept: Callable[[str], None], choices: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._question, self._accept = question, accept
        self._input = Input(
            text,
            placeholder=plain(" ".join(choices)).plain,
            suggester=SuggestFromList([one for one in choices if one.isprintable()]),
            compact=True,
        )
        self._problem = Static()
        self._problem.display = False

    def compose(self) -> ComposeResult:
        frame = Vertical(self._input, self._problem)
        frame.border_title = self._question
        yield frame

    def on_mount(self) -> None:
        self.set_focus(self._input)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self._accept(event.value)
        except UsageError as error:
            self._problem.update(Text(printable_lines(str(error))))
            self._problem.display = True
        else:
            self.dismiss()
