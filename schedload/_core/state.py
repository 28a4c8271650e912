"""What the scheduler knows. Those who change it or report on it all share this one object."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from schedload._core.bookings.calendar import Calendar
from schedload._core.bookings.jumps import Jumps
from schedload._core.bookings.limits import BookingLimits
from schedload._core.bookings.rules import BookingRules
from schedload._core.changes import Changes
from schedload._core.credentials import Credentials
from schedload._core.effects import Effects
from schedload._core.features.counters import Counters, check_names
from schedload._core.features.metering.holds import HoldMeter
from schedload._core.features.metering.sums import Sums
from schedload._core.features.platform_groups import Groups
from schedload._core.features.shares import Shares
from schedload._core.features.sticky import Sticky
from schedload._core.features.track_records.outcomes import Outcomes
from schedload._core.features.track_records.records import Records
from schedload._core.features.turns import Turns
from schedload._core.features.usage import Usage
from schedload._core.holds.hold import Hold
from schedload._core.holds.ledger import Ledger
from schedload._core.holds.loans import Loans
from schedload._core.holds.owners import Owners
from schedload._core.hosts.membership import Membership
from schedload._core.hosts.state import HostState
from schedload._core.hosts.table import HostTable
from schedload._core.placement.attempt import NOW, Attempt, Horizon
from schedload._core.placement.feasibility import why_never
from schedload._core.placement.place import Placer
from schedload._core.placement.slips import find_slip
from schedload._core.policy import Policy
from schedload._core.queue.buckets import Queue
from schedload._core.queue.set_aside import SetAside
from schedload._core.request import Query, Request, Selection
from schedload._core.role import Role
from schedload._core.work import Work
from schedload._model.errors import ExpressionError, NoMatchError


class FarmState:
    # `Farm` makes this, since its rules are taken from the other members.
    placer: Placer

    def __init__(self, policy: Policy, epoch: str, wall_offset: float, sums: Sums) -> None:
        self.policy = policy
        # Names this run of the chooser, so that its keys differ from an earlier one's.
        self.epoch = epoch
        # When it was restored from a store. None once hosts have had their time to return.
        self.restarted_at: float | None = None
        self.effects = effects = Effects(wall_offset=wall_offset)
        self.changes = changes = Changes()
        self.role = Role(policy, effects, changes)

        self.table = table = HostTable()
        self.membership = Membership(table, effects)
        self.credentials = Credentials(effects)
        self.ledger = Ledger(effects)
        self.owners = Owners()
        self.loans = Loans(changes)
        self.calendar = Calendar(table, self.membership, effects, changes)
        self.booking_rules = BookingRules(self.calendar)

        self.counters = Counters(table, policy, changes)
        self.shares = Shares(policy, changes)
        self.turns = Turns(table, policy, changes)
        self.jumps = Jumps(self.calendar, table, self.membership, effects)
        self.booking_limits = BookingLimits(self.calendar, self.membership, self.shares)
        self.groups = Groups(effects, changes)
        self.sticky = Sticky(effects, changes)
        self.records = Records(policy, effects)
        self.usage = Usage(effects)
        self.outcomes = Outcomes(table, self.records, self.usage, self.groups)
        self.hold_meter = HoldMeter(sums, effects, self.is_counted_elsewhere)

        self.queue = Queue(self.turns)
        self.set_aside = SetAside(changes, self.turns)

    def wall(self, now: float) -> float:
        """The time of day at the scheduler's time `now`."""
        return now + self.effects.wall_offset

    def is_selected(self, selection: Selection) -> Callable[[HostState], bool]:
        return self.placer.index.compiled(Query(selection)).is_selected

    def trial(self, request: Request, now: float, horizon: Horizon = NOW) -> Attempt:
        """An attempt that charges nothing. It may use the room of the hold that has its key."""
        replacing = self.ledger.find(request.caller.user, request.key)
        return self.placer.attempt(request, now, horizon, replacing)

    @property
    def awaits_hosts(self) -> bool:
        return self.restarted_at is not None and bool(self.membership.awaited)

    def is_counted_elsewhere(self, hold: Hold, now: float) -> bool:
        """Whether the meter must leave a hold out, because the primary counts its use.

        The primary counts every hold that it knows, even while the owner is at a standby.
        """
        if not (self.role.why_standby and hold.request.session):
            return False
        if hold.has_moved:
            return True
        if hold.is_disowned or not hold.jobs or any(job.is_detached for job in hold.jobs):
            return False
        # An owner that is cut off from this chooser cannot say that it is leaving.
        return not self.owners.is_alive(hold.user, hold.request.session, now)

    def find_slip(self, queries: Iterable[Query]) -> Work[ExpressionError | None]:
        """The first mistake in an expression. Nobody can tell until the hosts are here."""
        for query in queries if self.table.present_count and not self.awaits_hosts else ():
            if slip := (yield from find_slip(query, self.table, self.policy)):
                return slip
        return None

    def check_expressions(
        self, request: Request, now: float, *, is_counted: bool = False
    ) -> Work[None]:
        """Raise for a mistake, unless the request will be called impossible with the same advice.

        One that only `is_counted`, for `capacity`, never is.
        """
        slip = yield from self.find_slip(part.query for part in request.parts)
        if slip and (is_counted or not (yield from why_never(self.placer, request, now))):
            raise slip

    def check_possible(self, request: Request, now: float) -> Work[None]:
        """Raise if waiting could never help. Soon after a restart, nobody can tell."""
        if self.awaits_hosts or (self.restarted_at is not None and request.wait):
            return
        # The primary may hear from hosts that this chooser does not. A waiter that is sent again
        # has probably come from there, and a chooser with no host may not know its role yet.
        is_sent_again = request.wait and request.options.get("waited")
        may_be_standby = self.role.why_standby or not self.table.hosts
        if self.role.defers(request) or (is_sent_again and may_be_standby):
            return
        check_names(request, self.table, self.policy)
        if reason := (yield from why_never(self.placer, request, now)):
            raise NoMatchError(reason)
