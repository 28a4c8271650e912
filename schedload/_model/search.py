"""Searching jobs. A search matches words and their beginnings, in any letter case."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from schedload._model.errors import UsageError
from schedload._model.text import parse_text
from schedload._model.units import brief

_LONGEST_SEARCH = 200
_WORD = re.compile(r"[^\W_]+")


def words_in(text: str) -> str:
    """Its runs of letters and digits, with one space between them."""
    return " ".join(_WORD.findall(text.casefold()))


def parse_search(value: object, what: str) -> list[str]:
    """The phrases that must all be found. `a/b.txt` is one phrase of three words."""
    terms = parse_text(value, what, limit=_LONGEST_SEARCH).split()
    if not (phrases := list(filter(None, map(words_in, terms)))):
        raise UsageError(f"{what} needs a letter or a digit, and {brief(value)} has none")
    return phrases


def labels_of(job: Mapping[str, Any]) -> str:
    """What is searched in a job or a hold, beside its command."""
    texts = [*map(job.get, ("id", "key", "user", "app", "comment")), *job["hostnames"]]
    return " ".join(filter(None, texts))


def has_phrases(texts: Iterable[str], phrases: Iterable[str]) -> bool:
    words = [" " + words_in(text) for text in texts]
    return all(any(" " + phrase in its for its in words) for phrase in phrases)
