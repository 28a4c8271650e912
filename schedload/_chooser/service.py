"""One chooser's state: the scheduler, its clock, and carrying out what the scheduler asks for."""

from __future__ import annotations

import logging
import math
import os
import time
from collections import deque
from typing import TYPE_CHECKING

import trio

from schedload._chooser.config import Settings
from schedload._chooser.storage.sqlite import ABOUT, Changes, NoStore, Store, new_about
from schedload._core.farm import Farm
from schedload._core.recovery import restore
from schedload._core.request import Part
from schedload._model.errors import NotLeaderError

if TYPE_CHECKING:
    from schedload._chooser.auth.tokens import Tokens
    from schedload._chooser.metrics import Metrics
    from schedload._chooser.reporters import Reporter
    from schedload._chooser.resource_log import ResourceLog
    from schedload._chooser.session import Session

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
# A gap between ticks this long means that the chooser itself was stopped or starved.
_STALL_SECONDS = 1
_RECENT_EVENTS = 100


class Service:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.settings = settings
        self.nursery = nursery
        self.tokens: Tokens | None = None
        self.metrics: Metrics | None = None
        self.resource_log: ResourceLog | None = None
        self.reporters: dict[str, Reporter] = {}
        self.sessions: set[Session] = set()
        self.events: deque[tuple[float, str]] = deque(maxlen=_RECENT_EVENTS)
        self.started_at = trio.current_time()
        # Requests that were read before, by their bytes.
        self.known_parts: dict[bytes, tuple[Part, ...]] = {}
        self.why_not_leader = "it is starting"
        self._term: trio.CancelScope | None = None
        self.store: Store = NoStore()
        self.store_id = ""
        self.farm = self._new_farm()

    def _new_farm(self) -> Farm:
        offset = time.time() - trio.current_time()
        return Farm(self.settings.policy, epoch=os.urandom(4).hex(), wall_offset=offset)

    def _replace_farm(self, saved: Changes) -> None:
        """Start afresh from a store. Reporters stay connected, so their hosts carry over."""
        self.farm, now = self._new_farm(), trio.current_time()
        restore(self.farm, saved, now)
        for reporter in self.reporters.values():
            reporter.rejoin(now)
        self.known_parts.clear()
        self.set_resource_log(self.resource_log)

    def take_charge(
        self, store: Store, saved: Changes, term: trio.CancelScope | None = None
    ) -> None:
        """Begin serving clients, until the deadline of `term`, if there is one."""
        about = saved.get(ABOUT) or new_about()
        self.store, self.store_id = store, about["id"]
        self._term = term or trio.CancelScope()
        self._replace_farm(saved)
        self.farm.effects.changes[ABOUT] = about
        self.flush()
        for reporter in self.reporters.values():
            reporter.catch_up()

    def step_down(self) -> None:
        if self._term is not None:
            self._term, self.store = None, NoStore()
            self.why_not_leader = "it has just stepped down"
            for session in self.sessions:
                session.drop()
            self._replace_farm({})

    @property
    def leads_until(self) -> float:
        return self._term.deadline if self._term else -math.inf

    def check_leading(self, now: float) -> None:
        """The deadline is checked here, so a leader that was frozen grants nothing on waking."""
        if now >= self.leads_until:
            raise NotLeaderError(f"this chooser is not the leader: {self.why_not_leader}")

    def set_resource_log(self, resource_log: ResourceLog | None) -> None:
        if self.resource_log and self.resource_log is not resource_log:
            self.resource_log.close()
        self.resource_log = resource_log
        self.farm.effects.resource_events = [] if resource_log and self._term else None

    def note(self, text: str, level: int = logging.INFO) -> None:
        """Log an event, and keep it for `status`."""
        self.events.append((time.time(), text))
        log.log(level, "%s", text)

    def flush(self) -> bool:
        """Carry out the scheduler's effects, and say whether any went to the store."""
        effects = self.farm.effects
        if effects.answered:
            answered, effects.answered = effects.answered, []
            for waiter in answered:
                if waiter.wake:
                    waiter.wake()
        while effects.unwatched:
            host, job = effects.unwatched.pop()
            if reporter := self.reporters.get(host.key):
                reporter.tell({"op": "unwatch", "job": job})
        while effects.notes:
            self.note(effects.notes.popleft())
        if not effects.changes:
            return False
        changes, durable = effects.changes, effects.durable
        effects.changes, effects.durable = {}, False
        self.store.submit(changes, durable=durable)
        return True

    async def commit(self) -> None:
        if self.flush():
            await self.store.settled()

    def drop_revoked(self) -> None:
        peers: list[Session | Reporter] = [*self.sessions, *self.reporters.values()]
        for peer in peers:
            if self.tokens and not self.tokens.is_valid(peer.token):
                peer.drop()

    def refresh_tokens(self) -> None:
        if self.tokens and self.tokens.refresh():
            self.drop_revoked()

    async def keep_time(self) -> None:
        last = trio.current_time()
        while True:
            await trio.sleep(TICK_SECONDS)
            now, farm = trio.current_time(), self.farm
            if now - last > _STALL_SECONDS:
                self.note(f"this chooser stalled for {now - last:.1f} s", logging.WARNING)
                farm.discount_stall(now - last, now)
            last = now
            farm.effects.wall_offset = time.time() - now
            farm.tick(now)
            self.flush()
            self.refresh_tokens()
            self._write_resource_log()

    def _write_resource_log(self) -> None:
        events = self.farm.effects.resource_events
        if events and self.resource_log:
            self.resource_log.write(events)
            events.clear()

    def save_everything(self) -> None:
        self.farm.effects.save_due(trio.current_time(), everything=True)
        self.flush()
        self._write_resource_log()
