"""What a report of use is made of, for the chooser and the client alike."""

from __future__ import annotations

from schedload._model.errors import UsageError
from schedload._model.units import brief

KINDS = ("user", "account", "host", "app", "licence", "farm")
DEFAULT_KINDS = KINDS[:4]
RESOURCES = ("cpu", "mem", "gpu", "licence")
# In seconds, and then in units of the resource times seconds.
AMOUNTS = (
    "covered",
    *(f"{name}_{how}" for name in RESOURCES for how in ("held", "used", "unused", "total")),
)
MAX_STEPS = 2000
MAX_ROWS = 100_000


def parse_kind(value: object, what: str) -> str:
    kind = "licence" if value == "license" else value
    if not isinstance(kind, str) or kind not in KINDS:
        raise UsageError(f"{what} must be one of {', '.join(KINDS)}, not {brief(value)}")
    return kind
