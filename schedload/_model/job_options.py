"""The options of a job or a batch that are not keywords of its request."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.text import parse_name
from schedload._model.units import (
    FOREVER,
    brief,
    is_endless,
    parse_count,
    parse_duration,
    parse_switch,
)

MAX_ARRAY = 100_000
_LARGEST_INDEX = 10**9 - 1
_MOST_DEPENDENCIES = 10_000
# Linux passes no longer argument to a shell.
LONGEST_COMMAND = 128 * 1024 - 1


def parse_job_name(value: object, what: str) -> str:
    """In a batch it names files, beside those that are named by their lines' numbers."""
    if not re.fullmatch(r"\w[\w.+=@,-]*", name := str(value)) or len(name.encode()) > 128:
        raise UsageError(
            f"{what} must be up to 128 letters, digits and _.+=@,- that start with a letter or"
            f" a digit, not {brief(value)}"
        )
    if name.isdigit():
        raise UsageError(f"{what} {name} could be taken for a line's number")
    return name


def parse_array(value: object, what: str) -> list[int]:
    """Such as `1-40`, `2-8:3` or `1,5,10-12`."""
    spans = []
    for item in str(value).split(","):
        found = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9})(?::([0-9]{1,9}))?)?\s*", item)
        if not found:
            hint = "; --max-jobs limits how many run at once" if "%" in item else ""
            raise UsageError(
                f"{what} must be like 1-40, 2-8:3 or 1,5,9, with numbers up to {_LARGEST_INDEX:,},"
                f" not {brief(value)}{hint}"
            )
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if last < first or not step:
            raise UsageError(f"{what} {item.strip()} must count upwards")
        spans.append(range(first, last + 1, step))
    if (count := sum(map(len, spans))) > MAX_ARRAY:
        raise UsageError(f"{what} has {count:,} jobs; the limit is {MAX_ARRAY:,}")
    indexes = [index for span in spans for index in span]
    if len(set(indexes)) < count:
        raise UsageError(f"{what} {brief(value)} has an index twice")
    return indexes


def _array(value: object, what: str) -> str:
    parse_array(value, what)
    return str(value)


def _text(value: object, what: str) -> str:
    """A future stands for its job."""
    if not isinstance(given := getattr(value, "job_id", value), str | int):
        raise UsageError(f"{what} must be text or a list of it, not {brief(value)}")
    return str(given)


def _list_of(parse: keywords.Parser) -> Callable[[object, str], list[object]]:
    """A list, or text with commas or spaces between its items."""

    def read(value: object, what: str) -> list[object]:
        given = value if isinstance(value, list | tuple | set | frozenset) else [value]
        items = [item for one in given for item in _text(one, what).replace(",", " ").split()]
        if not 0 < len(items) <= _MOST_DEPENDENCIES:
            raise UsageError(f"{what} takes 1 to {_MOST_DEPENDENCIES:,} values, not {len(items):,}")
        return [parse(item, what) for item in items]

    return read


def _command(value: object, what: str) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise UsageError(f"{what} must be a line for a shell, not {brief(value)}")
    if len(value.encode(errors="surrogateescape")) > LONGEST_COMMAND:
        raise UsageError(f"{what} is over 128 KiB; put it in a script")
    return value


def _path(value: object, what: str) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{what} must name a file")
    return value


# Each takes what a user gives, and also its own result.
OPTIONS: dict[str, keywords.Parser] = {
    "name": parse_job_name,
    "array": _array,
    **dict.fromkeys(("after", "after_any"), _list_of(parse_name)),
    "on_end": _command,
    "retries": parse_count,
    "retry_on": _list_of(keywords.bounded(1, 255)),
    "fail_fast": parse_switch,
    "timeout": lambda value, what: FOREVER if is_endless(value) else parse_duration(value, what),
    "grace": parse_duration,
    "signal": parse_name,
    "shell": parse_name,
    "max_failures": keywords.bounded(1, 2**31),
    **dict.fromkeys(("log", "output_dir"), _path),
    **dict.fromkeys(("resume", "restart"), parse_switch),
    # These are ours: how many of a batch's jobs may run at once, where its messages begin in their
    # file, and whether the failures of an earlier run start afresh.
    "at_once": keywords.bounded(1, 2**62),
    "log_offset": parse_count,
    "is_rerun": parse_switch,
}


def dependencies_of(options: Mapping[str, Any]) -> dict[str, bool]:
    """What a job waits for, each with whether that must succeed."""
    to_end = dict.fromkeys(options.get("after_any", ()), False)
    return to_end | dict.fromkeys(options.get("after", ()), True)
