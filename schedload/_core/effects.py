"""What the scheduler wants done. Whoever drives it empties these after each event."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._model.messages import HistoryRow

# Figures that change with every job are saved after this many seconds, and in batches.
_SAVE_DELAY = 3
_SAVE_BATCH = 50


class ResourceEvent(NamedTuple):
    host: str
    event: str
    key: str
    user: str
    free_cpus: int
    free_mem: int


class Effects:
    def __init__(self, *, wall_offset: float = 0) -> None:
        # Added to the scheduler's monotonic time, this gives the time of day.
        self.wall_offset = wall_offset
        # Records for the store; None deletes. With `durable`, they must survive a power cut.
        self.changes: dict[str, Any] = {}
        self.durable = False
        # Frames for reporters, each with the key of its host.
        self.requests: deque[tuple[str, dict[str, Any]]] = deque()
        # Slots whose processes their reporters should begin to report.
        self.watches: deque[tuple[Hold, Slot]] = deque()
        # Rows for the history.
        self.endings: deque[HistoryRow] = deque()
        # The keys of hosts whose reporters should store a reservation or a drain, or its end.
        self.hand_overs: deque[str] = deque()
        # Events for the history: the event, the host's name, a remark, and the user who caused it.
        self.host_events: deque[tuple[str, str, str, str | None]] = deque(maxlen=20_000)
        # None while nobody keeps a resource log.
        self.resource_events: deque[ResourceEvent] | None = None
        # Events for the log and `status`: a code, and a text.
        self.notes: deque[tuple[str, str]] = deque(maxlen=10_000)
        # Bugs that were met and contained, for the log.
        self.errors: deque[Exception] = deque(maxlen=10)
        self._later: OrderedDict[str, tuple[float, Callable[[str], Any]]] = OrderedDict()

    def unwatch(self, host: HostState, job: str) -> None:
        self.requests.append((host.key, {"op": "unwatch", "job": job}))

    def note(self, code: str, text: str) -> None:
        self.notes.append((code, text))

    def note_damage(self, text: str) -> None:
        self.note("damaged", text)

    def record_event(self, event: str, name: str, text: str = "", user: str | None = None) -> None:
        self.host_events.append((event, name, text, user))

    def record_ending(self, row: HistoryRow) -> None:
        """The store keeps the row until the history has it, so that a crash loses none."""
        self.changes["ended/" + row["id"]] = row
        self.endings.append(row)

    def save_later(self, key: str, read: Callable[[str], Any], now: float) -> None:
        """Save `read(key)` soon. A crash before then loses only a little history."""
        if key not in self._later:
            self._later[key] = (now + _SAVE_DELAY, read)

    def save_due(self, now: float, *, everything: bool = False) -> None:
        for _ in range(len(self._later) if everything else min(len(self._later), _SAVE_BATCH)):
            key, (due, read) = next(iter(self._later.items()))
            if due > now and not everything:
                return
            del self._later[key]
            self.changes[key] = read(key)

    def log_resources(self, host: HostState, event: str, key: str = "", user: str = "") -> None:
        if self.resource_events is not None:
            self.resource_events.append(
                ResourceEvent(host.name, event, key, user, host.free_cpus, host.free_mem)
            )
