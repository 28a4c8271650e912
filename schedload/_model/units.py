"""Sizes, durations, counts and switches: from what people type, and back to what they read."""

from __future__ import annotations

import re

from schedload._model.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KB, MB, GB, TB = 1024, 1024**2, 1024**3, 1024**4
MINUTE, HOUR, DAY = 60, 3600, 86400
FOREVER = float("inf")

# msgpack carries no integer beyond 64 bits, and nothing real comes near this.
MAX_NUMBER = 2**62

_SIZE_UNITS = {"": 1, "k": KB, "m": MB, "g": GB, "t": TB, "p": 1024 * TB}
_DURATION_UNITS = {"": 1, "s": 1, "m": MINUTE, "h": HOUR, "d": DAY}
_SWITCHES = {"1": 1, "true": 1, "yes": 1, "on": 1, "0": 0, "false": 0, "no": 0, "off": 0}
_DECIMAL = r"([0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+) ?"


def brief(value: object) -> str:
    """Quote a rejected value for a message, however long it is."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if -MAX_NUMBER <= value <= MAX_NUMBER else None


def as_number(value: Any) -> Any:
    """The number that text such as `41.50` or `007` spells. Any other value is left as it is."""
    if type(value) is not str or value.strip("+-.0123456789eE"):
        return value
    try:
        number = float(value)
        if value.lstrip("+-").isdigit() and abs(number) <= MAX_NUMBER:
            return int(value)
    except ValueError:
        return value
    return number if number - number == 0 else value


def _scaled(value: object, unit_pattern: str, units: dict[str, int]) -> float | None:
    if isinstance(value, str):
        found = re.fullmatch(_DECIMAL + unit_pattern, value.strip().lower())
        value = float(found[1]) * units[found[2] or ""] if found else None
    number = _finite(value)
    return None if number is None or number < 0 else number


def parse_number(value: object, what: str, *, minimum: float = -MAX_NUMBER) -> float:
    try:
        number = _finite(float(value) if isinstance(value, str) else value)
    except ValueError:
        number = None
    if number is None:
        raise UsageError(f"{what} must be a number, not {brief(value)}")
    if number < minimum:
        raise UsageError(f"{what} must be at least {minimum:g}, not {brief(value)}")
    return int(number) if number == int(number) else number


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
    size = _scaled(value, "(?:([kmgtp])(?:i?b)?|b)?", _SIZE_UNITS)
    if size is None:
        raise UsageError(f"{what} must be a size such as 512M or 8G, not {brief(value)}")
    return int(size)


def parse_duration(value: object, what: str) -> float:
    seconds = _scaled(value, "([smhd])?", _DURATION_UNITS)
    if seconds is None:
        raise UsageError(f"{what} must be a duration such as 90s, 10m or 2h, not {brief(value)}")
    return seconds


def parse_time_limit(value: object, what: str) -> float:
    return parse_positive(parse_duration(value, what), what)


def parse_wait(value: object, what: str) -> float:
    """A duration that may also be endless."""
    if value is True or value in (FOREVER, "forever", "inf"):
        return FOREVER
    return 0 if value is False else parse_duration(value, what)


def parse_switch(value: object, what: str) -> bool:
    if isinstance(value, int):
        return bool(value)
    if isinstance(value, str) and value.lower() in _SWITCHES:
        return bool(_SWITCHES[value.lower()])
    raise UsageError(f"{what} must be true or false, not {brief(value)}")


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
