"""Times as people type them, in this process's zone: one grammar, looking ahead or back."""

from __future__ import annotations

import re
import time
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from schedload._client.local_times import WEEKDAYS, local_sentence
from schedload._model.errors import UsageError
from schedload._model.sentences import LAST_DATE
from schedload._model.units import DAY, EARLIEST_DATE, HOUR, MINUTE, brief, parse_duration

Moment = float | str | date | timedelta

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_MONTHS = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september",
    "october", "november", "december",
)  # fmt: skip
_CLOCK = re.compile(
    r"(?<![\w:.])([0-9]{1,2})(?=:| ?[ap]m\b)(?::([0-9]{2})(?::([0-9]{2}))?)? ?([ap]m)?"
    r"(?: ?(z|(?:\+|(?<= )-)[0-9]{2}(?::?[0-9]{2})?))?(?![\w:])"
)
_RANGE = re.compile(r"(?<![t0-9:])[0-9]{1,2}:[0-9]{2} ?(?:[-\u2013]|to) ?[0-9]{1,2}:[0-9]{2}")
# As `date '+%F %R %:z'` prints it, west of Greenwich.
_WITH_OFFSET = re.compile(r"[0-9-]{10} [0-9:]+ -[0-9]{2}:[0-9]{2}")
_LONGEST_TEXT = 100
# Looking back, a duration is a time ago. These could be one, and could be something else.
_NOT_ONLY_A_DURATION = {
    "(19[7-9]|20[0-9])[0-9]": "a year or seconds; write it like 2026-01-01 or 2026s",
    "20[0-9]{2}[01][0-9][0-3][0-9]": "a date or seconds; write it with dashes, or an s",
    "(20[0-9]{2}|0[1-9]|1[0-2])-[0-3]?[0-9]": (
        "a date or days and hours; write it like 2026-12-24 or 12d20h"
    ),
    "([01][0-9]|2[0-3])(:[0-9]{2}){2}": (
        "a time of day or a duration; write it like 18:30 or 18h30m"
    ),
}


class _Recent(NamedTuple):
    """A time, a weekday or a date with no year means the next one, unless the last was this recent.

    Then it means the last one, and is refused as a likely mistake.
    """

    time: timedelta
    weekday: timedelta
    date: timedelta


_BEFORE_NOW = _Recent(timedelta(hours=3), timedelta(hours=3), timedelta(days=30))
_BEFORE_THE_START = _Recent(timedelta(hours=6), timedelta(days=1), timedelta(days=180))


class _Ambiguous(Exception):
    """Its argument says why."""


def _seconds(moment: datetime, base: float | None, zone_name: str | None = None) -> float:
    """`zone_name`, such as CEST, settles a local time that a clock change repeats.

    Looking back, such a time is its first, since nothing is booked by it.
    """
    if moment.tzinfo or (base is None and zone_name is None):
        return moment.timestamp()
    readings = sorted({moment.replace(fold=fold).timestamp() for fold in (0, 1)})
    if datetime.fromtimestamp(readings[0]) != moment:
        raise _Ambiguous(f"does not exist here: the clocks skip {moment:%H:%M} on {moment:%F}")
    named = [one for one in readings if zone_name in (None, time.localtime(one).tm_zone.lower())]
    if len(named) == 1:
        return named[0]
    both = " or ".join(datetime.fromtimestamp(one).astimezone().isoformat() for one in readings)
    if named:
        raise _Ambiguous(f"is ambiguous: the clocks go back then, so it comes twice; write {both}")
    raise _Ambiguous(f"names a zone that is not this machine's on that day; write {both}")


def _index(word: str, names: tuple[str, ...]) -> int | None:
    found = [at for at, name in enumerate(names) if len(word) > 2 and name.startswith(word)]
    return found[0] if found else None


def _time_of_day(found: re.Match[str]) -> timedelta:
    hour, minute, second = (int(part or 0) for part in found.groups()[:3])
    if found[4]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + (12 if found[4] == "pm" else 0)
    if max(minute, second) > 59 or (hour, minute, second) > (24, 0, 0):
        raise ValueError
    return timedelta(hours=hour, minutes=minute, seconds=second)


def _month_and_day(first: int, second: int, mark: str, year: str | None) -> tuple[int, int]:
    """`13/03` can be read one way only. With no year, `13.03` and `9-17` may not be dates."""
    is_clear = max(first, second) > 12 or first == second
    if not (is_clear and (len(year) == 4 if year else mark == "/")):
        raise _Ambiguous(
            "is ambiguous: the day or the month may come first; write 2027-03-04, mar 4 or 9:30"
        )
    return min(first, second), max(first, second)


def _days_of(month: int, day: int, year: str | None, base: date) -> list[date]:
    if year:
        return [date(int(year), month, day)]
    firsts = (date(one, month, 1) for one in range(base.year - 1, base.year + 2))
    return [one for first in firsts if (one := first + timedelta(day - 1)).month == month]


def _dates(
    words: list[str], today: date, base: date, recent: _Recent
) -> tuple[list[date], timedelta]:
    """The days that some words may mean, in order, and how long ago one still counts as meant."""
    text = " ".join(words)
    weekday = _index(words[0], WEEKDAYS) if words else None
    if not words or (weekday is not None and len(words) == 1):
        days = (base + timedelta(offset) for offset in range(8))
        slack = recent.weekday if words else recent.time
        return [day for day in days if weekday in (None, day.weekday())], slack
    if weekday is not None:
        days_meant, slack = _dates(words[1:], today, base, recent)
        if not (agreeing := [day for day in days_meant if day.weekday() == weekday]):
            raise _Ambiguous(f"is not a {WEEKDAYS[weekday].title()}")
        return agreeing, slack
    if text in _DAYS:
        return [today + timedelta(_DAYS[text])], recent.time
    if found := re.fullmatch(r"([0-9]{4})[-/]([0-9]{1,2})[-/]([0-9]{1,2})", text):
        return [date(*map(int, found.groups()))], recent.time
    if found := re.fullmatch(r"([0-9]{1,2})([-/.])([0-9]{1,2})(?:[-/.]([0-9]{0,4}))?", text):
        month_and_day = _month_and_day(int(found[1]), int(found[3]), found[2], found[4])
        return _days_of(*month_and_day, found[4], base), recent.date
    if words[0] == "next" and _index(words[-1], WEEKDAYS) is not None:
        raise _Ambiguous(f"is ambiguous; write {words[-1]} for the coming one, or give the date")
    months = [month for word in words[:2] if (month := _index(word, _MONTHS)) is not None]
    numbers = re.fullmatch(
        r"(?:[a-z]+ )?([0-9]{1,2})(?:st|nd|rd|th)?(?: [a-z]+)?(?: ([0-9]{4}))?", text
    )
    if not (len(months) == 1 and numbers and len(words) == (3 if numbers[2] else 2)):
        raise ValueError
    return _days_of(months[0] + 1, int(numbers[1]), numbers[2], base), recent.date


def _with_plain_clock(text: str) -> str:
    text = re.sub(r"\b([0-9]* ?[ap])\.m\b\.?", r"\1m", re.sub(r"\bnoon\b", "12:00", text))
    return "24:00" if text == "midnight" else text


def _names_a_day(word: str) -> bool:
    return word not in ("at", "on", "this", "utc", "gmt", *map(str.lower, time.tzname))


def _from_words(text: str, now: float, base: float | None) -> float:
    if "midnight" in (text := _with_plain_clock(text)):
        raise _Ambiguous("is ambiguous: a day has two; write 0:00 for its start, or 24:00")
    clock, zone, zone_name = timedelta(), None, None
    if found := _CLOCK.search(text):
        clock, text = _time_of_day(found), f"{text[: found.start()]} {text[found.end() :]}"
        if offset := found[5]:
            zone = datetime.fromisoformat(f"2000-01-01T00:00{offset.upper()}").tzinfo
    words = []
    for word in text.replace(",", " ").split():
        if word in ("utc", "gmt"):
            zone = zone or UTC
        elif word in map(str.lower, time.tzname):
            zone_name = word
        elif _names_a_day(word):
            words.append(word)
    if not (found or words):
        raise ValueError
    today = datetime.fromtimestamp(now, zone)
    start = today - timedelta(7) if base is None else datetime.fromtimestamp(base, zone)
    recent = _BEFORE_NOW if base == now else _BEFORE_THE_START
    days, slack = _dates(words, today.date(), start.date(), recent)
    moments = [datetime(day.year, day.month, day.day, tzinfo=zone) + clock for day in days]
    if base is None:
        meant = max((one for one in moments if one <= today), default=moments[0])
    else:
        meant = next((one for one in moments if one > start - slack), moments[-1])
    return _seconds(meant, base, zone_name)


def _time_ago(text: str, what: str, now: float) -> float | None:
    for pattern, doubt in _NOT_ONLY_A_DURATION.items():
        if re.fullmatch(pattern, text):
            raise _Ambiguous(f"could be {doubt}")
    try:
        seconds = parse_duration(text, what)
    except UsageError:
        return None
    return seconds if seconds >= EARLIEST_DATE and not text[-1].isalpha() else now - seconds


def _from_text(typed: str, what: str, now: float, base: float | None) -> float:
    # In a URL's query, the + before a zone or after `now` arrives as a space.
    text = re.sub(r"^(now|\S+t[0-9:.]+) (?=[0-9])", r"\1+", " ".join(typed.lower().split()))
    if re.search("[0-9] ?M( ago)?$", typed.strip()):
        raise _Ambiguous("is ambiguous; write m for minutes, or days, as in 30d, for months")
    if text == "now":
        return now
    if found := re.fullmatch(r"(\+|in |now ?\+)(.+)", text):
        return int(((base or now) if found[1] == "+" else now) + parse_duration(found[2], what))
    if found := re.fullmatch(r"now ?-(.+)|(.+) ago", text):
        return now - parse_duration(found[1] or found[2], what)
    if base is None and (moment := _time_ago(text, what, now)) is not None:
        return moment
    if _RANGE.search(text) and not _WITH_OFFSET.fullmatch(text):
        raise _Ambiguous("is a range; give its start and its end apart")
    if re.fullmatch(r"@?[0-9]{10}(\.[0-9]*)?", text):
        return float(text.removeprefix("@"))
    if re.fullmatch(r"[0-9]{1,4}", text):
        raise _Ambiguous("is ambiguous; write a time of day like 14:00, or a wait like +2h")
    if re.fullmatch(r"[0-9]{4}-?(?:[0-9]{2}-?[0-9]{2}|w[0-9-]+)([t ][0-9]{2}[0-9:.,z+-]*)?", text):
        try:
            exact = datetime.fromisoformat(text.upper())
        except ValueError:
            return _from_words(text.replace("t", " "), now, base)
        return _seconds(exact, base)
    return _from_words(text, now, base)


def parse_time(value: object, what: str, now: float, base: float | None) -> float:
    """Seconds since 1970. A time or a weekday alone is the first after `base`.

    With no `base` it looks back: that is the last one before `now`, and a duration is a time ago.
    """
    try:
        if isinstance(value, datetime):
            return _seconds(value, base)
        if isinstance(value, date):
            return _seconds(datetime(value.year, value.month, value.day), base)
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
            return now - abs(seconds) if base is None else base + seconds
        if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
            return _from_text(value, what, now, base)
        if isinstance(value, int | float) and EARLIEST_DATE <= value < LAST_DATE:
            return value
        if base is None and not isinstance(value, str):
            return now - parse_duration(value, what)
    except _Ambiguous as why:
        raise UsageError(f"{what} {brief(str(value))} {why}") from None
    except (ValueError, OverflowError, IndexError):
        pass
    examples = "14:00, 'tomorrow 9:30', 'fri 18:00', +2h"
    if base is None:
        examples = "2h (ago), 9am, mon, 'yesterday 18:00'"
    raise UsageError(
        f"{what} must be a time such as {examples} or 2027-03-04T09:30, not {brief(value)}"
    )


def on_day_of(moment: float, value: object) -> object:
    """Give a time of day that has no day the day of this moment. Leave any other value."""
    text = _with_plain_clock(" ".join(str(value).lower().split()))
    rest, clocks = _CLOCK.subn(" ", text)
    is_bare = clocks == 1 and not any(map(_names_a_day, rest.replace(",", " ").split()))
    return f"{date.fromtimestamp(moment)} {text}" if is_bare else value


def parse_past(
    since: object, until: object, names: tuple[str, str] = ("since", "until")
) -> tuple[float, float | None]:
    """The start and end of a period in the past. Without `since` it lasts a day."""
    now = time.time()
    end = None if until is None else parse_time(until, names[1], now, None)
    start = min(end or now, now) - DAY if since is None else parse_time(since, names[0], now, None)
    if end is not None and start > end:
        raise UsageError(f"{names[0]} is later than {names[1]}")
    if start == end and time.localtime(start)[3:6] == (0, 0, 0):  # One day, named twice.
        end = (datetime.fromtimestamp(start) + timedelta(1)).timestamp()
    return start, end


def parse_period(
    start: object,
    until: object,
    names: tuple[str, str] = ("start", "until"),
    now: float | None = None,
) -> tuple[float | None, float | None]:
    """A booking's start and end. None is at once, and no end."""
    now = now or time.time()
    begins = now if start is None else parse_time(start, names[0], now, now)
    # Accept the start of the present minute, and a time up to 2 s ago.
    if begins < now - (2 if begins % MINUTE else MINUTE):
        hint = "; write now, or name the day" if begins > now - 24 * HOUR else ""
        raise UsageError(local_sentence(f"{names[0]} is in the past: ", begins, hint))
    begins = max(begins, now)
    ends = None if until is None else parse_time(until, names[1], now, begins)
    if ends is not None and ends <= begins:
        why = ("is not after the start, ", begins) if begins > now else ("is in the past",)
        raise UsageError(local_sentence(f"{names[1]}, ", ends, ", ", *why))
    return begins if begins > now else None, ends
