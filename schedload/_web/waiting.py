"""Requests that wait for room. Each holds a descriptor, and in the chooser's queue a second one.

So that rweb never runs out, only so many stand in that queue. The others try now and then, and
join it, at the place that their wait has earned, as soon as they can.
"""

from __future__ import annotations

import resource
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeVar

import anyio
from starlette.requests import Request

from schedload._model.errors import Error, NoHostError, NoMatchError
from schedload._model.units import parse_wait

T = TypeVar("T")

_TRY_SECONDS = 2
_TRYING_AT_ONCE = 8


class Line:
    def __init__(self) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._places = anyio.Semaphore(max(1, descriptors // 5))
        self._tries = anyio.Semaphore(_TRYING_AT_ONCE)

    async def wait(self, ask: Callable[[float, float], Awaitable[T]], wait: object) -> T:
        """`ask` is given the seconds that it may wait, and those that it has waited."""
        began, seconds = monotonic(), parse_wait(wait, "wait")
        placed = anyio.Event()

        async def hold_a_place() -> None:
            async with self._places:
                placed.set()
                await anyio.sleep_forever()

        async def in_turn() -> T:
            await anyio.lowlevel.checkpoint()
            while self._places.statistics().tasks_waiting and not placed.is_set():
                try:
                    async with self._tries:
                        return await ask(0, monotonic() - began)
                except NoHostError as error:
                    if isinstance(error, NoMatchError) or monotonic() >= began + seconds:
                        raise
                with anyio.move_on_after(min(_TRY_SECONDS, began + seconds - monotonic())):
                    await placed.wait()
            waited = monotonic() - began
            return await ask(max(0.001, seconds - waited), waited)

        return await alongside(hold_a_place, in_turn())


async def alongside(other: Callable[[], Awaitable[None]], work: Awaitable[T]) -> T:
    """Do the work while `other` runs. If that ends first, the work is cancelled."""
    answer: Any = Error("the caller has hung up")
    async with anyio.create_task_group() as group:

        async def run_other() -> None:
            await other()
            group.cancel_scope.cancel()

        group.start_soon(run_other)
        try:
            answer = await work
        except Error as error:  # The task group would wrap it in an ExceptionGroup.
            answer = error
        group.cancel_scope.cancel()
    if isinstance(answer, Error):
        raise answer
    return answer  # type: ignore[no-any-return]


async def unless_they_leave(request: Request, work: Awaitable[T]) -> T:
    """A caller who hangs up leaves the queue, and gives back what was granted meanwhile."""

    async def until_they_leave() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return await alongside(until_they_leave, work)
