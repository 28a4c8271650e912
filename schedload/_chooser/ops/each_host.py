"""Applying an operation on one `host` to a list of `hosts`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

import trio

from schedload._chooser.session import Session, arguments
from schedload._core.bookings.booking import numbered
from schedload._model import keywords
from schedload._model.errors import Error, error_frame

if TYPE_CHECKING:
    from schedload._wire import Message

Operation = Callable[[Session, "Message", float], Awaitable["Message"]]

# So many reporters can be slow to answer without delaying the rest.
_AT_ONCE = 200
_POLL_SECONDS = 0.5


async def answer_for_each(
    session: Session, keys: Sequence[str], change: Callable[[int], Awaitable[Message]]
) -> None:
    """Make the change of each index, and send a row for each host: its answer, or its error."""
    service, names = session.service, session.service.farm.listings.names
    rows: list[Message] = [{"hostname": names.get(key, key)} for key in keys]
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


def on_each_host(operation: Operation, *, exactly: bool = False) -> Operation:
    """With `hosts`, every name is checked before any host is changed."""

    async def run(session: Session, frame: Message, now: float) -> Message:
        if frame.get("hosts") is None:
            return await operation(session, frame, now)
        names = arguments(frame, {"hosts": keywords.WIRE_SELECTION["hosts"]})["hosts"]
        keys = await session.look(session.service.farm.listings.resolve_all(names, exactly=exactly))

        async def change(index: int) -> Message:
            own = {"host": keys[index], "id": numbered(frame.get("id"), index, len(keys))}
            return await operation(session, frame | own, session.service.now())

        await answer_for_each(session, keys, change)
        return {"op": "ok"}

    return run
