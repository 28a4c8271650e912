"""Times to come, as people type them, in this process's time zone."""

from __future__ import annotations

import re
import time
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from schedload._client.local_times import WEEKDAYS, local_sentence
from schedload._model.errors import UsageError
from schedload._model.sentences import LAST_DATE
from schedload._model.units import EARLIEST_DATE, HOUR, MINUTE, brief, parse_duration

Moment = float | str | date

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
_LONGEST_TEXT = 100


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


def _seconds(moment: datetime, zone_name: str | None = None) -> float:
    """`zone_name`, such as CEST, settles a local time that a clock change repeats."""
    if moment.tzinfo:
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
    if re.fullmatch(r"[0-9]{1,2}[-/.][0-9]{1,2}([-/.][0-9]{0,4})?", text):
        raise _Ambiguous(
            "is ambiguous: the day or the month may come first; write 2027-03-04, mar 4 or 9:30"
        )
    if words[0] == "next" and _index(words[-1], WEEKDAYS) is not None:
        raise _Ambiguous(f"is ambiguous; write {words[-1]} for the coming one, or give the date")
    months = [month for word in words[:2] if (month := _index(word, _MONTHS)) is not None]
    numbers = re.fullmatch(
        r"(?:[a-z]+ )?([0-9]{1,2})(?:st|nd|rd|th)?(?: [a-z]+)?(?: ([0-9]{4}))?", text
    )
    if not (len(months) == 1 and numbers and len(words) == (3 if numbers[2] else 2)):
        raise ValueError
    if numbers[2]:
        return [date(int(numbers[2]), months[0] + 1, int(numbers[1]))], recent.date
    firsts = (date(year, months[0] + 1, 1) for year in range(base.year - 1, base.year + 2))
    days = (first + timedelta(int(numbers[1]) - 1) for first in firsts)
    return [day for day in days if day.month == months[0] + 1], recent.date


def _from_words(text: str, now: float, base: float) -> float:
    text = re.sub(r"\bnoon\b", "12:00", text)
    if "midnight" in text and text != "midnight":
        raise _Ambiguous("is ambiguous: a day has two; write 0:00 for its start, or 24:00")
    text = text.replace("midnight", "24:00")
    clock, zone, zone_name = timedelta(), None, None
    if found := _CLOCK.search(text):
        clock, text = _time_of_day(found), f"{text[: found.start()]} {text[found.end() :]}"
        if offset := found[5]:
            zone = datetime.fromisoformat(f"2000-01-01T00:00{offset.upper()}").tzinfo
    words = [word for word in text.replace(",", " ").split() if word not in ("at", "on", "this")]
    if words and words[-1] in ("utc", "gmt"):
        zone, words = UTC, words[:-1]
    elif words and words[-1] in map(str.lower, time.tzname):
        zone_name = words.pop()
    if not (found or words):
        raise ValueError
    today, start = (datetime.fromtimestamp(one, zone) for one in (now, base))
    recent = _BEFORE_NOW if base == now else _BEFORE_THE_START
    days, slack = _dates(words, today.date(), start.date(), recent)
    moments = [datetime(day.year, day.month, day.day, tzinfo=zone) + clock for day in days]
    return _seconds(next((one for one in moments if one > start - slack), moments[-1]), zone_name)


def _from_text(typed: str, what: str, now: float, base: float) -> float:
    text = " ".join(typed.lower().split())
    if text == "now":
        return now
    if found := re.fullmatch(r"(\+|in )(.+)", text):
        return int((base if found[1] == "+" else now) + parse_duration(found[2], what))
    if _RANGE.search(text):
        raise _Ambiguous("is a range; give its start and its end apart, with --from and --until")
    if re.fullmatch(r"@?[0-9]{10}(\.[0-9]*)?", text):
        return float(text.removeprefix("@"))
    if re.fullmatch(r"[0-9]{1,4}", text):
        raise _Ambiguous("is ambiguous; write a time of day like 14:00, or a wait like +2h")
    if re.fullmatch(r"[0-9]{4}-?(?:[0-9]{2}-?[0-9]{2}|w[0-9-]+)([t ][0-9]{2}[0-9:.,z+-]*)?", text):
        try:
            moment = datetime.fromisoformat(text.upper())
        except ValueError:
            return _from_words(text.replace("t", " "), now, base)
        return _seconds(moment)
    return _from_words(text, now, base)


def parse_time(value: object, what: str, now: float, base: float) -> float:
    """Seconds since 1970. A time or a weekday alone is the first after `base`."""
    try:
        if isinstance(value, datetime):
            return _seconds(value)
        if isinstance(value, date):
            return _seconds(datetime(value.year, value.month, value.day))
        if isinstance(value, str) and len(value) <= _LONGEST_TEXT:
            return _from_text(value, what, now, base)
        if isinstance(value, int | float) and EARLIEST_DATE <= value < LAST_DATE:
            return value
    except _Ambiguous as why:
        raise UsageError(f"{what} {brief(str(value))} {why}") from None
    except (ValueError, OverflowError, IndexError):
        pass
    raise UsageError(
        f"{what} must be a time such as 14:00, 'tomorrow 9:30', 'fri 18:00', +2h or"
        f" 2027-03-04T09:30, not {brief(value)}"
    )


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
