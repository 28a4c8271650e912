"""Showing times in this process's zone, which a chooser does not know."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from schedload._model.sentences import LAST_DATE, Part, Sentence

WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def show_time(moment: float) -> str:
    """In a form that `times.parse_time` reads back."""
    local = time.localtime(min(moment, LAST_DATE))
    clock = time.strftime("%Y-%m-%d %H:%M:%S %Z" if local.tm_sec else "%Y-%m-%d %H:%M %Z", local)
    return f"{WEEKDAYS[local.tm_wday][:3].title()} {clock}"


def local_sentence(*parts: Part) -> Sentence:
    return Sentence(parts, show_time)


def local_text(row: Mapping[str, Any]) -> Sentence:
    """The text of a notice, or of an error's frame."""
    return local_sentence(*row.get("parts", [row["message"]]))


def away_text(away: Mapping[str, Any]) -> Sentence:
    """Of a job's `away`."""
    return local_sentence(f"its spool on {away['host']} has been away since ", away["since"])
