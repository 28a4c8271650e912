"""The keywords of a request and how each is read. Flags, the library and frames share them."""

from __future__ import annotations

from schedload._model.errors import UsageError
from schedload._model.fields import MAX_CPUS, MAX_GPUS, class_field, parse_field_name
from schedload._model.text import parse_name, parse_text
from schedload._model.units import (
    brief,
    parse_count,
    parse_duration,
    parse_number,
    parse_positive,
    parse_size,
    parse_switch,
    parse_wait,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    Parser = Callable[[object, str], Any]

# One slot on every host of the largest farm.
MAX_SLOTS = 10_000
MAX_PARTS = 32
MAX_LISTED = 100
MAX_CANDIDATES = 50_000
EVERY_CPU = -1

OUTCOMES = ("ok", "failed", "timeout")
PLATFORM_LEVELS = ("coarse", "fine")


def _items(value: object, what: str, limit: int) -> list[object]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset):
        raise UsageError(f"{what} must be a list, not {brief(value)}")
    if len(items) > limit:
        raise UsageError(f"{what} has {len(items)} entries; the limit is {limit}")
    return list(items)


def _classes(value: object, what: str) -> tuple[str, ...]:
    return tuple(sorted({class_field(name) for name in _items(value, what, MAX_LISTED)}))


def parse_field_names(value: object, what: str) -> tuple[str, ...]:
    return tuple(parse_field_name(name) for name in _items(value, what, MAX_LISTED))


def parse_host(value: object, what: str) -> str:
    """A name to look up. It need not be a valid one: then it is simply not found."""
    return parse_text(value, what, limit=253)


def parse_hosts(value: object, what: str) -> tuple[str, ...]:
    names = _items(value, what, MAX_CANDIDATES)
    return tuple(dict.fromkeys(parse_host(name, what).lower() for name in names))


def _expression(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be the text of an expression, not {brief(value)}")
    return value


def parse_load(value: object, what: str) -> float:
    load = parse_number(value, what)
    if load != EVERY_CPU and not 0 <= load <= MAX_CPUS:
        raise UsageError(f"{what} must be 0 to {MAX_CPUS}, or -1 for every CPU, not {brief(value)}")
    return round(load, 3)


def parse_use(value: object, what: str) -> tuple[tuple[str, int], ...]:
    """Counters as `{"vcs": 1}`, `"vcs=1,sim=2"` or a list of such text. A bare name is one."""
    if isinstance(value, dict):
        pairs = _items(list(value.items()), what, MAX_LISTED)
    else:
        pairs = []
        for item in _items(value, what, MAX_LISTED):
            if not isinstance(item, str):
                pairs.append(item)
                continue
            for word in item.split(",", MAX_LISTED):
                name, equals, amount = word.partition("=")
                pairs.append((name.strip(), amount if equals else 1))
    amounts: dict[str, int] = {}
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UsageError(f"{what} must be of the form name=count, not {brief(pair)}")
        name = parse_field_name(pair[0], f"a counter in {what}")
        if name in amounts:
            raise UsageError(f"{what} names {name} twice")
        amounts[name] = parse_count(pair[1], f"{what} {name}")
    return tuple(sorted(pair for pair in amounts.items() if pair[1]))


def one_of(choices: tuple[str, ...]) -> Parser:
    def parse(value: object, what: str) -> object:
        if value not in choices:
            raise UsageError(f"{what} must be one of {', '.join(choices)}, not {brief(value)}")
        return value

    return parse


parse_outcome = one_of(OUTCOMES)


def bounded(minimum: int, maximum: int) -> Parser:
    return lambda value, what: parse_count(value, what, minimum=minimum, maximum=maximum)


SELECTION: dict[str, Parser] = {
    "classes": _classes,
    "match": _expression,
    "allow_reserved": parse_switch,
    "pool": parse_name,
    "host": parse_host,
}
RESOURCES: dict[str, Parser] = {
    "hold_load": parse_load,
    "cpus": bounded(1, MAX_CPUS),
    "mem": parse_size,
    "gpus": bounded(0, MAX_GPUS),
    "use": parse_use,
    "bind": parse_switch,
}
# What one ResourceReq can say.
PART: dict[str, Parser] = {
    **SELECTION,
    **RESOURCES,
    "rating": _expression,
    "favor_host": parse_host,
    "max_jobs": parse_number,
    "jobs_running": lambda value, what: parse_number(value, what, minimum=0),
    "keep_idle_cpus": parse_number,
    "count": bounded(1, MAX_SLOTS),
    "distinct": parse_switch,
}
# What the library and the commands add to a part, on the wire only.
WIRE_PART: dict[str, Parser] = {
    **PART,
    "here": parse_host,
    "among": parse_hosts,
    "ranked": parse_switch,
    "avoid": parse_hosts,
    "real": parse_switch,
}
# What applies to a hold as a whole.
HOLD: dict[str, Parser] = {
    "allow_none": parse_switch,
    "hold_key": parse_name,
    "hold_time": parse_duration,
    "priority": bounded(-1_000_000, 1_000_000),
    "comment": parse_text,
    "wait": parse_wait,
    "account": parse_name,
    "app": parse_name,
    "size": parse_positive,
    "group": parse_name,
    "platform": one_of(PLATFORM_LEVELS),
}


def read_keywords(given: object, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """Type the keywords that `parsers` knows. Others, and those that are None, are left out."""
    if not isinstance(given, dict):
        raise UsageError(f"a request must be a map, not {brief(given)}")
    return {
        name: parsers[name](value, name)
        for name, value in given.items()
        if value is not None and name in parsers
    }
