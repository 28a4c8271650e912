"""Changing many hosts at once, with a row of the answer for each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

import trio

from schedload._chooser.session import Session
from schedload._model.errors import Error, error_frame
from schedload._wire import Message

# This many hosts are changed at a time, so that a slow reporter does not delay the rest.
_AT_ONCE = 200


async def answer_for_each(
    session: Session, keys: Sequence[str], change: Callable[[int], Awaitable[Message | None]]
) -> None:
    """Make the change of each index, and send a row for each host: its answer, or its error."""
    service = session.service
    rows: list[Message] = [{"hostname": service.farm.table.name_of(key)} for key in keys]
    indexes = iter(range(len(keys)))

    async def work() -> None:
        for index in indexes:
            await service.pause()
            try:
                service.check_leading(service.now())
                rows[index] |= await change(index) or {"op": "ok"}
            except Error as error:
                rows[index] |= error_frame(error)

    async with session.kept_alive(), trio.open_nursery() as nursery:
        for _ in keys[:_AT_ONCE]:
            nursery.start_soon(work)
    service.check_leading(service.now())
    await session.send_rows(rows)
