"""Checking the period that a caller asks for, and labelling the booking."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import strftime
from typing import Any

from schedload._core.bookings.booking import Booking, Terms
from schedload._core.request import Caller
from schedload._core.state import FarmState
from schedload._model.errors import NoHostError, RefusedError, UsageError
from schedload._model.fields import comment_in
from schedload._model.sentences import sentence
from schedload._model.text import MAX_TEXT
from schedload._model.units import DAY, format_duration
from schedload._wire import Message

# Such as `time.localtime`: it gives the date and the time of day of a moment.
LocalTime = Callable[[float], Any]

# A start this far in the past counts as now: the request took a while, or the clocks differ.
_LATE_SECONDS = 60
_FURTHEST_YEARS = 10


def _label(user: str, comment: str, start: float, local_time: LocalTime) -> str:
    """The user, the start and the comment; or only the comment, if it begins with `-`."""
    text = f"{user} at {strftime('%d-%b %H:%M', local_time(start))}"
    if comment.startswith("-"):
        text = comment[1:].strip() or text
    elif comment:
        text += " " + comment
    return text[:MAX_TEXT]


def _too_long(longest: float) -> RefusedError:
    return RefusedError(
        f"a reservation may last {format_duration(longest)}, by max_reservation;"
        " an administrator can make a longer one"
    )


def read_terms(
    farm: FarmState, kind: str, caller: Caller, given: Message, now: float, local_time: LocalTime
) -> Terms:
    """`given` has the checked arguments of `reserve` or `drain`."""
    wall = farm.wall(now)
    start, until, duration = map(given.get, ("from", "until", "duration"))
    begins = start or wall
    if until and duration:
        raise UsageError("give only one of an end and a duration")
    if (start or until) and farm.calendar.possible_jump:
        raise NoHostError(
            "not now: the chooser is not sure of the time, as `rschedule status` explains; try"
            " again in a few minutes, or give only a duration",
            cause="clock_in_doubt",
        )
    if max(begins, until or 0) > wall + _FURTHEST_YEARS * 366 * DAY:
        raise UsageError(f"a booking may be at most {_FURTHEST_YEARS} years ahead")
    if begins < wall - _LATE_SECONDS:
        raise UsageError(sentence(begins, " is in the past; by the chooser's clock it is ", wall))
    end = until or begins + (duration or math.inf)
    if end <= max(begins, wall):
        raise UsageError(sentence("the end, ", end, ", is not after ", max(begins, wall)))
    longest = math.inf if caller.admin else farm.policy.max_reservation or math.inf
    if (until or duration) and (duration or end - begins) > longest:
        raise _too_long(longest)
    text = _label(caller.user, given.get("comment", ""), begins, local_time)
    if_free = given.get("if_free", False)
    return Terms(kind, caller.user, text, given.get("id"), start, until, duration, if_free, longest)


def changed_terms(
    farm: FarmState, old: Booking, caller: Caller, given: Message, now: float, local_time: LocalTime
) -> Terms:
    """What is not given stays as it is. A duration counts from the start."""
    wall, start = farm.wall(now), given.get("from", old.start)
    has_started = old.start <= wall
    if has_started and start != old.start:
        raise RefusedError(sentence(f"{old.id} started at ", old.start, "; only its end can move"))
    until = given.get("until", old.until)
    if "duration" in given:
        until = given["duration"] and start + given["duration"]
    if until and until <= max(start, wall):
        raise UsageError(sentence("the end, ", until, ", is not after ", max(start, wall)))
    # A booking that gets no longer is not held to a limit that an administrator let it pass.
    is_longer = (until or math.inf) - start > old.end - old.start
    asked = {"from": None if has_started else start, "until": until}
    terms = read_terms(
        farm, old.kind, caller._replace(admin=caller.admin or not is_longer), asked, now, local_time
    )
    if until and until - start > terms.longest:
        raise _too_long(terms.longest)
    text = old.text
    if "comment" in given:
        text = _label(old.user, given["comment"], start, local_time)
    elif start != old.start and comment_in(text) != text:
        text = _label(old.user, comment_in(text), start, local_time)
    return terms._replace(user=old.user, text=text, id=old.id, start=start, if_free=True)
