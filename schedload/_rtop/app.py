"""The screen: which panes are shown, the keys, and where each answer goes."""

from __future__ import annotations

from time import monotonic
from typing import Any

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.message import Message
from textual.widgets import Footer, Static

from schedload._client.api import ChooserApi
from schedload._model.addresses import format_address
from schedload._model.errors import Error, UsageError
from schedload._model.text import printable
from schedload._model.units import format_duration
from schedload._rtop import summary
from schedload._rtop.cells import plain
from schedload._rtop.feed import MOST_ROWS, Feed, Subscription
from schedload._rtop.listing import Listing
from schedload._rtop.panes import PANES, pool_tree
from schedload._rtop.screens import KEYS, HostSheet, ListingSheet, Prompt, Sheet
from schedload._rtop.selection import Selection
from schedload._rtop.tracker import Row, Totals
from schedload._views.table import LISTINGS

# From this size up, processes, holds and waiters are shown below the hosts.
_OVERVIEW_WIDTH, _OVERVIEW_HEIGHT = 140, 40
_OVERVIEW = frozenset({"hosts", "processes", "holds", "waiters"})
# The panes that show only the selected hosts.
_SELECTED = ("hosts", "processes", "holds", "gpus")
# In a narrower terminal the tabs leave no room for the chooser's address.
_ADDRESS_WIDTH = 100
_LATE_SECONDS = 3
_SHEETS = HostSheet, ListingSheet
_QUESTIONS = {
    "find": "Find a host, user, job, command or comment",
    "classes": "Classes, any of which will do",
    "match": "Expression, such as cpus >= 16 and mem_free > 8*GB",
    "pool": "Pool",
}


class FeedAnswer(Message):
    def __init__(self, topic: str, answer: Any) -> None:
        super().__init__()
        self.topic, self.answer = topic, answer


class Rtop(App[None]):
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    Screen { layout: vertical; }
    #totals, #tabs, #chooser, #filters, #problem { text-wrap: nowrap; text-overflow: ellipsis; }
    #totals { height: 3; }
    #bar { height: 1; }
    #tabs { width: auto; link-style: none; }
    #chooser { width: 1fr; text-align: right; color: $text-muted; }
    #problem { background: $error; text-style: bold; }
    #panes { layout: vertical; height: 1fr; }
    #panes.overview { layout: grid; grid-size: 2 3; grid-rows: 3fr 1fr 1fr; grid-gutter: 0 2; }
    .overview #hosts { column-span: 2; }
    .overview #processes { row-span: 2; }
    .overview #processes, .overview #holds, .overview #waiters {
        border-top: solid $panel; border-title-color: $text-muted;
    }
    """
    # With priority a key takes effect before the next is read, so quick typing lands in a prompt.
    BINDINGS = [
        Binding(keys, action, label, show=bool(label), priority=True)
        for keys, action, label in (
            *((str(number), f"pane('{name}')", "") for number, name in enumerate(PANES, 1)),
            ("tab", "step(1)", ""),
            ("shift+tab", "step(-1)", ""),
            ("slash", "ask('find')", "Find"),
            ("c", "ask('classes')", "Class"),
            ("m", "ask('match')", "Match"),
            ("p", "ask('pool')", "Pool"),
            ("l", "listing", "List"),
            ("escape", "clear", ""),
            ("question_mark", "keys", "Keys"),
            ("q", "leave", "Quit"),
            ("ctrl+c", "quit", ""),
        )
    ]

    def __init__(self, api: ChooserApi, selection: Selection, *, show_costs: bool = False) -> None:
        super().__init__()
        self._api, self._selection, self._show_costs = api, selection, show_costs
        self._find = ""
        self._pane = "hosts"
        self._available = {name for name, pane in PANES.items() if not pane.optional}
        self._choices: dict[str, list[str]] = {"classes": [], "pool": []}
        self._totals = Totals()
        self._queue: Row = {"held": 0, "waiting": 0, "rows": []}
        self._error: Error | None = None
        self._updated_at = monotonic()
        self._sheet: HostSheet | ListingSheet | None = None
        self._listings = {name: Listing(name) for name in PANES}
        self._panes = Horizontal(*self._listings.values(), id="panes")
        self._lines = {
            name: Static(id=name) for name in ("totals", "tabs", "chooser", "filters", "problem")
        }
        self._last_warning = ""
        self._api.warn = self._warn
        self._feed = Feed(
            self._api,
            Subscription(selection, frozenset({"hosts"})),
            lambda topic, answer: self.post_message(FeedAnswer(topic, answer)),
        )

    def compose(self) -> ComposeResult:
        lines = self._lines
        yield lines["totals"]
        yield Horizontal(lines["tabs"], lines["chooser"], id="bar")
        yield from (lines["filters"], lines["problem"], self._panes, Footer(compact=True))

    def on_mount(self) -> None:
        self._filter()
        self._listings["hosts"].focus()
        self._feed.start()
        self.set_interval(1, self._draw_status)

    def on_unmount(self) -> None:
        self._feed.stop()

    def on_resize(self) -> None:
        self.call_after_refresh(self._arrange)

    # Drawing

    def _arrange(self) -> None:
        """Show the panes that belong on the screen, and ask for those alone."""
        is_large = self.size.width >= _OVERVIEW_WIDTH and self.size.height >= _OVERVIEW_HEIGHT
        shown = _OVERVIEW if is_large and self._pane == "hosts" else frozenset({self._pane})
        self._panes.set_class(shown == _OVERVIEW, "overview")
        for name, listing in self._listings.items():
            listing.display = name in shown
        sheet = self._sheet
        about = (sheet.heading if isinstance(sheet, kind) else None for kind in _SHEETS)
        self._feed.subscribe(Subscription(self._selection, shown, *about))
        self._draw("tabs", summary.tabs(self._available, self._pane, self.size.width))
        self._draw_totals()
        self._draw_status()

    def _draw(self, name: str, text: Text) -> None:
        line = self._lines[name]
        if text != line.content:
            line.update(text, layout=name == "tabs" or not line.display)
        line.display = bool(text)

    def _draw_totals(self) -> None:
        self._draw("totals", summary.totals_lines(self._totals, self._queue, self.size.width))

    def _draw_status(self) -> None:
        now, problem = monotonic(), None
        if self._error or now - (self._feed.asking_since or now) >= _LATE_SECONDS:
            reason = self._error or "waiting for the chooser"
            problem = f" Not updated for {format_duration(now - self._updated_at)}: {reason}"
        self._draw("problem", plain(problem))

        where = self._api.choosers.current
        remarks = [format_address(where)] if where and self.size.width >= _ADDRESS_WIDTH else []
        if self._pane in ("processes", "holds", "waiters"):
            is_cut = self._listings[self._pane].fetched >= MOST_ROWS
            remarks = [f"first {MOST_ROWS}"] if is_cut else remarks
        if self._show_costs:
            remarks.append(f"{1000 * self._feed.cost:.0f} ms")
        self._draw("chooser", plain("  ".join(remarks)))

    # Answers

    def _warn(self, text: str) -> None:
        """The feed's thread calls this, for each question."""
        if text != self._last_warning:
            self._last_warning = text
            self.notify(printable(text), severity="warning", timeout=15, markup=False)

    def on_feed_answer(self, message: FeedAnswer) -> None:
        topic, answer = message.topic, message.answer
        if topic == "error" and not isinstance(answer, Error):
            raise answer
        if topic == "error":
            self._error = answer
        elif topic == "hosts":
            self._error, self._updated_at = None, monotonic()
            rows, self._totals = answer
            self._show("hosts", rows)
            self._draw_totals()
        elif topic == "queue":
            self._queue = answer
            self._show("waiters", answer["rows"])
            self._draw_totals()
        elif topic == "shares":
            self._choices["pool"] = [row["pool"] for row in answer["pools"]]
            self._show("pools", pool_tree(answer["pools"]))
            self._show("shares", answer["accounts"] if answer["configured"] else [])
        elif topic == "classes":
            self._choices["classes"] = answer
        elif topic == "host" and isinstance(self._sheet, HostSheet):
            if self._sheet.heading == answer["name"]:
                self._sheet.show(answer)
        elif topic == "listing" and isinstance(self._sheet, ListingSheet):
            if self._sheet.heading == answer[0]:
                self._sheet.show(answer[1])
        elif topic in PANES:
            self._show(topic, answer)
        self._draw_status()

    def _show(self, name: str, rows: list[Row]) -> None:
        self._listings[name].show(rows)
        is_filtered = name == self._pane and name in _SELECTED and any(self._selection)
        if PANES[name].optional and bool(rows or is_filtered) != (name in self._available):
            self._available ^= {name}
            if self._pane not in self._available:
                self.action_pane("hosts")
            self._arrange()
            self.refresh_bindings()

    # Keys

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if len(self.screen_stack) > 1:
            return action == "quit"
        return (action, parameters) != ("ask", ("pool",)) or "pools" in self._available

    def action_pane(self, name: str) -> None:
        if name in self._available:
            self._pane = name
            self._arrange()
            self.set_focus(self._listings[name])

    def action_step(self, step: int) -> None:
        names = [name for name in PANES if name in self._available]
        self.action_pane(names[(names.index(self._pane) + step) % len(names)])

    def action_leave(self) -> None:
        """Quit. Textual's own `quit` action would also fire when q is typed in a prompt."""
        self.exit()

    def action_keys(self) -> None:
        self.push_screen(Sheet("Keys", KEYS))

    async def action_ask(self, part: str) -> None:
        def accept(text: str) -> None:
            text = text.strip()
            if part == "find":
                self._find = text
            elif part == "pool" and text and text not in self._choices["pool"]:
                known = ", ".join(self._choices["pool"])
                raise UsageError(f"unknown pool {text}; the pools are {known}")
            else:
                self._selection = self._selection.changed(part, text)
            self._filter()

        text = self._find if part == "find" else getattr(self._selection, part)
        await self.push_screen(Prompt(_QUESTIONS[part], text, accept, self._choices.get(part, ())))

    def action_clear(self) -> None:
        self._find, self._selection = "", Selection()
        self._filter()

    def _filter(self) -> None:
        for name, listing in self._listings.items():
            is_selected = any(self._selection) and name in _SELECTED
            listing.narrow(self._find, is_selected=is_selected)
        self._draw("filters", summary.filters(self._selection._asdict() | {"find": self._find}))
        self._arrange()

    def _open(self, sheet: HostSheet | ListingSheet) -> None:
        def closed(_: None) -> None:
            self._sheet = None
            self._arrange()

        self._sheet = sheet
        self.push_screen(sheet, closed)
        self._arrange()

    def on_listing_host_chosen(self, chosen: Listing.HostChosen) -> None:
        self._open(HostSheet(chosen.hostname))

    async def action_listing(self) -> None:
        names = [name for name, listing in LISTINGS.items() if not listing.takes_id]

        def accept(text: str) -> None:
            if text.strip() not in names:
                raise UsageError(f"the listings are {', '.join(names)}")
            self.call_later(self._open, ListingSheet(text.strip()))

        await self.push_screen(Prompt("Listing", "", accept, names))
