"""Checking text from users and hosts, and escaping it for terminals and spreadsheets."""

from __future__ import annotations

from schedload._model.errors import UsageError
from schedload._model.units import brief, format_count

# Room for any comment or command line that a person would read.
MAX_TEXT = 1024
MAX_NAME = 128


def printable(value: object) -> str:
    """Show control characters as escapes, so that text stays on its line and off the terminal."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(printable(line) for line in text.split("\n"))


def parse_text(value: object, what: str, *, limit: int = MAX_TEXT) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{what} must be text, not {brief(value)}")
    if len(value) > limit:
        raise UsageError(f"{what} is {len(value)} characters long; the limit is {limit}")
    return value


def parse_name(value: object, what: str) -> str:
    """Short text that names something: a key, a pool, an app."""
    name = parse_text(value, what, limit=MAX_NAME)
    if not name:
        raise UsageError(f"{what} must not be empty")
    return name


def parse_any_name(value: object, what: str) -> str:
    """Like `parse_name`, but as long as a host's name may be."""
    return parse_text(value, what, limit=253) or parse_name(value, what)


def bare_token(text: str) -> str:
    """Without the spaces or quotes that pasting may bring along."""
    return text.strip().strip("'\"\u2018\u2019\u201c\u201d")


def csv_cell(value: object) -> object:
    """Stop a spreadsheet from reading text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def counts_in_words(counts: dict[str, int]) -> str:
    """Such as `1,200 ok, 3 failed`."""
    return ", ".join(f"{count:,} {words}" for words, count in counts.items() if count > 0)


def counted(number: float, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{format_count(number)} {noun}s"


def some_of(items: list[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
