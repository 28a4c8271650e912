"""Ids of jobs, batches and bookings."""

from __future__ import annotations

import os

# Without those that are easily misread.
_ID_LETTERS, _ID_DIGITS = "abcdefghjkmnpqrstuvwxyz", "23456789"
_ID_LENGTH = 10


def new_id() -> str:
    """Random, so that it needs no chooser. It starts with a letter, so it reads as no number."""
    number = int.from_bytes(os.urandom(16))
    characters = []
    for alphabet in [_ID_LETTERS] + [_ID_LETTERS + _ID_DIGITS] * (_ID_LENGTH - 1):
        number, index = divmod(number, len(alphabet))
        characters.append(alphabet[index])
    return "".join(characters)
