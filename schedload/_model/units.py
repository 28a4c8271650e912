"""Sizes, durations, counts and switches: from what people type, and back to what they read."""

from __future__ import annotations

import math
import re
from typing import Any

from schedload._model.errors import UsageError

KB, MB, GB, TB = 1024, 1024**2, 1024**3, 1024**4
MINUTE, HOUR, DAY = 60, 3600, 86400
FOREVER = float("inf")
# A smaller number is not taken for seconds since 1970.
EARLIEST_DATE = 10**9

# msgpack carries no integer beyond 64 bits, and nothing real comes near this.
MAX_NUMBER = 2**62

_SIZE_UNITS = {"": 1, "k": KB, "m": MB, "g": GB, "t": TB, "p": 1024 * TB}
_DURATION_UNITS = {
    "ms msec msecs millisecond milliseconds": 0.001,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": MINUTE,
    "h hr hrs hour hours": HOUR,
    "d day days": DAY,
    "w wk wks week weeks": 7 * DAY,
}
# The unit of the 30 in `1h30`, by the unit before it.
_NEXT_UNITS: dict[float, int] = {DAY: HOUR, HOUR: MINUTE, MINUTE: 1}
_ENDLESS = ("unlimited", "forever", "inf", "infinite", "infinity")
_SWITCHES = {"1": 1, "true": 1, "yes": 1, "on": 1, "0": 0, "false": 0, "no": 0, "off": 0}
_DECIMAL = r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+) ?"
_MINUTES_AND_SECONDS = r"(?::([0-5]?[0-9])(?::([0-5]?[0-9](?:\.[0-9]+)?))?)?"


def shortened(text: str) -> str:
    return text if len(text) <= 60 else text[:57] + "..."


def brief(value: object) -> str:
    """Quote a rejected value for a message, however long it is."""
    try:
        return shortened(repr(value))
    except RecursionError:
        return "a deeply nested value"


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if -MAX_NUMBER <= value <= MAX_NUMBER else None


def _bytes_in(text: str) -> float | None:
    found = re.fullmatch(_DECIMAL + "(?:([kmgtp])i?b?|b)?", text.strip().lower())
    return _finite(found and float(found[1]) * _SIZE_UNITS[found[2] or ""])


def amount_in(text: str) -> float | None:
    """The number in a percentage or a size with a unit: 93 for `93%`, and bytes for `1.8T`."""
    if text.endswith("%"):
        found = re.fullmatch(f"[-+]?{_DECIMAL}%", text)
        return as_number(text[:-1].strip()) if found else None
    # With no other hint, `5m` may be minutes, and `2b` and `1080p` are names.
    if text[:1].isdigit() and re.search("(?:[A-Zkgt]|[A-Za-z]{2})$", text):
        return None if (size := _bytes_in(text)) is None else int(size)
    return None


def as_number(value: Any) -> Any:
    """The number that text such as `41.50`, `93%`, `1.8T` or `yes` spells, or else the value."""
    if not isinstance(value, str):
        return value
    if value.strip("+-.0123456789eE"):
        return _SWITCHES.get(value.lower(), value) if (own := amount_in(value)) is None else own
    try:
        number = float(value)
        if value.lstrip("+-").isdigit() and abs(number) <= MAX_NUMBER:
            return int(value)
    except ValueError:
        return value
    return number if math.isfinite(number) else value


def parse_number(value: object, what: str, *, minimum: float = -MAX_NUMBER) -> float:
    try:
        number = _finite(float(value) if isinstance(value, str) else value)
    except ValueError:
        number = None
    if number is None:
        raise UsageError(f"{what} must be a number, not {brief(value)}")
    if number < minimum:
        raise UsageError(f"{what} must be at least {format_count(minimum)}, not {brief(value)}")
    return int(number) if number == int(number) else number


def not_negative(value: object, what: str) -> float:
    if (type(value) is float or type(value) is int) and 0 <= value <= MAX_NUMBER:
        return value
    return parse_number(value, what, minimum=0)


def parse_positive(value: object, what: str) -> float:
    number = parse_number(value, what)
    if number <= 0:
        raise UsageError(f"{what} must be above 0, not {brief(value)}")
    return number


def parse_count(value: object, what: str, *, minimum: int = 0, maximum: int = MAX_NUMBER) -> int:
    if type(value) is int and minimum <= value <= maximum:
        return value
    number = parse_number(value, what, minimum=minimum)
    if not isinstance(number, int):
        raise UsageError(f"{what} must be a whole number, not {brief(value)}")
    if number > maximum:
        raise UsageError(f"{what} must be at most {maximum}, not {brief(value)}")
    return number


def parse_size(value: object, what: str) -> int:
    size = _bytes_in(value) if isinstance(value, str) else _finite(value)
    if size is None or size < 0:
        raise UsageError(f"{what} must be a size such as 512M or 8G, not {brief(value)}")
    return int(size)


def _sum_of_units(text: str) -> float | None:
    """`90`, `1h30m`, `1h30` or `2 days, 3 hours`. Each unit must be smaller than the one before."""
    total, last, is_whole = 0.0, FOREVER, True
    while True:
        found = re.fullmatch(_DECIMAL + r"(?:([a-z]+)(?:,? *(?:and )?([0-9.].*))?)?", text)
        if not found:
            return None
        amount, word, text = found.groups()
        if not word and last == FOREVER:
            return float(amount)
        if not word:
            rest = float(amount) * _NEXT_UNITS.get(last, FOREVER)
            return total + rest if is_whole and rest < last else None
        unit = next((its for words, its in _DURATION_UNITS.items() if word in words.split()), last)
        if unit >= last:
            return None
        total, last, is_whole = total + float(amount) * unit, unit, amount.isdigit()
        if not text:
            return total


def _clock_form(text: str, what: str) -> float | None:
    """`1:30:00`; or Slurm's forms with days: `2-12`, `2-12:30` and `2-12:30:00`."""
    found = re.fullmatch("(?:([0-9]{1,9})-)?([0-9]{1,9})" + _MINUTES_AND_SECONDS, text)
    if not found:
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
    if not (found[1] or found[4]):
        first, second = found[2], found[3]
        raise UsageError(
            f"{what} {text} is ambiguous; write {first}h{second}m or {first}m{second}s"
        )
    return days * DAY + hours * HOUR + minutes * MINUTE + seconds


def as_seconds(value: Any) -> Any:
    """The seconds in a `datetime.timedelta`. Any other value is left as it is."""
    return value.total_seconds() if hasattr(type(value), "total_seconds") else value


def parse_duration(value: object, what: str) -> float:
    seconds = as_seconds(value)
    if isinstance(value, str):
        if "M" in value and (found := re.fullmatch(_DECIMAL + "M[ 0-9]{0,3}", value.strip())):
            raise UsageError(
                f"{what} {brief(value)} is ambiguous; write {found[1]}m for minutes,"
                " or days, as in 30d, for months"
            )
        text = " ".join(value.lower().split())
        seconds = _clock_form(text, what) if ":" in text or "-" in text else _sum_of_units(text)
    if (seconds := _finite(seconds)) is None or seconds < 0:
        raise UsageError(
            f"{what} must be a duration such as 90s, 10m, 1h30m or 1:30:00, not {brief(value)}"
        )
    return seconds


def parse_time_limit(value: object, what: str) -> float:
    return parse_positive(parse_duration(value, what), what)


def is_endless(value: object) -> bool:
    return value.strip().lower() in _ENDLESS if isinstance(value, str) else value == FOREVER


def parse_timeout(value: object, what: str) -> float | None:
    """A time limit, or None for `unlimited`."""
    return None if is_endless(value) else parse_time_limit(value, what)


def parse_job_timeout(value: object, what: str) -> float:
    """FOREVER for `unlimited`, which overrides the farm's default as giving none does not."""
    return parse_timeout(value, what) or FOREVER


def as_time_limit(timeout: float | None) -> float | None:
    """A job's timeout as a request has it, where 0 is no limit."""
    return 0 if timeout == FOREVER else timeout


def parse_wait(value: object, what: str) -> float:
    """A duration that may also be endless."""
    if value is True or is_endless(value):
        return FOREVER
    return 0 if value is False else parse_duration(value, what)


def parse_switch(value: object, what: str) -> bool:
    if isinstance(value, int):
        return bool(value)
    if isinstance(value, str) and value.lower() in _SWITCHES:
        return bool(_SWITCHES[value.lower()])
    raise UsageError(f"{what} must be true or false, not {brief(value)}")


def format_count(number: float) -> str:
    return f"{round(number, 3):,}".removesuffix(".0")


def format_size(size: float) -> str:
    for letter, unit in (("T", TB), ("G", GB), ("M", MB), ("K", KB)):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + letter
    return f"{size:.0f}"


def format_duration(seconds: float) -> str:
    whole = max(0, int(seconds))
    if whole >= DAY:
        return f"{whole // DAY}d{whole % DAY // HOUR:02}h"
    if whole >= HOUR:
        return f"{whole // HOUR}h{whole % HOUR // MINUTE:02}m"
    if whole >= MINUTE:
        return f"{whole // MINUTE}m{whole % MINUTE:02}s"
    return f"{whole}s"
