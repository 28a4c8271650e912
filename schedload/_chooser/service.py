"""One chooser's state: the scheduler, its clock, and carrying out what the scheduler asks for."""

from __future__ import annotations

import logging
import os
import time
from collections import Counter, OrderedDict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Protocol

import trio

from schedload._chooser.auth.tokens import Token, Tokens
from schedload._chooser.config import Settings
from schedload._chooser.history import History
from schedload._chooser.refusals import Refusals
from schedload._chooser.reporter import Reporter
from schedload._chooser.resource_log import ResourceLog
from schedload._chooser.storage.sqlite import NoStore, Packed, Store, Writes, packed
from schedload._chooser.timekeeper import Timekeeper
from schedload._chooser.usage_log import UsageLog
from schedload._core.farm import Farm
from schedload._core.features.metering.gaps import PROGRESS
from schedload._core.hosts.membership import last_report
from schedload._core.hosts.table import not_connected
from schedload._core.request import Part
from schedload._core.store_format import ABOUT, read_about
from schedload._core.work import T, Work, finish
from schedload._model.backups import HISTORY, USAGE
from schedload._model.errors import Error, NotLeaderError
from schedload._model.fields import Fields
from schedload._version import __version__
from schedload._wire import PROTOCOL_VERSION, REVISION, Message

log = logging.getLogger(__name__)

# A reporter's welcome. A client's has more keys.
WELCOME: Message = {
    "op": "welcome",
    "version": PROTOCOL_VERSION,
    "revision": REVISION,
    "software": __version__,
}

TICK_SECONDS = 0.05
# Long work lets other clients in this often.
SLICE_SECONDS = 0.001
# A gap between ticks this long means that the chooser itself was stopped or starved.
_STALL_SECONDS = 1
_RECENT_EVENTS = 100
_LOG_ROWS_A_STEP = _DROPS_A_STEP = 100
# etcd keeps this many rows of the history, so that a new leader knows the latest jobs.
_REPLICATED_ENDINGS = 2000


class Peer(Protocol):
    """A connected client or reporter."""

    token: Token | None

    def drop(self) -> None: ...


class PickMeter(Protocol):
    def decided(self, seconds: float) -> None: ...

    def answered(self, outcome: str) -> None: ...


class Service:
    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.settings = settings
        self.nursery = nursery
        self.tokens: Tokens | None = None
        self.metrics: PickMeter | None = None
        self.resource_log: ResourceLog | None = None
        self.reporters: dict[str, Reporter] = {}
        self.refusals = Refusals()
        self.sessions: set[Peer] = set()
        # The time, code and text of each.
        self.events: list[tuple[float, str, str]] = []
        # `trio.current_time`, at a third of its cost, for the code that every request runs.
        self.now = trio.lowlevel.current_clock().current_time
        self.started_at = self.now()
        self.clock = Timekeeper(partial(self.note, level=logging.WARNING, code="clock"))
        # A cache of the parts of requests, by their packed bytes.
        self.known_parts: dict[bytes, tuple[Part, ...]] = {}
        self.why_not_leader = "it is starting"
        # The address of the chooser that leads instead, if that is known.
        self.leader: str | None = None
        self._is_leading = False
        # With etcd, the lead ends at this scope's deadline.
        self._term: trio.CancelScope | None = None
        self._long_work = trio.Lock()
        self._is_serving_queue = self._is_ticking = False
        self.store: Store = NoStore()
        self.store_id = ""
        # With etcd: reads the stored records of one kind, whether or not this chooser leads.
        self.read_shared: Callable[[str], Awaitable[Writes]] | None = None
        # For a leader with etcd: says why etcd will fill, if nobody compacts it.
        self.why_uncompacted: Callable[[], Awaitable[str | None]] | None = None
        # A chooser.db that is not used, because etcd has a store.
        self.ignored_file: Path | None = None
        # For a backup: its lock, a reader of all the records, and those that have changed since.
        self.backing_up = trio.Lock()
        self.read_pages: Callable[[], AsyncIterator[Packed]] | None = None
        self.changed: Packed | None = None
        # Each is called after the farm has been replaced by one from a store.
        self.on_taking_charge: list[Callable[[], None]] = []
        self.usage = UsageLog(
            Path(settings.state_dir, USAGE), partial(self.note, code="usage"), self.clock
        )
        self.farm = self._new_farm()
        self._kept_endings: OrderedDict[str, None] = OrderedDict()
        # The ids of the jobs that the history has taken since the usage file was last written.
        self.in_history: list[str] = []
        self.history = History(
            Path(settings.state_dir, HISTORY),
            partial(self.note, code="history"),
            self._note_in_history,
            self.clock,
        )

    def _new_farm(self) -> Farm:
        offset = self.clock.offset()
        epoch = os.urandom(4).hex()
        return Farm(self.settings.policy, epoch=epoch, wall_offset=offset, sums=self.usage.sums)

    def _replace_farm(self, saved: Writes) -> None:
        """Start afresh from a store. Reporters stay connected, so their hosts carry over."""
        self.farm, now = self._new_farm(), trio.current_time()
        self._kept_endings.clear()
        self.in_history = []
        self.usage.sums.others.clear()  # The next leader counts the jobs in these from the store.
        self.farm.restore(saved, now)
        self.farm.calendar.possible_jump = self.clock.possible_jump
        for reporter in self.reporters.values():
            old = reporter.host
            reporter.host = self.farm.join(
                last_report(old), old.heard_at, interval=old.interval, topology=old.topology
            )
        self.known_parts.clear()
        self.set_resource_log(self.resource_log)

    def take_charge(
        self, store: Store, saved: Writes, term: trio.CancelScope | None = None
    ) -> None:
        """Begin serving clients, until the deadline of `term`, if there is one."""
        about = read_about(saved, os.urandom(8).hex(), partial(self.note, code="damaged"))
        self.store, self.store_id = store, about["id"]
        self._is_leading, self._term, self.leader = True, term, None
        self.clock.resume(saved)
        self._replace_farm(self.usage.with_progress(saved, self.store_id))
        self.farm.effects.changes[ABOUT] = about
        self.clock.save(self.farm)
        if PROGRESS not in saved:
            self.farm.effects.changes[PROGRESS] = self.farm.hold_meter.gaps.next_write()
        for call in self.on_taking_charge:
            call()
        self.flush()
        for reporter in self.reporters.values():
            self.bring_up_to_date(reporter)

    def step_down(self) -> None:
        if self._is_leading:
            self._is_leading, self.store = False, NoStore()
            self.leader, self.why_not_leader = None, "it has just stepped down"
            for session in self.sessions:
                session.drop()
            self._replace_farm({})

    def is_leading(self, now: float) -> bool:
        """This checks the lease's deadline, so a leader that was frozen grants nothing later."""
        return self._is_leading and (self._term is None or now < self._term.deadline)

    def check_leading(self, now: float) -> None:
        if not self.is_leading(now):
            why = self.why_not_leader
            raise NotLeaderError(
                f"this chooser is not the leader: {why}",
                leader=self.leader,
                why=why,
                ignored_store=self.ignored_store,
            )

    @property
    def ignored_store(self) -> str | None:
        if self.ignored_file and os.path.exists(self.ignored_file):
            return f"{self.ignored_file} is ignored, since etcd has a store already"
        return None

    def set_resource_log(self, resource_log: ResourceLog | None) -> None:
        if self.resource_log and self.resource_log is not resource_log:
            self.resource_log.close()
        self.resource_log = resource_log
        self.farm.effects.resource_events = deque() if resource_log and self._is_leading else None

    def note(self, text: str, level: int = logging.INFO, *, code: str) -> None:
        """Log an event, and keep it for `status`. Those of the commonest code are dropped first."""
        self.events.append((self.clock.wall(), code, text))
        if len(self.events) > _RECENT_EVENTS:
            codes = [code for _, code, _ in self.events]
            del self.events[codes.index(Counter(codes).most_common(1)[0][0])]
        log.log(level, "%s", text)

    def record(self, event: str, hostname: str, user: str | None = None, text: str = "") -> None:
        """Put an event in the history."""
        if self._is_leading:
            self.history.add_event(event, hostname, user, text)

    def _note_in_history(self, job_id: str) -> None:
        if not isinstance(self.store, NoStore):
            self.in_history.append(job_id)

    def drop_endings(self, job_ids: list[str]) -> Work[None]:
        """The history and the usage file have these jobs, so the store need no longer keep them."""
        kept, effects = self._kept_endings, self.farm.effects
        for count, job_id in enumerate(job_ids, 1):
            kept[job_id] = None
            if len(kept) > (_REPLICATED_ENDINGS if self.settings.etcd else 0):
                effects.changes["ended/" + kept.popitem(last=False)[0]] = None
            if not count % _DROPS_A_STEP:
                self.flush()
                yield

    @property
    def is_stopping(self) -> bool:
        return self.nursery.cancel_scope.cancel_called

    async def run(
        self,
        work: Work[T],
        between: Callable[[], Awaitable[None]] | None = None,
        *,
        is_brief: bool = False,
    ) -> T:
        """Do the scheduler's work in slices. Only the chooser's own stopping cuts it short.

        `between` is called after each slice. If the work `is_brief`, the caller flushes at its end.
        """
        try:
            next(work)
            ends_at = time.perf_counter() + SLICE_SECONDS
            while True:
                next(work)
                if time.perf_counter() > ends_at:
                    await (self._give_way() if is_brief else self.pause())
                    if between:
                        await between()
                    ends_at = time.perf_counter() + SLICE_SECONDS
        except StopIteration as finished:
            result: T = finished.value
            return result

    async def pause(self) -> None:
        """End a slice. However much long work there is, one slice runs between others' turns."""
        self.farm.catch_up()
        self.flush()
        await self._give_way()

    async def _give_way(self) -> None:
        with trio.CancelScope(shield=not self.is_stopping):
            async with self._long_work:
                await trio.lowlevel.checkpoint()

    async def _serve_queue(self) -> None:
        def steps() -> Work[None]:
            while self.farm.queue_service.is_busy:
                self.farm.queue_service.step(trio.current_time())
                yield

        try:
            await self.run(steps())
        except Exception:
            log.exception("serving the queue met an internal error")
            await trio.sleep(TICK_SECONDS)
        self._is_serving_queue = False
        self.flush()

    def flush(self) -> bool:
        """Carry out the scheduler's effects, and say whether any went to the store."""
        effects = self.farm.effects
        if not self._is_serving_queue and self.farm.queue_service.is_busy and not self.is_stopping:
            self._is_serving_queue = True
            self.nursery.start_soon(self._serve_queue)
        while effects.errors:
            log.error("a waiter met an internal error", exc_info=effects.errors.popleft())
        while effects.requests:
            key, request = effects.requests.popleft()
            if reporter := self.reporters.get(key):
                reporter.tell(request)
        while effects.watches:
            hold, slot = effects.watches.popleft()
            if not hold.has_ended and (reporter := self.reporters.get(slot.host.key)):
                reporter.watch(hold, slot, checks_owners=bool(self.tokens))
        while effects.host_events:
            event, hostname, text, user = effects.host_events.popleft()
            self.record(event, hostname, user, text)
        while effects.hand_overs:
            if reporter := self.reporters.get(effects.hand_overs.popleft()):
                self.hand_over(reporter)
        while effects.endings:
            self.history.add(effects.endings.popleft())
        while effects.notes:
            code, text = effects.notes.popleft()
            self.note(text, code=code)
        if not effects.changes:
            return False
        changes, durable = effects.changes, effects.durable
        effects.changes, effects.durable = {}, False
        if self.changed is not None:
            self.changed |= packed(changes)
        self.store.submit(changes, durable=durable)
        return True

    async def commit(self) -> None:
        """Flush, and wait until the store has any changes that this gave it."""
        if self.flush():
            await self.store.settled()

    async def sync(self) -> None:
        """Like `commit`, but also wait for changes that an earlier `flush` gave to the store."""
        self.flush()
        await self.store.settled()

    def reporter_of(self, key: str) -> Reporter:
        if key not in self.reporters:
            raise not_connected(self.farm.table.name_of(key))
        return self.reporters[key]

    def processes_on(self, key: str, *, with_large: bool = False) -> list[Fields]:
        reporter = self.reporters.get(key)
        return reporter.processes(with_large=with_large) if reporter else []

    def drop_revoked(self) -> None:
        peers: list[Peer] = [*self.sessions, *self.reporters.values()]
        for peer in peers:
            if self.tokens and not self.tokens.is_valid(peer.token):
                peer.drop()

    def refresh_tokens(self) -> None:
        if self.tokens and self.tokens.refresh():
            self.drop_revoked()

    def bring_up_to_date(self, reporter: Reporter) -> None:
        """Tell a reporter what happened while it was away."""
        if reporter.host.attached:
            for hold in self.farm.ledger.on_host(reporter.host.key):
                reporter.watch_again(hold, checks_owners=bool(self.tokens))
        self.hand_over(reporter)

    def hand_over(self, reporter: Reporter) -> trio.Event | None:
        """Have a reporter store its reservation and drain, so that every chooser sees them.

        If there is anything to do, the event is set once that has been tried.
        """
        if not (reporter.host.overlay and reporter.can_administer) or self.is_stopping:
            return None
        self.nursery.start_soon(self._hand_over, reporter, done := trio.Event())
        return done

    async def _hand_over(self, reporter: Reporter, done: trio.Event) -> None:
        farm, key = self.farm, reporter.host.key
        pending = farm.calendar.pending(key)
        try:
            if fields := {name: value for one in pending.values() for name, value in one.items()}:
                self.clock.tell(reporter)
                await reporter.ask({"op": "set_stored", "fields": fields})
        except Error as error:
            log.warning("%s has not stored its reservation or drain: %s", key, error)
        else:
            for kind, its in farm.calendar.pending(key).items():
                if its is pending.get(kind):
                    farm.set_pending(kind, key, None, trio.current_time())
            self.flush()
        done.set()

    async def keep_time(self) -> None:
        last = trio.current_time()
        while True:
            await trio.sleep(TICK_SECONDS)
            now = trio.current_time()
            if now - last > _STALL_SECONDS:
                self.note(
                    f"this chooser stalled for {now - last:.1f} s", logging.WARNING, code="stall"
                )
                self.farm.discount_stall(now - last, now)
            last = now
            if not self._is_ticking:
                self._is_ticking = True
                self.nursery.start_soon(self._run_tick, now)
            self.refresh_tokens()

    async def _run_tick(self, now: float) -> None:
        try:
            await self.run(self._tick(now))
        except Exception:  # Holds must go on expiring, whatever one host or hold has caused.
            log.exception("a tick met an internal error")
        self._is_ticking = False
        self.flush()

    def _tick(self, now: float) -> Work[None]:
        farm = self.farm
        yield from self.clock.tick(farm, self.reporters, is_leading=self._is_leading)
        yield from farm.tick(now)
        yield from self._write_resource_log()

    def _write_resource_log(self) -> Work[None]:
        events = self.farm.effects.resource_events
        while events and self.resource_log:
            rows = [events.popleft() for _ in range(min(len(events), _LOG_ROWS_A_STEP))]
            self.resource_log.write(rows)
            yield

    def save_everything(self) -> None:
        now = trio.current_time()
        finish(self.farm.set_wall_offset(self.clock.offset(), now))
        self.farm.save_figures(now, everything=True)
        self.flush()
        finish(self._write_resource_log())
