"""What this process knows about one of its owned holds. No I/O: `ChooserApi` acts on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from schedload._model.messages import Claim, Grant, JobStart


class OwnedJob:
    """`stop` ends the job, from any thread, and returns once it has ended."""

    __slots__ = ("start", "stop", "started_at")

    def __init__(self, start: JobStart, stop: Callable[[], None]) -> None:
        self.start = start
        self.stop = stop
        # When a chooser confirmed it.
        self.started_at: float | None = None


class OwnedHold:
    __slots__ = (
        "key", "slots", "options", "confirmed_by", "is_lost", "is_released", "is_in_doubt",
        "is_exclusive", "needs_primary", "lapses_at", "_granted_at", "_renewed_at", "jobs",
    )  # fmt: skip

    def __init__(self, options: dict[str, Any], grant: Grant) -> None:
        self.key = grant["key"]
        self.slots = grant["slots"]
        # The keywords of the hold as a whole, as they were sent.
        self.options = options
        self.confirmed_by = grant["welcome"]
        self.is_lost = self.is_released = False
        # Its grant was read after a long gap in the heartbeat, so it may have expired already.
        self.is_in_doubt = False
        # Replaced and never changed in place, since other threads read it.
        self.jobs: tuple[OwnedJob, ...] = ()
        self.is_exclusive = grant["exclusive"]
        self.needs_primary = bool(grant.get("needs_primary"))
        # While only a standby hears from this process: when the primary may end the hold.
        self.lapses_at = math.inf
        self._granted_at = self._renewed_at = monotonic()

    @property
    def hostnames(self) -> list[str]:
        return [slot["host"] for slot in self.slots]

    @property
    def may_be_lost(self) -> bool:
        return self.is_lost or monotonic() > self.lapses_at

    def note_renewal(self, hold_time: float | None) -> None:
        if hold_time is not None:
            self.options["hold_time"] = hold_time
        self._renewed_at = monotonic()

    def claim(self) -> Claim:
        claim: Any = {
            **self.options,
            "slots": self.slots,
            "exclusive": self.is_exclusive,
            "age": monotonic() - self._granted_at,
            "renewed": monotonic() - self._renewed_at,
            "epoch": self.confirmed_by["epoch"],
            "store": self.confirmed_by["store"],
        }
        if started := [(job.start, job.started_at) for job in self.jobs if job.started_at]:
            claim["jobs"] = [{**start, "age": monotonic() - at} for start, at in started]
        if self.is_lost:
            claim["released"] = True
        return claim  # type: ignore[no-any-return]
