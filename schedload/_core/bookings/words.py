"""What users are told about bookings."""

from __future__ import annotations

import math
from typing import cast

from schedload._core.bookings.booking import Booking, Overlap
from schedload._model.fields import RESERVED, comment_in
from schedload._model.messages import Notice
from schedload._model.sentences import Part, Sentence, sentence, times_in
from schedload._model.text import printable


def notice(code: str, *parts: Part) -> Notice:
    text = sentence(*parts)
    return cast(Notice, {"code": code, "message": text, **times_in(text)})


def in_words(booking: Booking) -> Sentence:
    end = sentence("until ", math.ceil(booking.end)) if booking.until else "with no end"
    whose = f"{booking.user}'s {booking.noun} {booking.id}"
    comment = f" ({printable(comment)})" if (comment := comment_in(booking.text)) else ""
    return sentence(f"{whose} from ", booking.start, " ", end, comment)


def why_taken(name: str, overlap: Overlap, wall: float) -> Sentence:
    """Why the host of this name cannot be booked, and when it could be."""
    booking, next_free = overlap
    is_present = booking.kind == RESERVED and booking.start <= wall
    state = "already reserved" if is_present else "booked then"
    reason = sentence(f"{name} is {state}: ", in_words(booking))
    if next_free == math.inf:
        return sentence(reason, "; there is no free time until someone releases it")
    return sentence(reason, "; it is next free at ", math.ceil(next_free))
