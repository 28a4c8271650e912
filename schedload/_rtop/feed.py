"""The thread that asks the chooser for what is on the screen."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine, Hashable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import anyio

from schedload._client.api import ChooserApi
from schedload._rtop.selection import Selection
from schedload._rtop.tracker import FIELDS, Row, Tracker
from schedload._views.listing import Printout
from schedload._views.mirror import Mirror
from schedload._views.poller import Poller
from schedload._views.table import LISTINGS

# The most processes, holds or waiters that are fetched.
MOST_ROWS = 500
_TICK_SECONDS = 0.25


class Subscription(NamedTuple):
    selection: Selection
    panes: frozenset[str]
    # The host whose details are open, or the listing that is.
    host: str | None = None
    listing: str | None = None


class _Question(NamedTuple):
    topic: str
    # When this changes, the question is asked again at once.
    about: Hashable
    period: float
    ask: Callable[[], Coroutine[Any, Any, Any]]


class Feed:
    """Calls `deliver(topic, answer)` from its thread. The topic `error` carries an exception."""

    def __init__(
        self, api: ChooserApi, subscription: Subscription, deliver: Callable[[str, Any], object]
    ) -> None:
        self._api, self._subscription, self._deliver = api, subscription, deliver
        self._poller, self._tracker = Poller(), Tracker()
        self._mirrored: tuple[Selection, Mirror] | None = None
        # By topic, when the answer that was last delivered was fetched.
        self._delivered: dict[str, float] = {}
        self._wake = threading.Event()
        self._is_stopped = self._has_new_hosts = False
        # When the oldest question that is still unanswered was asked.
        self.asking_since: float | None = None
        # The seconds that a refresh of the hosts takes.
        self.cost = 0.0

    def start(self) -> None:
        # A daemon thread, so that quitting never waits for a chooser that does not answer.
        threading.Thread(target=anyio.run, args=[self._run], name="rtop feed", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def subscribe(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._wake.set()

    async def _run(self) -> None:
        while not self._is_stopped:
            self._wake.clear()
            try:
                for question in self._questions(self._subscription):
                    await self._ask(question)
            except Exception as error:
                self._deliver("error", error)
                self._poller.expire()
                self._wake.wait(1)
            self._wake.wait(_TICK_SECONDS)  # This loop has no other task.

    async def _ask(self, question: _Question) -> None:
        topic, about, period, ask = question
        self.asking_since = self.asking_since or monotonic()
        found = await self._poller.get((topic, about, period), ask, period)
        self.asking_since = None
        self.cost = found.cost if topic == "hosts" else self.cost
        if self._delivered.get(topic) != found.fetched_at and not self._is_stopped:
            self._delivered[topic] = found.fetched_at
            self._deliver(topic, found.value)

    def _questions(self, subscription: Subscription) -> Iterator[_Question]:
        selection, panes, host, listing = subscription
        api, chosen = self._api, selection.keywords()
        if host:
            yield _Question("host", host, 2, partial(self._host, host))
        elif listing:
            yield _Question(
                "listing", (listing, selection), 2, partial(self._text, listing, chosen)
            )
        else:  # A sheet that is opened again needs its answer again.
            self._delivered["host"] = self._delivered["listing"] = 0
        # Asked even while hidden: they decide whether their tabs show, and which hosts are marked.
        yield _Question("health", None, 2 if "health" in panes else 10, self._health)
        period = 2 if panes & {"shares", "pools"} else 60
        yield _Question("shares", None, period, partial(api.ask, "shares"))
        if "hosts" in panes:
            yield _Question("classes", None, 1 if self._has_new_hosts else 15, self._classes)
        yield _Question("hosts", selection, 1, partial(self._hosts, selection))
        limit = MOST_ROWS if "waiters" in panes else 1
        yield _Question("queue", limit, 1, partial(self._queue, limit))
        if "gpus" in panes:
            yield _Question("gpus", selection, 1, partial(LISTINGS["gpus"].get, api, **chosen))
        else:  # One row shows whether the farm has any GPU.
            yield _Question("gpus", None, 10, partial(api.rows, "gpus", {}, limit=1))
        period = 1 if "counters" in panes else 30
        yield _Question("counters", None, period, partial(LISTINGS["counters"].get, api))
        if "holds" in panes:
            yield _Question("holds", selection, 1, partial(self._holds, selection))
        if "processes" in panes:
            yield _Question("processes", selection, 3, partial(api.processes, chosen, MOST_ROWS))

    async def _hosts(self, selection: Selection) -> object:
        if not self._mirrored or self._mirrored[0] != selection:
            self._mirrored = selection, Mirror(selection.keywords(), FIELDS)
            self._tracker.start_over()
        mirror, known = self._mirrored[1], self._tracker.classes
        change = await mirror.refresh(self._api)
        if change.is_new_chooser:  # It may have other pools and accounts.
            self._poller.expire()
        self._has_new_hosts |= any(
            row["hostname"] not in known and not row.get("down") for row in change.rows.values()
        )
        return self._tracker.update(mirror.hosts, monotonic())

    async def _classes(self) -> list[str]:
        rows = await LISTINGS["classes"].get(self._api)
        self._tracker.classes = {row["hostname"]: " ".join(row["classes"]) for row in rows}
        self._has_new_hosts = False
        return sorted({name for row in rows for name in row["classes"]})

    async def _health(self) -> list[Row]:
        rows: list[Row] = (await self._api.ask("health", troubled=True))["rows"]
        self._tracker.note_troubles(rows)
        return rows

    async def _queue(self, limit: int) -> Row:
        """The farm's counts, and its waiters, which are on no host that could be selected."""
        answer = await self._api.listing("holds", {}, limit=limit)
        waiters = (row for row in answer["rows"] if row["state"] == "waiting")
        return {**answer, "rows": [{**row, "place": place} for place, row in enumerate(waiters, 1)]}

    async def _holds(self, selection: Selection) -> list[Row]:
        answer = await self._api.listing("holds", selection.keywords(), limit=MOST_ROWS)
        return [row for row in answer["rows"] if row["state"] == "held"]

    async def _host(self, name: str) -> Row:
        details: Row = {"name": name, "host": await self._api.find_host(name, with_down=True)}
        if details["host"]:
            details["explanation"] = await self._api.explain(host=name, favor_host=None)
            details["records"] = (await self._api.health(host=name))["records"]
        return details

    async def _text(self, name: str, selection: Row) -> tuple[str, str]:
        """As its command prints it, with as much of the selection as it takes."""
        listing = LISTINGS[name]
        given = selection | {"limit": MOST_ROWS}
        values = {key: given[key] for key in listing.keywords if key in given}
        text = await Printout(listing, self._api, values, "text").whole()
        return name, "\n".join(text.split("\n")[: 2 * MOST_ROWS])
