"""Changing many hosts at once, with a row of the answer for each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

import trio

from schedload._chooser.session import Session
from schedload._model.errors import Error, error_frame
from schedload._wire import Message

# This many hosts are changed at a time, so that a slow reporter does not delay the rest.
_AT_ONCE = 200
_POLL_SECONDS = 0.5


async def answer_for_each(
    session: Session, keys: Sequence[str], change: Callable[[int], Awaitable[Message]]
) -> None:
    """Make the change of each index, and send a row for each host: its answer, or its error."""
    service = session.service
    rows: list[Message] = [{"hostname": service.farm.table.name_of(key)} for key in keys]
    indexes, left, done = iter(range(len(keys))), len(keys), trio.Event()

    async def work() -> None:
        nonlocal left
        for index in indexes:
            await service.pause()
            try:
                service.check_leading(service.now())
                rows[index] |= await change(index)
            except Error as error:
                rows[index] |= error_frame(error)
            if not (left := left - 1):
                done.set()

    async with trio.open_nursery() as nursery:
        for _ in keys[:_AT_ONCE]:
            nursery.start_soon(work)
        while not done.is_set():
            with trio.move_on_after(_POLL_SECONDS):
                await done.wait()
            await session.keep_alive_if_possible()
    service.check_leading(service.now())
    await session.send_rows(rows)
