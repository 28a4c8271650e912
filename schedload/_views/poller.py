"""Polling the chooser for rtop and the pages: each answer is fetched once for all who look.

Whoever finds an answer too old fetches the next. With nobody looking, nothing is fetched.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio

from schedload._client.awaiting import drive
from schedload._model.errors import AuthError, Error

# Where the current task's warnings go, if it shares its client with others.
warnings: ContextVar[list[str]] = ContextVar("warnings")

# Fetching the listings may take about one part in this many of the time.
_REST = 10
_LONGEST_REST_SECONDS = 60
_RETRY_SECONDS = 1
_MOST_FEEDS = 2000
_UNUSED_SECONDS = 60
# A feed that was read this recently is in use. Every page polls more often.
_ON_SHOW_SECONDS = 11


@dataclass
class Feed:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    value: Any = None
    error: Error | None = None
    warnings: list[str] = field(default_factory=list)
    fetched_at: float = -math.inf
    due_at: float = -math.inf
    read_at: float = -math.inf
    # How long the last two fetches took; 0 for a feed that is never slowed down.
    costs: tuple[float, float] = (0, 0)

    @property
    def cost(self) -> float:
        """The quicker one, so that a fetch which waited for a restart slows nothing down."""
        return min(self.costs)


class Poller:
    def __init__(self) -> None:
        self._feeds: OrderedDict[Hashable, Feed] = OrderedDict()
        self._expired_at = -math.inf

    def expire(self) -> None:
        self._expired_at = monotonic()

    def _find(self, key: Hashable) -> Feed:
        feeds = self._feeds
        feed = feeds.setdefault(key, Feed())
        feeds.move_to_end(key)
        while (oldest := next(iter(feeds.values()))) is not feed and (
            len(feeds) > _MOST_FEEDS
            or (oldest.due_at < monotonic() - _UNUSED_SECONDS and not oldest.lock.locked())
        ):
            feeds.popitem(last=False)
        return feed

    def _rest(self, feed: Feed) -> float:
        """Seconds before the next fetch. Feeds in use share the time evenly."""
        since = monotonic() - _ON_SHOW_SECONDS
        costs = (min(feed.cost, one.cost) for one in self._feeds.values() if one.read_at > since)
        return min(_LONGEST_REST_SECONDS, _REST * max(feed.cost, sum(costs)))

    async def get(
        self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, Any]], period: float, *,
        rests: bool = True,
    ) -> Feed:  # fmt: skip
        """`fetch` is of the protocol layer. Callers must not change its result."""
        feed = self._find(key)
        feed.read_at = monotonic()
        async with feed.lock:
            if (began := monotonic()) >= feed.due_at or feed.fetched_at < self._expired_at:
                reset = warnings.set(said := list[str]())
                try:
                    feed.value, feed.error = await drive(fetch()), None
                    feed.costs = feed.costs[1], monotonic() - began if rests else 0
                    feed.due_at = began + max(period, self._rest(feed))
                except AuthError:  # Do not keep it: another caller's token may be good.
                    raise
                except Error as error:
                    feed.error, feed.due_at = error, monotonic() + _RETRY_SECONDS
                finally:
                    warnings.reset(reset)
                feed.fetched_at, feed.warnings = began, said
        if feed.error:
            raise feed.error.with_traceback(None)
        return feed
