"""Bringing a chooser's tokens.json up to date from the farm's, when either may have changed.

A token that either file has revoked, or has dropped since slsetup last ran, ends up revoked.
Its entry stays, which keeps its name taken. A token that either file has gained is kept.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from schedload._chooser.auth.tokens import Token, today
from schedload._model.text import some_of
from schedload._model.tokens import digest_of

_MOST_NAMED = 10
# The keys of an entry in release 1.1.0.
_OLD_KEYS = ("name", "role", "sha256", "created", "host", "shared")


def mark_of(token: Token) -> str:
    """What a token is known by, also in slsetup's record, which anyone may read."""
    return digest_of(token.sha256 or token.name)[:16]


def _by_mark(tokens: Iterable[Token]) -> dict[str, Token]:
    return {mark_of(token): token for token in tokens}


def marks_by_digest(digest: str | None, installed: list[Token], farm: list[Token]) -> set[str]:
    """The farm's tokens at slsetup's last run, for a record that has only that file's hash.

    New tokens go at the end, so the start of either file may still be that one.
    """
    common = _by_mark(installed).keys() & _by_mark(farm).keys()
    for tokens in (farm, installed):
        entries = [{key: getattr(token, key) for key in _OLD_KEYS} for token in tokens]
        for count in range(len(tokens), 0, -1):
            text = json.dumps({"version": 1, "tokens": entries[:count]}, indent=2) + "\n"
            if digest_of(text) == digest:
                return {*map(mark_of, tokens[:count])}
            if mark_of(tokens[count - 1]) in common:
                break
    # It cannot be told, so any that the chooser lacks may have been revoked there. The release
    # that left no trace of revoking had no vouchers.
    return {mark_of(token) for token in farm if token.role != "voucher"}


def merge(
    installed: list[Token], farm: list[Token], known: set[str], *, prefers_farm: bool
) -> list[Token]:
    """`known` has the marks of the farm's tokens at the last run.

    `prefers_farm` decides for a token whose role or name differs between the files.
    """
    # Which token a damaged entry stands for cannot be told, so its name is left as it is.
    damaged = {token.name for token in (*installed, *farm) if token.damaged_entry}
    here, there = _by_mark(installed), _by_mark(farm)
    new = [one for mark, one in there.items() if mark not in here and one.name not in damaged]

    def merged(token: Token) -> Token:
        if token.name in damaged:
            return token
        other = there.get(mark := mark_of(token), token)
        was_dropped = mark in known and not (mark in here and mark in there)
        revoked = token.revoked or other.revoked or (today() if was_dropped else None)
        return (other if prefers_farm else token)._replace(revoked=revoked)

    return [merged(token) for token in (*installed, *new)]


def _in_words(groups: dict[str, list[Token]]) -> str:
    named = {words: [token.name for token in its] for words, its in groups.items() if its}
    return "; ".join(words.format(some_of(names, _MOST_NAMED)) for words, names in named.items())


def changes(installed: list[Token], merged: list[Token]) -> str:
    """What the merge does to the chooser's tokens."""
    before, changed = _by_mark(installed), _without(merged, installed)
    groups = {
        "add {}": [one for one in changed if not one.revoked and mark_of(one) not in before],
        "change {}": [one for one in changed if not one.revoked and mark_of(one) in before],
        "mark {} as revoked": [one for one in changed if one.revoked],
    }
    return _in_words(groups)


def differences(farm: list[Token], merged: list[Token]) -> str:
    """How the chooser's tokens in force differ from the farm's."""
    in_force, other = _by_mark(one for one in farm if not one.revoked), _without(merged, farm)
    groups = {
        "it has added or edited {}": [one for one in other if not one.revoked],
        "it has revoked {}": [one for one in other if one.revoked and mark_of(one) in in_force],
    }
    return _in_words(groups)


def _without(tokens: list[Token], others: list[Token]) -> list[Token]:
    unwanted = set(others)
    return [token for token in tokens if token not in unwanted]
