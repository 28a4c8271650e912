"""The client for trio and asyncio."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Generator, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, Unpack

import anyio

from schedload._client.awaiting import awaiting, drive
from schedload._client.requests import ResourceReq, enclosing_job, public, split_resources
from schedload._library.calls import Calls
from schedload._library.driven import driven
from schedload._library.hold import HoldCalls

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv, HoldKeywords, PopenKeywords, RequestKeywords
    from schedload._library.jobs.async_process import AsyncProcess


class _Closable(Protocol):
    async def __aexit__(self, *exception: object) -> None: ...


T = TypeVar("T", bound=_Closable)


class _Opening(Coroutine[Any, Any, T]):
    """A coroutine, so that it can be awaited or made a task, which `async with` takes too."""

    def __init__(self, wrap: Callable[[Any], T], work: Callable[[], Any]) -> None:
        async def opening() -> T:
            return wrap(await drive(work()))

        self._coroutine = opening()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._coroutine
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.__aexit__(*exception)


@driven(awaiting)
class AsyncHold(HoldCalls):
    """A `Hold` whose methods are awaited. `async with` releases it, even if it is cancelled."""

    __slots__ = ()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self.release()

    @property
    def lost(self) -> bool:
        """Whether the last heartbeat found that it had ended, or may have, without `release`."""
        return self._owned.may_be_lost

    def popen(self, argv: Argv, **options: Unpack[PopenKeywords]) -> _Opening[AsyncProcess]:
        """Start a command on the held host. Await this, or use it in `async with`."""
        from schedload._library.jobs.async_process import AsyncProcess

        return _Opening(AsyncProcess, partial(self._start, argv, options))


@driven(awaiting)
class AsyncClient(Calls):
    """`Client` for trio and asyncio: the same arguments, and the same calls, awaited.

    Tasks may share it. Cancelling a call that waits for room leaves the queue, and gives back a
    hold that was granted meanwhile. `async with` ends as `Client`'s `with` does.
    """

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, raised: object = None, *details: object) -> None:
        try:
            if not raised:
                await drive(self._finish_submitted())
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        """End its jobs and owned holds, and hang up. Calls in other tasks then raise."""
        with anyio.CancelScope(shield=True):
            await drive(self._close())

    close = aclose

    def hold(self, **request: Unpack[RequestKeywords]) -> _Opening[AsyncHold]:
        """Take an owned hold. Await this, or use it in `async with`."""
        return _Opening(
            partial(AsyncHold, self._api, self._jobs),
            lambda: self._api.hold({**enclosing_job(), **public(request)}),
        )

    def schedule(
        self, resources: Iterable[ResourceReq], **hold_options: Unpack[HoldKeywords]
    ) -> _Opening[AsyncHold]:
        """Take one owned hold on a host for each request, all or nothing. Use it like `hold`."""
        return _Opening(
            partial(AsyncHold, self._api, self._jobs),
            lambda: self._api.schedule(*split_resources(resources, hold_options)),
        )
