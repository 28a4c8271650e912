"""Lists of hosts with ranges in them, such as `node[01-16,20],gpu3`."""

from __future__ import annotations

import itertools
import math
import re

from schedload._model.errors import UsageError
from schedload._model.keywords import MAX_NAMES
from schedload._model.units import brief

_LONGEST_NAME = 253

_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^\s,:])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")

# Numbers, and the width to which they are padded with zeros.
_Range = tuple[range, int]


def _range(item: str, word: str) -> _Range:
    found = _RANGE.fullmatch(item.strip())
    if not found:
        raise UsageError(f"the brackets in {brief(word)} must hold numbers, as in node[01-16,20]")
    first, last = int(found[1]), int(found[2] or found[1])
    if first > last:
        raise UsageError(f"the range {found[0]} in {brief(word)} runs backwards")
    return range(first, last + 1), len(found[1])


def _parse(word: str) -> tuple[list[str], list[list[_Range]]]:
    """The texts around a word's brackets, and the ranges in each."""
    pieces = _BRACKETS.split(word)
    texts = pieces[::2]
    if any("[" in text or "]" in text for text in texts):
        raise UsageError(f"{brief(word)} has an unmatched bracket")
    brackets = [[_range(item, word) for item in inside.split(",")] for inside in pieces[1::2]]
    if brackets and sum(map(len, texts)) + len(brackets) > _LONGEST_NAME:
        raise UsageError(f"{brief(word)} gives names that are too long for hosts")
    return texts, brackets


def expand_hosts(text: str) -> list[str]:
    """Split at commas, colons and spaces, and expand the brackets. Names are not checked."""
    words = [_parse(word) for word in _WORD.findall(text)]
    count = sum(
        math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets)
        for _, brackets in words
    )
    if count > MAX_NAMES:
        raise UsageError(f"{brief(text)} names too many hosts; the limit is {MAX_NAMES:,}")
    names: list[str] = []
    for texts, brackets in words:
        endings = [
            [f"{number:0{width}}{after}" for numbers, width in ranges for number in numbers]
            for ranges, after in zip(brackets, texts[1:], strict=True)
        ]
        names += map("".join, itertools.product(texts[:1], *endings))
    return names
