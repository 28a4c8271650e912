"""The thread that asks the chooser for what is on the screen."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Hashable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._model.messages import HealthRow, HoldRow
from schedload._rtop.selection import Selection
from schedload._rtop.tracker import FIELDS, Row, Tracker

# The most processes, holds or waiters that are fetched.
MOST_ROWS = 500
# A question is not asked again for this many times as long as its answer took, so that a large
# farm slows rtop down, and rtop does not slow the chooser down.
_REST_FACTOR = 10
_TICK_SECONDS = 0.25
_RETRY_SECONDS = 1


class Subscription(NamedTuple):
    selection: Selection
    panes: frozenset[str]
    # The host whose details are open.
    host: str | None = None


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
        self._api = api
        self._subscription = subscription
        self._deliver = deliver
        self._tracker = Tracker()
        self._tracked = subscription.selection
        self._answered: dict[str, tuple[Hashable, float]] = {}
        self._wake = threading.Event()
        self._is_stopped = False
        self._costs: dict[str, deque[float]] = defaultdict(lambda: deque([0], maxlen=2))
        self._has_new_hosts = False
        # When the oldest question that is still unanswered was asked.
        self.asking_since: float | None = None

    def start(self) -> None:
        # A daemon thread, so that quitting never waits for a chooser that does not answer.
        threading.Thread(target=self._run, name="rtop feed", daemon=True).start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def subscribe(self, subscription: Subscription) -> None:
        self._subscription = subscription
        self._wake.set()

    def cost(self, topic: str) -> float:
        """The quicker of the last two answers, so that one delayed by a restart is ignored."""
        return min(self._costs[topic])

    def _run(self) -> None:
        while not self._is_stopped:
            self._wake.clear()
            pause: float = _TICK_SECONDS
            try:
                self._ask_what_is_due(self._subscription)
            except Exception as error:
                self._deliver("error", error)
                self._answered.clear()
                pause = _RETRY_SECONDS
            self._wake.wait(pause)

    def _ask_what_is_due(self, subscription: Subscription) -> None:
        for topic, about, period, ask in self._questions(subscription):
            was_about, answered_at = self._answered.get(topic, (object(), 0))
            rest = max(period, _REST_FACTOR * self.cost(topic))
            began = monotonic()
            if self._is_stopped or (about == was_about and began < answered_at + rest):
                continue
            self.asking_since = self.asking_since or began
            answer = block(ask())
            self.asking_since = None
            self._costs[topic].append(monotonic() - began)
            self._answered[topic] = about, monotonic()
            self._deliver(topic, answer)

    def _questions(self, subscription: Subscription) -> Iterator[_Question]:
        selection, panes, host = subscription
        api, chosen = self._api, selection.keywords()
        if host:
            yield _Question("host", host, 2, partial(self._host, host))
        else:
            self._answered.pop("host", None)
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
            yield _Question("gpus", selection, 1, partial(api.rows, "gpus", chosen))
        else:  # One row shows whether the farm has any GPU.
            yield _Question("gpus", None, 10, partial(api.rows, "gpus", {}, limit=1))
        period = 1 if "counters" in panes else 30
        yield _Question("counters", period, period, api.counters)
        if "holds" in panes:
            yield _Question("holds", selection, 1, partial(self._holds, selection))
        if "processes" in panes:
            yield _Question("processes", selection, 3, partial(api.processes, chosen, MOST_ROWS))

    async def _hosts(self, selection: Selection) -> object:
        if selection != self._tracked:
            self._tracked = selection
            self._tracker.start_over()
        before = self._tracker.position
        answer = await self._api.host_changes(selection.keywords(), FIELDS, before)
        if before and before[0] != answer["epoch"]:
            self._answered.clear()  # A new chooser may have other pools and accounts.
        known = self._tracker.classes
        self._has_new_hosts |= any(
            row["hostname"] not in known and not row.get("down") for row in answer["rows"]
        )
        return self._tracker.update(answer, monotonic())

    async def _classes(self) -> list[str]:
        rows = await self._api.host_classes({})
        self._tracker.classes = {row["hostname"]: " ".join(row["classes"]) for row in rows}
        self._has_new_hosts = False
        return sorted({name for row in rows for name in row["classes"]})

    async def _health(self) -> list[HealthRow]:
        rows = (await self._api.health(troubled=True))["rows"]
        self._tracker.note_troubles(rows)
        return rows

    async def _queue(self, limit: int) -> Row:
        """The farm's counts, and its waiters, which are on no host that could be selected."""
        answer = await self._api.listing("holds", {}, limit=limit)
        waiters = (row for row in answer["rows"] if row["state"] == "waiting")
        return {**answer, "rows": [{**row, "place": place} for place, row in enumerate(waiters, 1)]}

    async def _holds(self, selection: Selection) -> list[HoldRow]:
        answer = await self._api.listing("holds", selection.keywords(), limit=MOST_ROWS)
        return [row for row in answer["rows"] if row["state"] == "held"]

    async def _host(self, name: str) -> Row:
        details: Row = {"name": name, "host": await self._api.find_host(name, with_down=True)}
        if details["host"]:
            details["explanation"] = await self._api.explain(host=name, favor_host=None)
            details["records"] = (await self._api.health(name))["rows"]
        return details
