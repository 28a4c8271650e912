"""How much CPU time `slpolice` allows a process."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from schedload._model.errors import UsageError
from schedload._model.messages import ProcessRow
from schedload._model.units import MINUTE, brief, parse_number


class Exemption(NamedTuple):
    pattern: re.Pattern[str]
    minutes: float


def parse_exemption(word: str) -> Exemption:
    text, _, minutes = word.rpartition("=")
    if not text:
        raise UsageError(f"expected pattern=minutes, not {brief(word)}")
    is_expression = any(char in text for char in ".?*^$")
    try:
        pattern = re.compile(text if is_expression else f"^{re.escape(text)}$")
    except re.error as error:
        raise UsageError(f"{brief(text)} is not a regular expression: {error}") from None
    return Exemption(pattern, parse_number(minutes, f"the minutes of {brief(text)}", minimum=0))


def is_past(process: ProcessRow, minutes: float, exemptions: Sequence[Exemption]) -> bool:
    """The last exemption that fits the program's name or the user wins. A limit of 0 is none."""
    if not minutes:
        return False
    names = (process["command"].split(" ")[0].rpartition("/")[2], process["user"])
    for exemption in exemptions:
        if any(map(exemption.pattern.search, names)):
            minutes = exemption.minutes
    return bool(minutes and process["cpu_time"] >= minutes * MINUTE)
