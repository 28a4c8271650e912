"""One poll by one page: its parameters, and the feeds that it reads.

All viewers share what is fetched with `api`, which has a guest's rights. A user also sees the
arguments of their own commands, and an administrator everyone's; those are fetched apart.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable, Iterable
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from starlette.requests import Request

from schedload._client.api import ChooserApi
from schedload._model.errors import RefusedError
from schedload._model.messages import Welcome
from schedload._views.poller import Poller
from schedload._views.table import LISTINGS
from schedload._web.access import Caller
from schedload._web.host_table import HostTable
from schedload._wire import Message

T = TypeVar("T")
Fetch = Callable[[ChooserApi], Coroutine[Any, Any, T]]

# A page takes this long at most to notice that its token has been revoked.
TOKEN_SECONDS = 5
# A little less than the time between a page's polls, so that each poll finds news.
_HOSTS_SECONDS = 0.9
LISTING_SECONDS = 1.9
_COMMANDS_SECONDS = 30


class Look:
    def __init__(self, request: Request, caller: Caller, welcome: Welcome) -> None:
        self.query, self.api, self._own_api = request.query_params, caller.guest_api, caller.api
        self._welcome = welcome
        self.warnings: dict[str, None] = {}
        # The age, in seconds, of the oldest live figures in the answer.
        self.age = 0.0
        self._state = request.app.state
        self._poller: Poller = self._state.poller
        self._words = self.query.get("q", "").lower().split()
        self.has_search = bool(self._words)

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
        feed = await self._poller.get(key, fetch, period, rests=rests)
        self.warnings |= dict.fromkeys(feed.warnings)
        if period <= LISTING_SECONDS:
            self.age = max(self.age, monotonic() - feed.fetched_at)
        value: T = feed.value
        return value

    async def fetch_as_caller(
        self, key: Hashable, fetch: Fetch[T], period: float = LISTING_SECONDS
    ) -> T:
        """For an answer that depends on who asks. Only that user's own pages share it."""
        caller = self._welcome["user"], self._welcome["proved"], self._welcome["admin"]
        return await self.fetch((caller, key), partial(fetch, self._own_api), period)

    async def fetch_in_full(
        self, key: Hashable, fetch: Fetch[T], period: float = LISTING_SECONDS
    ) -> T:
        """With every command that the viewer may see. Administrators all see the same."""
        if self._welcome["admin"]:
            return await self.fetch(("admin", key), partial(fetch, self._own_api), period)
        if self._welcome["proved"]:
            return await self.fetch_as_caller(key, fetch, period)
        return await self.fetch(key, partial(fetch, self.api), period)

    async def rows(
        self,
        key: Hashable,
        fetch: Callable[[ChooserApi, str | None], Coroutine[Any, Any, list[Message]]],
        name: str,
        period: float = LISTING_SECONDS,
    ) -> list[Message]:
        """Like `fetch_in_full`, but cheaper: the shared rows, with the viewer's own commands.

        `fetch` may leave out the rows of all but the user that it is given. The column `name`
        tells one user's rows apart.
        """
        if self._welcome["admin"]:
            return await self.fetch_in_full(key, lambda api: fetch(api, None), period)
        rows = await self.fetch(key, partial(fetch, self.api, None), period)
        user = self._welcome["user"] if self._welcome["proved"] else None
        own = frozenset(row[name] for row in rows if row["user"] == user and row["command"])
        if not own:
            return rows

        async def fetch_commands(api: ChooserApi) -> dict[object, str]:
            found = await fetch(api, user)
            return {row[name]: row["command"] for row in found if row["user"] == user}

        # A command seldom changes, so they are fetched again when the viewer's rows do.
        commands = await self.fetch_as_caller((key, own), fetch_commands, _COMMANDS_SECONDS)
        return [
            row | {"command": commands.get(row[name], row["command"])}
            if row["user"] == user
            else row
            for row in rows
        ]

    async def optional(self, part: Coroutine[Any, Any, list[T]]) -> list[T]:
        """Fetch a part that a page can do without. If it is refused, warn and give no rows."""
        try:
            return await part
        except RefusedError as error:
            self.warnings[str(error)] = None
            return []

    async def hosts(self) -> HostTable:
        table: HostTable = self._state.hosts

        async def refresh() -> None:
            if (await table.refresh(self.api)).is_new_chooser:
                self._poller.expire()

        await self.fetch("hosts", refresh, _HOSTS_SECONDS, rests=False)
        return table

    async def listing(self, name: str, **values: str) -> Any:
        """As a guest sees it."""
        return await self.fetch(
            (name, *values.items()), partial(LISTINGS[name].get, self.api, **values)
        )

    async def jobs(self) -> list[Message]:
        return await self.rows("ps", lambda api, user: LISTINGS["ps"].get(api, user=user), "id")
