"""Advice on an expression that is valid, but is unlikely to do what was meant.

The client gives it, so this reads tokens and not a tree: parsing is not safe in threads, since
it must change the filters of warnings.
"""

from __future__ import annotations

import re
from functools import lru_cache

from schedload._expr.runtime import size_in

# A function's name keeps its bracket, so that it is not taken for a field.
_TOKEN = r""""[^"]*"|'[^']*'|[<>]=?|\w+\s*\(|[\w.]+|\S"""
_BUILT_IN_VERSIONS = ("osvers", "libc", "distro")
_NAME_OF_VERSION = r"(\w*_)?(ver|vers|release|kernel|driver|cuda|glibc)|\w*version"


def _is_version(field: str, literal: str) -> bool:
    is_text = literal[0] in "'\""
    if not field.isidentifier() or not (is_text or literal[0].isdigit()):
        return False
    if size_in(literal.strip("'\"")):
        return False
    if field in _BUILT_IN_VERSIONS:
        return bool(re.search("[0-9]", literal))
    if not re.search(r"[0-9]\.[0-9]", literal):
        return False
    # An amount is seldom written as 3.10.
    return is_text or bool(
        re.fullmatch(_NAME_OF_VERSION, field.lower()) or re.fullmatch(r"[1-9][0-9]*\.10", literal)
    )


@lru_cache(maxsize=64)
def version_hint(text: str) -> str | None:
    """A warning if it orders a field against something that looks like a version."""
    tokens = re.findall(_TOKEN, text)
    for left, sign, right in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if sign[0] in "<>" and (_is_version(left, right) or _is_version(right, left)):
            first, second = (
                side if side.isidentifier() else '"' + side.strip("'\"") + '"'
                for side in (left, right)
            )
            return (
                f"{left} {sign} {right} compares text or decimals, where 5.4 is above 5.10;"
                f" for versions, write version({first}) {sign} version({second})"
            )
    return None
