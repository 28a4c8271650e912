"""The clients that own holds, and whether they are still there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from schedload._core.holds.hold import Hold
from schedload._core.request import Request
from schedload._core.timers import Timers

# After its connection closes, an owner that is in fact alive has this long to come back.
DEATH_SECONDS = 1.0
_RECHECK_SECONDS = 0.2
# Owners beat each second, or less often when there are thousands of them.
_BEATS_A_SECOND = 1000
_MISSED_BEATS = 3


@dataclass(slots=True, eq=False)
class Owner:
    identity: tuple[str, str]
    holds: dict[str, Hold] = field(default_factory=dict)
    heard_at: float = 0
    patience: float = 0
    # How many holds it has lost. When this changes, the owner asks which.
    lapses: int = 0
    # For the driver: the connection on which it last sent a heartbeat.
    heartbeat_channel: object = None

    @property
    def lapses_at(self) -> float:
        return self.heard_at + self.patience


class Owners:
    def __init__(self) -> None:
        self._owners: dict[tuple[str, str], Owner] = {}
        self._timers: Timers[Owner] = Timers()
        # When to look at each owner that has asked for room for a job.
        self._submitters: Timers[Owner] = Timers()

    @property
    def beat_seconds(self) -> float:
        return max(1, len(self._owners) / _BEATS_A_SECOND)

    def __len__(self) -> int:
        return len(self._owners)

    def find(self, user: str, session: str | None) -> Owner | None:
        return self._owners.get((user, session)) if session else None

    def is_alive(self, user: str, session: str | None, now: float) -> bool:
        owner = self.find(user, session)
        return owner is not None and owner.lapses_at > now

    def heard(self, user: str, session: str, now: float, patience: float) -> Owner:
        """Note a sign of life, after which the owner may be silent for `patience`."""
        owner = self._owners.get((user, session))
        if owner is None:
            owner = self._owners[user, session] = Owner((user, session))
        if patience != owner.patience:
            self._timers.set(owner, now + patience)
        owner.heard_at, owner.patience = now, patience
        return owner

    def note_request(self, request: Request, now: float) -> None:
        """A request is a sign of life too. It can come back from a standby before the beats do."""
        if owner := self.find(request.caller.user, request.session):
            owner.heard_at = max(owner.heard_at, now)
            if request.job_id and owner not in self._submitters:
                self._submitters.set(owner, now + _MISSED_BEATS)

    def stalled(self, now: float) -> Iterator[Owner]:
        """The submitters that have fallen silent, as when they are stopped or their lid is shut."""
        for owner in self._submitters.due(now):
            stalls_at = owner.heard_at + _MISSED_BEATS * self.beat_seconds
            if stalls_at <= now:
                yield owner
            else:
                self._submitters.set(owner, stalls_at)

    def add(self, hold: Hold, session: str, now: float, patience: float) -> None:
        owner = self._owners.get((hold.user, session))
        (owner or self.heard(hold.user, session, now, patience)).holds[hold.key] = hold

    def discount_stall(self, stall: float, now: float) -> None:
        for owner in self._owners.values():
            owner.heard_at = min(now, owner.heard_at + stall)

    def lapsed(self, now: float) -> Iterator[Hold]:
        """Holds whose owner is gone, unless a reporter follows their job. End each one."""
        for owner in self._timers.due(now):
            for hold in list(owner.holds.values()):
                # The owner may come back while the caller ends its holds.
                if owner.lapses_at > now:
                    break
                # Its process may have been attached through another chooser.
                slots = enumerate(hold.slots)
                is_seen = any(slot.host.runs_job(hold.job_name(rank)) for rank, slot in slots)
                if not is_seen and not any(job.is_supervised for job in hold.jobs):
                    yield hold
            if owner.lapses_at > now:
                self._timers.set(owner, owner.lapses_at)
            elif owner.holds:
                self._timers.set(owner, now + _RECHECK_SECONDS)
            else:
                del self._owners[owner.identity]
