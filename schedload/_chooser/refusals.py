"""The would-be reporters that are being turned away, for `status` and `doctor`."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from schedload._model.errors import Error, UsageError
from schedload._model.fields import parse_hostname
from schedload._model.messages import RefusedPeer

# A refused reporter tries again within 30 s, so one that is silent for this long has stopped.
_KEPT_SECONDS = 45
_MOST_KEPT = 1000
_LONGEST_REASON = 300


def claimed_name(hello: dict[str, Any]) -> str | None:
    """The host that a reporter's hello names, whether or not it is accepted."""
    with suppress(UsageError, KeyError, TypeError):
        return parse_hostname(hello["const"]["hostname"], "hostname")
    return None


class Refusals:
    def __init__(self) -> None:
        # By address and host name, oldest first. Before its hello, a peer has no name.
        self._latest: dict[tuple[str, str | None], tuple[float, str, str]] = {}

    def add(self, address: str, name: str | None, error: Error, now: float) -> None:
        self._latest.pop((address, name), None)
        self._latest[address, name] = now, str(error)[:_LONGEST_REASON], error.cause or error._code
        if len(self._latest) > _MOST_KEPT:
            del self._latest[next(iter(self._latest))]

    def clear(self, address: str, name: str | None) -> None:
        self._latest.pop((address, name), None)
        self._latest.pop((address, None), None)

    def rows(self, now: float) -> list[RefusedPeer]:
        return [
            {"address": address, "hostname": name, "reason": reason, "cause": cause}
            for (address, name), (when, reason, cause) in self._latest.items()
            if now - when < _KEPT_SECONDS
        ]
