"""Ids of jobs, batches and bookings."""

from __future__ import annotations

import os

# Letters and digits that are easily misread are left out.
_ID_LETTERS, _ID_DIGITS = "abcdefghjkmnpqrstuvwxyz", "23456789"
_ID_LENGTH = 10


def new_id() -> str:
    """A random id. It starts with a letter, so that it is not taken for a number."""
    number = int.from_bytes(os.urandom(16))
    characters = []
    for alphabet in [_ID_LETTERS] + [_ID_LETTERS + _ID_DIGITS] * (_ID_LENGTH - 1):
        number, index = divmod(number, len(alphabet))
        characters.append(alphabet[index])
    return "".join(characters)
