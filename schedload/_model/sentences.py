"""Text that mentions times. They stay numbers, so each reader can show them in its own zone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import gmtime, strftime

# Text, or seconds since 1970.
Part = str | float

# In the year 9999. A later time is shown as this one.
LAST_DATE = 253_400_000_000


def utc(moment: float) -> str:
    return strftime("%Y-%m-%dT%H:%M:%SZ", gmtime(min(moment, LAST_DATE)))


class Sentence(str):
    """A string made of `parts`, with each time written by `show`.

    Formatting it, or adding to it, gives a plain string. To keep the times, use `sentence`.
    """

    parts: list[Part]
    _show: Callable[[float], str]

    def __new__(cls, parts: Iterable[Part], show: Callable[[float], str] = utc) -> Sentence:
        flat = [part for one in parts for part in parts_of(one)]
        text = super().__new__(cls, "".join(x if isinstance(x, str) else show(x) for x in flat))
        text.parts, text._show = flat, show
        return text

    def with_texts(self, change: Callable[[str], str]) -> Sentence:
        """A copy in which `change` has been applied to each part that is text."""
        return Sentence((change(x) if isinstance(x, str) else x for x in self.parts), self._show)


def sentence(*parts: Part) -> Sentence:
    """Join texts, other sentences and times, as in `sentence("it ends at ", booking.end)`."""
    return Sentence(parts)


def parts_of(text: Part) -> list[Part]:
    return text.parts if isinstance(text, Sentence) else [text]


def times_in(text: str) -> dict[str, list[Part]]:
    """For the frame or row that holds `text`: the key `parts`, if the text mentions a time."""
    parts = parts_of(text)
    return {} if all(isinstance(part, str) for part in parts) else {"parts": parts}


class Advice(str):
    """A text and then how to act on it with a flag. A page, which has no flags, shows `plain`."""

    plain: str

    def __new__(cls, text: str, with_a_flag: str = "", on_a_page: str = "") -> Advice:
        advice = super().__new__(cls, text + with_a_flag)
        advice.plain = text + on_a_page
        return advice
