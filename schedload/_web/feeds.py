"""What the pages show, fetched once for all who are looking.

Every user may see the same of a farm, so whoever finds an answer too old fetches the next, with
their own token. With no page open, nothing is fetched.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio

from schedload._client.awaiting import drive
from schedload._model.errors import AuthError, Error
from schedload._web.host_table import HostTable
from schedload._web.replies import warnings

# A listing that is slow to fetch is kept for this many times as long as it took.
_REST = 10
_LONGEST_REST_SECONDS = 60
_RETRY_SECONDS = 1
_MOST_FEEDS = 500
_UNUSED_SECONDS = 60


@dataclass
class Feed:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    value: Any = None
    error: Error | None = None
    warnings: list[str] = field(default_factory=list)
    fetched_at: float = -math.inf
    due_at: float = -math.inf


class Feeds:
    def __init__(self) -> None:
        self.hosts = HostTable()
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

    async def get(
        self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, Any]], period: float, *,
        rests: bool = True,
    ) -> Feed:  # fmt: skip
        """`fetch` is of the protocol layer. Callers must not change its result."""
        feed = self._find(key)
        async with feed.lock:
            if (began := monotonic()) >= feed.due_at or feed.fetched_at < self._expired_at:
                reset = warnings.set(said := list[str]())
                try:
                    feed.value, feed.error = await drive(fetch()), None
                    rest = min(_LONGEST_REST_SECONDS, rests * _REST * (monotonic() - began))
                    feed.due_at = began + max(period, rest)
                except AuthError:  # It concerns this caller alone.
                    raise
                except Error as error:
                    feed.error, feed.due_at = error, monotonic() + _RETRY_SECONDS
                finally:
                    warnings.reset(reset)
                feed.fetched_at, feed.warnings = began, said
        if feed.error:
            raise feed.error.with_traceback(None)
        return feed
