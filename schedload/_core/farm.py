"""The scheduler as a whole: each method is one event, after which waiters are served."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from schedload._core.bookings.booking import Booking
from schedload._core.bookings.desk import Desk
from schedload._core.clock import Jump
from schedload._core.features.metering.meter import Meter
from schedload._core.features.metering.sums import Sums
from schedload._core.features.shares import HOLD_LIMIT
from schedload._core.features.track_records.outcomes import Result
from schedload._core.holds.claims import Reconciler
from schedload._core.holds.grants import Grants
from schedload._core.holds.hold import Hold, lifetime
from schedload._core.holds.owners import DEATH_SECONDS, Owner
from schedload._core.holds.records import read_hold
from schedload._core.hosts.membership import Report
from schedload._core.hosts.state import HostState, Topology
from schedload._core.jobs.control import JobControl
from schedload._core.jobs.job import read_job
from schedload._core.jobs.table import Jobs
from schedload._core.placement.place import Placer
from schedload._core.placement.rule import Kind, Refusal
from schedload._core.policy import Policy
from schedload._core.queue.buckets import Waiter
from schedload._core.queue.reasons import Reasons
from schedload._core.queue.service import QueueService
from schedload._core.reports.explanation import Explainer
from schedload._core.reports.listings import Listings
from schedload._core.reports.resources import Resources
from schedload._core.request import Request
from schedload._core.rules import build_pipeline
from schedload._core.state import FarmState
from schedload._core.store_format import read_store, skipped
from schedload._core.work import Pace, Work, finish
from schedload._model.errors import Error, RefusedError
from schedload._model.fields import Fields
from schedload._model.messages import CopyEnding
from schedload._model.units import format_duration

# After a restart, hosts get this long to return before a request is called impossible.
_RECOVERY_SECONDS = 30
# After a restart, owners and waiters get this long to say what they held and awaited.
_SETTLING_SECONDS = 1
# A change in the wall clock's offset beyond this is a step, and not drift.
_CLOCK_STEP_SECONDS = 1
_CATCH_UP_STEPS = 6


class Farm(FarmState):
    """Anyone may read its members. Whatever may make room must then serve the queue."""

    def __init__(
        self, policy: Policy, *, epoch: str = "0", wall_offset: float = 0, sums: Sums | None = None
    ) -> None:
        """The meter adds to `sums`, which may outlast the farm."""
        sums = sums or Sums()
        super().__init__(policy, epoch, wall_offset, sums)
        # The wall clock's offset when the stored holds were last all written.
        self._stored_offset = wall_offset
        self._restored_at: float = 0
        # The seconds of the wall clock's jumps by which hosts that are down have not aged yet.
        self.ageing_lag: float = 0
        self.placer = Placer(self.table, policy, build_pipeline(self))
        self.sticky.is_offered = self.placer.is_offered
        self.placer.lender_for = self.loans.lender_for
        grants = self._grants = Grants(self)
        jobs = self._jobs = Jobs(self, grants)
        service = self.queue_service = QueueService(self, grants)
        self.reconciler = Reconciler(self, grants, jobs, service)
        self.job_control = JobControl(self, jobs, grants, service)
        self.meter = Meter(self, sums)
        self.listings = Listings(self)
        self.desk = Desk(self, self.listings)
        self.resources = Resources(self)
        self.reasons = Reasons(self, service)
        self.explainer = Explainer(self, self.reasons)

    def set_policy(self, policy: Policy, now: float) -> None:
        self.policy = self.records.policy = self.turns.policy = policy
        self.role.set_policy(policy)
        self.shares.set_policy(policy)
        self.counters.set_policy(policy, now)
        self.placer.set_policy(policy)
        self.queue_service.start_over(now)

    def restore(self, saved: Mapping[str, Any], now: float) -> None:
        """Load a store into a new farm. A damaged record is named in a note, and left as it is."""
        effects, membership, self._restored_at = self.effects, self.membership, now
        stored = read_store(saved, effects.note_damage)
        for record in stored["host"].values():
            membership.restore_host(record)
        # A host whose record is damaged counts as down, so that its bookings are still listed.
        for name in skipped(saved, stored, "host"):
            membership.restore_host({"name": name, "left_at": self.wall(now)})
        self.records.restore(stored["app"], stored["record"])
        self.credentials.restore(stored)
        self.role.restore(stored["later"])
        self.groups.restore(stored["group"])
        self.sticky.restore(stored["sticky"])
        self.usage.restore(stored)
        self._jobs.submissions.cancelled |= stored["cancelled"]
        self._jobs.plans.restore(stored, now)
        self.hold_meter.gaps.restore(stored, self.wall(now))
        effects.endings.extend(sorted(stored["ended"].values(), key=lambda row: row["ended"]))
        self.calendar.restore(stored, now)
        membership.finish_restoring(now)
        find = partial(membership.absent_entry, now=now)
        for record in stored["hold"].values():
            hold = read_hold(record, find, self.policy, effects.wall_offset, now)
            finish(self._grants.reinstate(hold, now, if_free=False))
        effects.changes.clear()
        jobs = [read_job(record) for record in stored["job"].values()]
        finish(self._jobs.restore(jobs, now, is_whole=not skipped(saved, stored, "job")))
        self.jumps.restore(stored, now)
        finish(self.calendar.tick(now))
        if saved:
            self.restarted_at, self.queue_service.is_paused = now, True

    # Hosts

    def join(
        self, report: Report, now: float, *, interval: float = 1, topology: Topology = ()
    ) -> HostState:
        name = (report.const or {}).get("hostname", "")
        self.calendar.drop_outdated(name.lower(), report.stored or {}, now)
        host = self.membership.join(report, interval=interval, topology=topology, now=now)
        self.counters.note_report(host, now, is_back=True)
        self._jobs.host_returned(host, now)
        self.queue_service.serve(now)
        return host

    def report(self, host: HostState, report: Report, now: float) -> None:
        was_slow, fields = host.slow, host.fields
        self.membership.report(host, report, now)
        if self.counters.readings:
            # A host gets a new map of fields whenever one appears or vanishes.
            self.counters.note_report(host, now, is_back=was_slow or fields is not host.fields)
        if was_slow:
            self._jobs.host_returned(host, now)
        if report.jobs or host.held_gpus:
            self._jobs.note_use(host, now)
        self.queue_service.serve(now)

    def leave(self, host: HostState, now: float) -> None:
        self.membership.leave(host, now)
        self.queue_service.serve(now)

    def forget(self, key: str, now: float) -> Work[None]:
        """Drop all that is known of a host that is down."""
        self._forget(key, now)
        yield from self.reset_records(key, None, now)

    def _forget(self, key: str, now: float) -> None:
        self.calendar.forget(key, now)
        self.membership.forget(key, now)
        self.credentials.set_reporter(key, None)
        self.role.set_list(key, None)
        self._jobs.host_forgotten(key)

    # Reservations and drains

    def book(self, booking: Booking, now: float) -> None:
        """Add the booking that `desk.fit()` returned.

        If it starts now, the caller should have its reporter store it.
        """
        self.calendar.add(booking, now)
        self.queue_service.serve(now)

    def cancel_booking(self, booking: Booking, now: float) -> None:
        self.calendar.cancel(booking, now)
        self.queue_service.serve(now)

    def set_pending(self, kind: str, key: str, fields: Fields | None, now: float) -> None:
        self.calendar.set_pending(kind, key, fields, now)
        self.queue_service.serve(now)

    def set_asked(self, booking: Booking, now: float, *, is_asked: bool) -> None:
        """Keep a host for a reservation while its reporter is asked to store that."""
        self.calendar.set_asked(booking, now, is_asked=is_asked)
        self.queue_service.serve(now)

    # Picking and waiting

    def pick(self, request: Request, now: float) -> Work[Hold | Refusal]:
        """Grant a request now, or change nothing. Follow a grant with `confirm` or `revoke`."""
        user = request.caller.user
        self.owners.note_request(request, now)
        if request.job_id or request.parent:
            self._jobs.admit(request)
        old = self.ledger.find(user, request.key)
        if old and request.session and old.request.origin == request.origin:
            return old  # The owner asked again because it missed the answer.
        if self.queue_service.is_paused and request.parts[0].query.needs.free_cpu:
            # Until owners have said what they hold, room that looks free may not be.
            return Refusal(Kind.BLOCKED, "restart", "the chooser has just restarted", version=-1)
        if request.wait:
            yield from self.queue_service.finish_serving()
        found = yield from self._grants.grant(request, request.key, now)
        if isinstance(found, Refusal):
            if found.code == HOLD_LIMIT:
                raise RefusedError(found.reason, cause="limit")
        elif waiter := self.queue.find(user, request.key):
            self.queue_service.displace(waiter, now)
        self.queue_service.serve(now)
        return found

    def pick_after(
        self, make_room: Work[None], requests: list[Request], now: float
    ) -> Work[list[Hold | None]]:
        """Do `make_room`, and grant those of one owner's requests that then have their turn.

        None of them is left waiting, and none replaces a hold or a waiter that has its key.
        """
        session = None
        if requests:
            session = requests[0].session
            self.owners.note_request(requests[0], now)
        if any(waiter.request.session != session for waiter in self.queue):
            admitted = filter(self._admits, requests)
            served = yield from self.queue_service.compete(make_room, admitted, now)
            return [served.get(request) for request in requests]
        yield from make_room
        holds: list[Hold | None] = []
        for request in requests:
            found = None
            with suppress(Error):
                if self._is_new_key(request):
                    found = yield from self.pick(request, now)
            holds.append(found if isinstance(found, Hold) else None)
            yield
        return holds

    def _is_new_key(self, request: Request) -> bool:
        user, key = request.caller.user, request.key
        return not (self.ledger.find(user, key) or self.queue.find(user, key))

    def _admits(self, request: Request) -> bool:
        if not self._is_new_key(request):
            return False
        try:
            if request.job_id:
                self._jobs.admit(request)
        except Error:
            return False
        return True

    def confirm(self, hold: Hold, now: float) -> Work[None]:
        """A new hold is safely stored, so free the one that it replaced."""
        yield from self._grants.confirm(hold, now)
        self.queue_service.serve(now)

    def revoke(self, hold: Hold, now: float) -> Work[None]:
        """A new hold cannot be stored or handed over, so put back the one that it replaced."""
        yield from self._grants.revoke(hold, now)
        self.queue_service.serve(now)

    @property
    def is_restarting(self) -> bool:
        """Whether owners or hosts are still coming back, so that a refusal may not last."""
        return self.queue_service.is_paused or self.awaits_hosts

    @property
    def is_settling(self) -> bool:
        """Whether owners and waiters have yet to say what they held and where they stood."""
        return self.queue_service.is_paused

    def withdraw(self, waiter: Waiter, now: float) -> None:
        self.queue_service.remove(waiter, now)
        self.queue_service.serve(now)

    # Holds

    def release(
        self,
        user: str,
        key: str,
        now: float,
        result: Result | None = None,
        session: str | None = None,
    ) -> Work[bool]:
        """End a user's hold or wait, and say whether there was one. `session` is its owner."""
        hold = self.ledger.find(user, key)
        if hold and session and hold.request.session != session:
            return False  # Its key has been given to a newer hold.
        waiter = None if session else self.queue.find(user, key)
        if waiter:
            self.queue_service.answer(
                waiter, RefusedError(f"the wait for hold {key} was cancelled"), now
            )
        if hold and session and hold.jobs:
            yield from self._jobs.let_go(hold, now)
        elif hold:
            yield from self._grants.end(hold, now, is_loss=session is None)
        if result:
            yield from self.outcomes.of_hold(user, key, result)
        self.queue_service.serve(now)
        return bool(hold or waiter)

    def force_release(self, user: str, key: str, now: float) -> Work[bool]:
        """Like `release`, but free the hold even if a job runs under it."""
        hold = self.ledger.find(user, key)
        yield from self._jobs.force(user, key, now)
        return (yield from self.release(user, key, now)) or bool(hold)

    def users_of_key(self, key: str) -> list[str]:
        """Who holds or waits under this key."""
        holders = {user for user, holds in self.ledger.by_user.items() if key in holds}
        return sorted(holders | {user for user in self.queue.by_user if self.queue.find(user, key)})

    def is_anothers_key(self, user: str, key: str, *, own_counts: bool) -> bool:
        """Whether someone holds this key. With `own_counts`, False if `user` has or had it."""
        if own_counts and (self.ledger.find(user, key) or self.outcomes.remembers(user, key)):
            return False
        return any(key in holds for holds in self.ledger.by_user.values())

    def renew(self, hold: Hold, hold_time: float | None, now: float) -> None:
        if hold_time is not None:
            # Running work renews for the same length to keep its hold, so that is never refused.
            is_longer = hold_time > (lifetime(hold.request) or 0)
            if why := is_longer and self.booking_rules.in_the_way(
                hold.request, hold.slots, hold_time, now
            ):
                raise RefusedError(f"the hold cannot last {format_duration(hold_time)}: {why}")
            hold.request.hold_time = hold_time
        if (seconds := lifetime(hold.request)) is not None and not hold.is_released:
            hold.expires = now + seconds
            self.ledger.amended(hold)

    def attach(self, hold: Hold, rank: int, pid: int, born: object, now: float) -> bool:
        """Name the process that uses a slot. False if the hold has ended."""
        if hold not in self.ledger:
            return False
        self._grants.attach(hold, rank, pid, born)
        self.counters.note_start(hold, now)
        if hold.request.key:
            self.hold_meter.attached(hold, hold.slots[rank], now)
        self.ledger.amended(hold)
        self.queue_service.serve(now)
        return True

    # Jobs

    def start_failed(self, hold: Hold, rank: int, now: float) -> None:
        """A slot's host could not start a job, and the hold stays."""
        self.outcomes.of_start(hold, rank, now, ok=False)
        self.queue_service.serve(now)

    def copy_ended(self, host: HostState, name: str, ending: CopyEnding, now: float) -> Work[None]:
        yield from self._jobs.reported(host, name, ending, now)
        self.queue_service.serve(now)

    def job_results(
        self, user: str, job: str, results: dict[str, Result], now: float, *, replicas: bool
    ) -> Work[None]:
        yield from self.outcomes.of_job(user, job, results, replicas=replicas, now=now)
        self.queue_service.serve(now)

    def reset_records(self, key: str, app: str | None, now: float) -> Work[list[str]]:
        """Forget a host's track records, for one app or for all. Return the apps."""
        names = []
        for name in list(self.records.apps) if app is None else [app]:
            if name in self.records.apps and key in self.records.apps[name].records:
                self.records.reset(name, key)
                names.append(name)
                yield
        if host := self.table.hosts.get(key):
            self.table.changed(host)
        self.queue_service.serve(now)
        return names

    # Owners

    def heartbeat(self, user: str, session: str, channel: object, now: float) -> Owner:
        owner = self.owners.heard(user, session, now, self.policy.owner_silence)
        owner.heartbeat_channel = channel
        return owner

    def heartbeat_closed(self, user: str, session: str, channel: object, now: float) -> None:
        owner = self.owners.find(user, session)
        if owner and owner.heartbeat_channel is channel:
            owner.heartbeat_channel = None
            self.owners.heard(user, session, now, DEATH_SECONDS)

    # Time

    def catch_up(self) -> None:
        """Update the index a little. Call this between slices of long work, to keep picks quick."""
        for _ in islice(self.placer.index.catch_up(), _CATCH_UP_STEPS):
            pass

    def discount_stall(self, stall: float, now: float) -> None:
        """Shift last-heard times, so that our own stall expires no host or owner."""
        self.membership.discount_stall(stall, now)
        self.owners.discount_stall(stall, now)
        self._jobs.plans.discount_stall(now)

    def set_wall_offset(
        self, offset: float, now: float = 0, jump: Jump | None = None
    ) -> Work[None]:
        """Stored holds carry times of day, so they are written again when the clock steps.

        Time that went by before this chooser started counts against the holds that it restored.
        """
        self.effects.wall_offset, step = offset, offset - self._stored_offset
        if abs(step) <= _CLOCK_STEP_SECONDS:
            return
        self._stored_offset = offset
        if jump:
            self.jumps.follow(jump.seconds, now)
        missed = max(0, jump.seconds) if jump and jump.was_off else 0
        for hold in [hold for hold in self.ledger if hold.stored]:
            if hold in self.ledger:
                if hold.granted_at <= self._restored_at:
                    hold.granted_at -= missed
                    latest_unrenewed = self._restored_at + (lifetime(hold.request) or 0)
                    if hold.expires is not None and hold.expires <= latest_unrenewed:
                        hold.expires -= missed
                self.ledger.amended(hold)
                yield

    def tick(self, now: float) -> Work[None]:
        self._grants.latest, pace = now, Pace()
        yield from self.calendar.tick(now)
        yield from self.membership.tick(now)
        for key in self.membership.overdue(self.wall(now) - self.ageing_lag):
            self._forget(key, now)
            yield
        for end, event, holds in (
            (self._grants.end, "expire", self.ledger.expiries.due(now)),
            (self._jobs.let_go, "lapse", self.owners.lapsed(now)),
        ):
            for hold in holds:
                yield from end(hold, now, event=event, is_loss=True)
                if pace.is_due(150):
                    yield
        yield from self._jobs.tick(now)
        for owner in self.owners.stalled(now):
            yield from self.job_control.pass_over(owner, now)
        if self.restarted_at is not None:
            if self.queue_service.is_paused and now >= self.restarted_at + _SETTLING_SECONDS:
                self.queue_service.is_paused = False
            if now >= self.restarted_at + _RECOVERY_SECONDS:
                self.restarted_at = None
                yield from self.membership.stop_awaiting(now)
        self.queue_service.tick(now)
        yield from self.placer.index.catch_up()
        self.save_figures(now)

    def save_figures(self, now: float, *, everything: bool = False) -> None:
        """Hand the store the usage and track records that are due, or all that have changed."""
        self.usage.add_pending()
        self.effects.save_due(now, everything=everything)
