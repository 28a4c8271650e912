"""Declaring the keys that an operation reads, and the sets of them that several share."""

from __future__ import annotations

from dataclasses import dataclass

from schedload._core.features.track_records.outcomes import UNSTARTED
from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.job_frames import read_start
from schedload._model.text import parse_name
from schedload._model.units import parse_count, parse_switch
from schedload._wire import Message


@dataclass(frozen=True)
class Arguments:
    """Make one with `needs` or `takes`, and join them with `|`."""

    readers: dict[str, keywords.Parser]
    required: tuple[str, ...] = ()

    def __or__(self, other: Arguments) -> Arguments:
        return Arguments(self.readers | other.readers, self.required + other.required)

    def read(self, frame: object, what: str) -> Message:
        """Check the known keys. Unknown keys, and those that are nil, are left out."""
        return keywords.read_map(frame, what, self.readers, *self.required)


def needs(**readers: keywords.Parser) -> Arguments:
    return Arguments(readers, tuple(readers))


def takes(**readers: keywords.Parser) -> Arguments:
    return Arguments(readers)


def parse_maps(value: object, what: str) -> list[Message]:
    """The handler reads each map, in steps, since the list may be long."""
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise UsageError(f"{what} must be a list of maps")
    return value


def parse_names(value: object, what: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise UsageError(f"{what} must be a list of names")
    return value


def parse_elapsed(value: object, what: str) -> float:
    """A run time that is not a number becomes -1. That is ignored, and the outcome still counts."""
    return value if isinstance(value, int | float) else -1


def _parse_parts(value: object, what: str) -> list[object]:
    if not isinstance(value, list) or not 1 <= len(value) <= keywords.MAX_PARTS:
        raise UsageError(f"a request has 1 to {keywords.MAX_PARTS} parts")
    return value


SELECTION = takes(**keywords.WIRE_SELECTION)
REQUEST = takes(**keywords.WIRE_HOLD, parts=_parse_parts)
# What a client hears while it waits, and if it gets no host.
FEEDBACK = takes(progress=parse_switch, explain=parse_switch)
HOLD = needs(key=parse_name) | takes(user=parse_name)
HOLD_RELEASE = HOLD | takes(
    session=parse_name,
    outcome=keywords.Choice((*keywords.OUTCOMES, UNSTARTED)),
    elapsed=parse_elapsed,
)
START_JOB = needs(
    key=parse_name, session=parse_name, serial=parse_count, epoch=parse_name, job=read_start
)
END_JOB = needs(id=parse_name, session=parse_name, endings=parse_maps)
