"""Getting a change of a reservation or a drain into the store, and onto its host's disk."""

from __future__ import annotations

from collections.abc import Sequence

import trio

from schedload._chooser.reporter import Reporter
from schedload._chooser.service import Service
from schedload._core.bookings.booking import Booking
from schedload._model.errors import RefusedError
from schedload._model.fields import RESERVED, Fields

# The change is in force already; this is only the wait for the reporter to store it too.
_HAND_OVER_SECONDS = 2
_HOSTS_A_SLICE = 20


async def store(service: Service, keys: Sequence[str] = ()) -> RefusedError | None:
    """Have the store, and these hosts' reporters, keep a change. Return the store's error."""
    unstored, hand_overs = None, []
    try:
        await service.sync()
    except RefusedError as error:
        unstored = error
    for count, reporter in enumerate(filter(None, map(service.reporters.get, keys)), 1):
        if (done := service.hand_over(reporter)) is not None:
            hand_overs.append(done)
        if not count % _HOSTS_A_SLICE:
            await service.pause()
    with trio.move_on_after(_HAND_OVER_SECONDS):
        for done in hand_overs:
            await done.wait()
    return unstored


async def store_or_say_so(service: Service, key: str, event: str) -> None:
    """For a change that stays in force. Raise if neither the store nor the reporter kept it."""
    unstored = await store(service, [key])
    if unstored and service.farm.calendar.pending(key):
        raise RefusedError(f"the {event} is in force, but a restart would lose it: {unstored}")


async def cancel_all(service: Service, bookings: Sequence[Booking]) -> None:
    for booking in bookings:
        service.farm.cancel_booking(booking, service.now())
        await service.pause()
    await store(service, [one.key for one in bookings])


async def store_or_cancel(service: Service, bookings: Sequence[Booking]) -> None:
    """For new bookings. If a restart would lose any, cancel them all and raise."""
    unstored, calendar = await store(service, [one.key for one in bookings]), service.farm.calendar
    if unstored and any(calendar.is_upcoming(one) or calendar.pending(one.key) for one in bookings):
        await cancel_all(service, bookings)
        raise unstored


async def set_reservation(service: Service, reporter: Reporter, fields: Fields) -> None:
    """The reporter checks that nobody has got in between, perhaps through another chooser."""
    farm, key = service.farm, reporter.host.key
    expect = {"reserved_by": reporter.host.stored.get("reserved_by")}
    pending = farm.calendar.pending(key).get(RESERVED)
    service.clock.tell(reporter)
    await reporter.ask({"op": "set_stored", "fields": fields, "expect": expect})
    if pending and farm.calendar.pending(key).get(RESERVED) is pending:
        farm.set_pending(RESERVED, key, None, service.now())
        await store(service)
