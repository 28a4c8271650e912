"""One poll by one page: its parameters, and the feeds that it reads."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable, Iterable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from starlette.requests import Request

from schedload._model.errors import RefusedError
from schedload._web.access import Caller
from schedload._web.feeds import Feeds
from schedload._web.host_table import HostTable
from schedload._wire import Message

T = TypeVar("T")

# A page takes this long at most to notice that its token has been revoked.
TOKEN_SECONDS = 5
# A little less than the time between a page's polls, so that each poll finds news.
_HOSTS_SECONDS = 0.9
LISTING_SECONDS = 1.9


class Look:
    def __init__(self, request: Request, caller: Caller) -> None:
        self.query, self.caller, self.api = request.query_params, caller, caller.api
        self.warnings: dict[str, None] = {}
        # The age, in seconds, of the oldest live figures in the answer.
        self.age = 0.0
        self._feeds: Feeds = request.app.state.feeds
        self._words = self.query.get("q", "").lower().split()

    def matches(self, texts: Iterable[object]) -> bool:
        """Whether each word of the page's search is in one of these."""
        text = " ".join(str(one) for one in texts if one).lower() if self._words else ""
        return all(word in text for word in self._words)

    async def fetch(
        self,
        key: Hashable,
        fetch: Callable[[], Coroutine[Any, Any, T]],
        period: float = LISTING_SECONDS,
        *,
        rests: bool = True,
    ) -> T:
        feed = await self._feeds.get(key, fetch, period, rests=rests)
        self.warnings |= dict.fromkeys(feed.warnings)
        if period <= LISTING_SECONDS:
            self.age = max(self.age, monotonic() - feed.fetched_at)
        value: T = feed.value
        return value

    async def optional(self, part: Coroutine[Any, Any, list[T]]) -> list[T]:
        """Fetch a part that a page can do without. If it is refused, warn and give no rows."""
        try:
            return await part
        except RefusedError as error:
            self.warnings[str(error)] = None
            return []

    async def hosts(self) -> HostTable:
        refresh = partial(self._feeds.hosts.refresh, self.api)
        await self.fetch("hosts", refresh, _HOSTS_SECONDS, rests=False)
        return self._feeds.hosts

    async def jobs(self) -> list[Message]:
        return await self.fetch("ps", self.api.ps)

    async def reservations(self) -> list[Message]:
        return await self.fetch("reservations", self.api.reservations)
