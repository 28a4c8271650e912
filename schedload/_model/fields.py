"""What a host's fields may be called and hold."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal

from schedload._model.errors import UsageError
from schedload._model.text import parse_text
from schedload._model.units import (
    MAX_NUMBER,
    MB,
    as_number,
    brief,
    format_size,
    not_negative,
    parse_count,
    parse_number,
    parse_size,
    parse_switch,
)

Fields = dict[str, Any]

# A host with 16 GPUs, 20 file systems and a dozen sensors has about 300.
MAX_FIELDS = 1000
MAX_GPUS = 256
MAX_CPUS = 1_000_000
# The most CPUs that a Linux kernel supports.
MAX_BOUND_CPUS = 8192

DERIVED_FIELDS = frozenset({"adj_load", "free_cpus", "rating", "rating_text"})
LOAD_FIELDS = ("total_load", "report_load", "fixed_load", "total_pctcpu")
# The two ways to close a host. Each is a field that holds 0 or a text, and has others beside it.
RESERVED, DRAINED = "reserved", "drained"
CLOSURES = {
    kind: (kind, f"{kind}_by", f"{kind}_at", f"{kind}_id", f"{kind}_until")
    for kind in (RESERVED, DRAINED)
}
CLOSURE_FIELDS = frozenset(CLOSURES[RESERVED] + CLOSURES[DRAINED])
# These are text, whatever they spell.
LABEL_FIELDS = ("osname", "osvers", "archname", "cpu_model", "distro", "libc", "pool")

_FALSE_WORDS = ("false", "no", "off")
_CLOSURE_TIMES = ("reserved_at", "reserved_until", "drained_at", "drained_until")
_BYTE_ENDINGS = (
    "_bytes",
    "_rss",
    "mem_total",
    "mem_free",
    "mem_used",
    "swap_used",
    "swap_total",
    "total_size",
)
_AMOUNT_ENDINGS = ("_free", "_size", "_used")

_FIELD_NAME = r"(?=.{1,100}$)[0-9]*[A-Za-z_][A-Za-z0-9_.+-]*"
# These end up on ssh's command line, so nothing that a shell or ssh would interpret.
_HOST_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}"
_IPV6_ADDRESS = r"[0-9A-Fa-f]{0,4}(:[0-9A-Fa-f.]{0,15}){2,7}"


def parse_hostname(value: object, what: str) -> str:
    if isinstance(value, str) and re.fullmatch(_HOST_NAME, value):
        return value
    raise UsageError(
        f"{what} must be letters, digits, '.', '_' and '-', and not start with '-' or '.',"
        f" not {brief(value)}"
    )


def parse_address(value: object, what: str) -> str:
    if isinstance(value, str) and ":" in value and re.fullmatch(_IPV6_ADDRESS, value):
        return value
    return parse_hostname(value, what)


def parse_destination(value: object, what: str) -> str:
    """What ssh is given: an address, perhaps after `USER@`. It must not look like an option."""
    if not isinstance(value, str) or value.startswith("-"):
        return parse_address(value, what)
    user, at, address = value.rpartition("@")
    if at and not re.fullmatch(r"\w[\w.@\\$-]*", user):
        raise UsageError(f"{what} must be HOST or USER@HOST, not {brief(value)}")
    return user + at + parse_address(address, what)


def parse_field_name(value: object, what: str = "a field name") -> str:
    if isinstance(value, str) and re.fullmatch(_FIELD_NAME, value):
        return value
    raise UsageError(
        f"{what} must be up to 100 letters, digits, '_', '.', '+' and '-', and start with a letter"
        f" or with digits and a letter, not {brief(value)}"
    )


def class_field(name: object) -> str:
    """The field that puts a host in a class: `sim` and `class_sim` both give `class_sim`."""
    if not isinstance(name, str) or not name.removeprefix("class_"):
        raise UsageError(f"a class must be a name, not {brief(name)}")
    return parse_field_name("class_" + name.removeprefix("class_"), "a class")


def stands_in(fields: Fields, name: str) -> bool:
    """Whether the field `name` puts a host in the class of that name, if there is no such class."""
    is_open = name not in DERIVED_FIELDS and not fields.get("by_request")
    return is_open and bool(as_number(fields.get(name)))


def reopened(kind: str) -> Fields:
    """The change of stored fields that ends a reservation or a drain."""
    return {**dict.fromkeys(CLOSURES[kind]), kind: 0}


def without_nil(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def without_expired(fields: Fields, now: float) -> Fields:
    for kind, names in CLOSURES.items():
        if 0 < fields.get(f"{kind}_until", 0) <= now:
            fields = {name: its for name, its in fields.items() if name not in names} | {kind: 0}
    return fields


def comment_in(closure: object) -> str:
    """The value of `reserved` or `drained`, less the "user at date" that usually starts it."""
    return re.sub(r"^\S+ at \d\d-\w+ \d\d:\d\d ?", "", str(closure or ""))


def unit_of(name: str, value: object) -> Literal["bytes", "time"] | None:
    """For showing a host's field. A sensor declares no units, so for its fields this is a guess."""
    if not isinstance(value, int | float):
        return None
    if name in _CLOSURE_TIMES or name == "down_since":
        return "time"
    is_amount = name.endswith(_AMOUNT_ENDINGS)
    is_certain = name.endswith(_BYTE_ENDINGS) or (is_amount and name.startswith("fs_"))
    # A site's `scratch_free` is bytes, and its `seats_free` is not: only the value tells.
    is_likely = (is_amount or "mem" in name) and "inode" not in name and value >= MB
    return "bytes" if is_certain or is_likely else None


def as_size(name: str, value: Any) -> str | None:
    """A field's value with a unit, if it is a number of bytes."""
    return format_size(value) if unit_of(name, value) == "bytes" else None


class FalseWord(str):
    """`false`, `no` or `off` as a field's value. It is false, but is shown and sent as text."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


def _any_value(value: object, what: str) -> object:
    if isinstance(value, str):
        return parse_text(value, what)
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, int) and -2 * MAX_NUMBER <= value < 4 * MAX_NUMBER:
        return value
    raise UsageError(f"{what} must be text or a finite number, not {brief(value)}")


def _own_value(value: object, what: str) -> object:
    """Of a field that has no fixed type."""
    if isinstance(value, str) and value.lower() in _FALSE_WORDS:
        return FalseWord(value)
    return _any_value(value, what)


def _cpus(value: object, what: str) -> float:
    cpus = parse_number(value, what)
    if not 0.001 <= cpus <= MAX_CPUS:
        raise UsageError(f"{what} must be above 0 and at most {MAX_CPUS}, not {brief(value)}")
    return cpus


def _clock(value: object, what: str) -> float:
    """Ratings divide by it. 0 says that it is not known."""
    clock = not_negative(value, what)
    if 0 < clock < 1:
        raise UsageError(f"{what} is in MHz, and must be at least 1, not {brief(value)}")
    return clock


def _gpus(value: object, what: str) -> int:
    return parse_count(value, what, maximum=MAX_GPUS)


def _switch(value: object, what: str) -> int:
    return int(parse_switch(value, what))


def _label(value: object, what: str) -> str:
    return parse_text(str(_any_value(value, what)), what)


_CHECKS: dict[str, Callable[[object, str], object]] = {
    **dict.fromkeys(CLOSURE_FIELDS, _any_value),
    "hostname": parse_hostname,
    "address": parse_address,
    "cpus": _cpus,
    "physical_cpus": _cpus,
    "gpus": _gpus,
    "rating_adder": parse_number,
    "mem_total": parse_size,
    "mem_free": parse_size,
    "max_clock": _clock,
    **dict.fromkeys((*LOAD_FIELDS, *_CLOSURE_TIMES, "load_limit", "rating_mult"), not_negative),
    **dict.fromkeys(("reservable", "fake", "by_request", "load_pctcpu", "pid_track"), _switch),
    **dict.fromkeys(LABEL_FIELDS, _label),
}


@lru_cache(maxsize=4 * MAX_FIELDS)
def _check_for(name: str) -> Callable[[object, str], object]:
    parse_field_name(name)
    if name in DERIVED_FIELDS:
        raise UsageError(f"{name} is worked out by the chooser and cannot be set")
    if name.startswith("class_"):
        return _switch
    if name.startswith("counter_"):
        return parse_count
    return _CHECKS.get(name, _own_value)


def check_fields(fields: object, what: str = "fields") -> Fields:
    """Return `fields` with each value in its proper type. None, which removes a field, stays."""
    if not isinstance(fields, dict):
        raise UsageError(f"{what} must be a map of names to values, not {brief(fields)}")
    if len(fields) > MAX_FIELDS:
        raise UsageError(f"{len(fields)} fields are too many; a host may have {MAX_FIELDS}")
    checked = {}
    for name, value in fields.items():
        check = _check_for(name)
        checked[name] = None if value is None else check(value, name)
    return checked


def with_false_words(fields: Fields) -> Fields:
    """Checked fields as they were before they were sent. A FalseWord arrives as plain text."""
    return fields | {
        name: FalseWord(value)
        for name, value in fields.items()
        if type(value) is str and value.lower() in _FALSE_WORDS and name not in _CHECKS
    }


def check_settable(fields: object) -> Fields:
    """Check fields that a person sets on a running host."""
    checked = check_fields(fields)
    for name in checked:
        if name in CLOSURE_FIELDS:
            raise UsageError(f"{name} is changed by reserve, release, drain and undrain only")
        if name == "hostname":
            raise UsageError("hostname is set only when the reporter starts")
    return checked


def field_from_text(name: str, text: str) -> object:
    """Type a value that was typed: a number if it reads back unchanged as one, else text."""
    check = _check_for(name)
    if check not in (_own_value, _any_value):
        return check(text, name)
    for kind in (int, float):
        try:
            number = kind(text)
        except ValueError:
            continue
        if str(number) == text and -MAX_NUMBER <= number <= MAX_NUMBER:
            return number
    return check(text, name)


def parse_assignment(word: str) -> tuple[str, object]:
    """Read one `field=value` word."""
    name, equals, text = word.partition("=")
    if not equals:
        raise UsageError(f"expected field=value, not {brief(word)}")
    return name, field_from_text(name, text)
