"""The present reservations and drains, and those of the coming week."""

import time
from typing import NamedTuple

from schedload._model.units import HOUR
from schedload._system.ids import new_id
from simulation.connection import connect
from simulation.inventory import DRAINED_HOST


class Booking(NamedTuple):
    op: str
    user: str
    host: str
    # In hours from the start of this hour. A start of 0 is now.
    start: int
    end: int
    comment: str


BOOKINGS = [
    Booking("reserve", "qa", "sim27", 0, 7, "full-chip gate simulation"),
    Booking("reserve", "ci", "build10", 0, 3, "compiler benchmarks"),
    Booking("reserve", "eval", "gpu08", 0, 20, "latency measurements"),
    Booking("drain", "ops", DRAINED_HOST, 0, 30, "replacing a disk"),
    Booking("reserve", "train", "gpu03", 5, 17, "hyperparameter sweep"),
    Booking("reserve", "regress", "sim28", 10, 34, "tape-out regression"),
    Booking("reserve", "train", "gpu01", 26, 74, "long pretraining run"),
    Booking("reserve", "notebook", "gpu04", 28, 36, "workshop"),
    Booking("reserve", "qa", "sim27", 48, 60, "power analysis"),
    Booking("drain", "ops", "gpu02", 52, 58, "replacing the failed GPU"),
    Booking("reserve", "ci", "build10", 72, 80, "release build"),
    Booking("reserve", "eval", "gpu03", 96, 120, "model comparison"),
    *(Booking("drain", "ops", f"sim{n}", 122, 130, "firmware update") for n in (19, 20, 21)),
    Booking("reserve", "nightly", "sim28", 132, 160, "timing sign-off"),
]


async def book_all(address):
    hour = time.time() // HOUR * HOUR
    for op, user, host, start, end, comment in BOOKINGS:
        times = {"from": hour + start * HOUR if start else None, "until": hour + end * HOUR}
        async with connect(address, "client", user=user) as chooser:
            await chooser.ask(op, host=host, comment=comment, id=new_id(), **times)
