"""Regular expressions, for the modules that `import schedload` loads. A plain pick needs none."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from re import Match


def fullmatch(pattern: str, text: str) -> Match[str] | None:
    import re

    return re.fullmatch(pattern, text)


def sub(pattern: str, replacement: str, text: str) -> str:
    import re

    return re.sub(pattern, replacement, text)
