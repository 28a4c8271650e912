"""One poll by one page: its parameters, and the feeds that it reads."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable, Iterable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request

from schedload._model.errors import ChooserTooOld, RefusedError
from schedload._web.access import Caller
from schedload._web.feeds import Feeds
from schedload._web.host_table import HostTable

if TYPE_CHECKING:
    from schedload._model.messages import JobRow, ReservationRow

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
        # Of the oldest figures that should be live.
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

    async def if_able(self, part: Coroutine[Any, Any, list[T]]) -> list[T]:
        """For a part that a page can do without, if the chooser is old or its history damaged."""
        try:
            return await part
        except (ChooserTooOld, RefusedError) as error:
            self.warnings[str(error)] = None
            return []

    async def hosts(self) -> HostTable:
        with_down = "all" in (await self.caller.welcome(TOKEN_SECONDS)).get("keywords", ())
        refresh = partial(self._feeds.hosts.refresh, self.api, with_down=with_down)
        await self.fetch("hosts", refresh, _HOSTS_SECONDS, rests=False)
        return self._feeds.hosts

    async def jobs(self) -> list[JobRow]:
        return await self.fetch("ps", partial(self.api.ps, {}))

    async def reservations(self) -> list[ReservationRow]:
        return await self.fetch("reservations", partial(self.api.reservations, {}))
