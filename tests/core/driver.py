"""The real scheduler on a virtual clock, for tests and simulations."""

import itertools
from collections import Counter, defaultdict
from unittest import mock

import msgpack
import pytest

from schedload._core.bookings.booking import Booking, Terms
from schedload._core.farm import Farm
from schedload._core.features.metering.sums import Sums
from schedload._core.features.track_records import records
from schedload._core.features.track_records.outcomes import Result
from schedload._core.features.track_records.rows import health_rows
from schedload._core.holds.claims import Claims
from schedload._core.hosts.membership import Report
from schedload._core.index import ranked_views
from schedload._core.placement.rule import Refusal
from schedload._core.policy import Policy
from schedload._core.request import Caller, Request, build_part, check_request
from schedload._core.role import ChooserList
from schedload._core.work import finish
from schedload._model import keywords
from schedload._model.addresses import parse_choosers
from schedload._model.errors import NoMatchError

NEVER = 1e9


def chooser_list(dhost):
    place = [item.startswith("*") for item in dhost.split(",")].index(True)
    return ChooserList(tuple(parse_choosers(dhost.replace("*", ""), 1752)), place)


class Driver:
    """Each method does what the chooser would, and finishes the queue's work before it returns."""

    def __init__(self, **policy):
        self.sums = Sums()
        self.farm = Farm(Policy(**policy), sums=self.sums)
        self.now = 0.0
        self._numbers = itertools.count()
        self._answered = []
        self._unconfirmed = []
        self._saved = {}

    def run(self, work):
        result = finish(work)
        self.settle()
        return result

    def settle(self):
        farm = self.farm
        while farm.queue_service.is_busy or self._unconfirmed:
            if self._unconfirmed:
                finish(farm.confirm(self._unconfirmed.pop(), self.now))
            else:
                farm.queue_service.step(self.now)
        for error in farm.effects.errors:
            raise error

    @staticmethod
    def with_small_views(scans_before_view):
        """A context in which views are built after this many scans, and show only two hosts."""
        return mock.patch.multiple(ranked_views, SCANS_BEFORE_VIEW=scans_before_view, _HEAD=2)

    @staticmethod
    def with_most_records(count):
        """A context in which only this many track records are kept."""
        return mock.patch.object(records, "MAX_RECORDS", count)

    def set_policy(self, **policy):
        self.farm.set_policy(Policy(**policy), self.now)
        self.settle()

    def add(
        self,
        name,
        cpus=4,
        *,
        stored=None,
        dynamic=None,
        interval=NEVER,
        topology=(),
        dhost=None,
        **const,
    ):
        """`dhost` is its reporter's, with `*` before this chooser."""
        self.farm.role.set_list(name, dhost and chooser_list(dhost))
        report = Report({"hostname": name, "cpus": cpus, **const}, stored, dynamic)
        host = self.farm.join(report, self.now, interval=interval, topology=topology)
        self.settle()
        return host

    def host(self, name):
        return self.farm.table.find(name)

    def report(self, name, *, stored=None, jobs=None, gpu_processes=None, sensed=None, **dynamic):
        report = Report(None, stored, dynamic, jobs, gpu_processes, sensed)
        self.farm.report(self.host(name), report, self.now)
        self.settle()

    def leave(self, name):
        self.farm.leave(self.host(name), self.now)
        self.settle()

    def set_drain(self, name, **fields):
        self.farm.set_pending("drained", name, fields, self.now)
        self.settle()

    @property
    def wall(self):
        return self.now + self.farm.effects.wall_offset

    def terms(self, user, kind="reserved", start=None, **terms):
        """`start` is in seconds from now."""
        start = start and self.wall + start
        return Terms(kind, user, f"{user}'s", f"id{next(self._numbers)}", start, **terms)

    def book(self, name, user, kind="reserved", **terms):
        """The booking, or the overlap that refused it."""
        asked = self.terms(user, kind, **terms)
        found = self.farm.calendar.fit(asked, name, self.now)
        if isinstance(found, Booking):
            self.farm.jumps.note_terms(found, asked, self.now)
            self.farm.book(found, self.now)
            self.settle()
        return found

    def cancel_booking(self, booking):
        self.farm.cancel_booking(booking, self.now)
        self.settle()

    def bookings(self, name):
        return self.farm.calendar.on_host(name, self.now)

    def forget(self, name):
        self.run(self.farm.forget(name, self.now))

    def resolve(self, name):
        return self.farm.table.resolve(name)

    def request(self, *parts, user="user", terms=None, **given):
        """A request that lasts, and has a key, unless it says otherwise."""
        given = {"hold_key": f"key{next(self._numbers)}", "hold_time": NEVER} | given
        options = keywords.read_keywords(given, keywords.WIRE_HOLD)
        allow_none = bool(options.get("allow_none") or options.get("wait"))
        policy = self.farm.policy
        built = tuple(
            build_part(self._resolved(part, user), policy, allow_none=allow_none)
            for part in parts or [given]
        )
        account = policy.account_for(user, options.get("account"))
        request = Request(built, Caller(user, admin=True), account, options, self.now)
        check_request(request)
        request.terms = terms
        return request

    @staticmethod
    def _resolved(part, user):
        typed = keywords.read_keywords(part, keywords.WIRE_PART)
        if "host" in typed:
            typed["hosts"] = (typed["host"],)
        return typed | {"mine": typed.get("mine") and user}

    def _pick(self, request):
        found = finish(self.farm.pick(request, self.now))
        if not isinstance(found, Refusal):
            self._unconfirmed.append(found)
        self.settle()
        return found

    def pick(self, *parts, **given):
        found = self._pick(self.request(*parts, **given))
        return None if isinstance(found, Refusal) else found

    def refusal(self, *parts, **given):
        found = self._pick(self.request(*parts, **given))
        assert isinstance(found, Refusal)
        return found

    def best(self, *parts, **given):
        hold = self.pick(*parts, **given)
        return hold and " ".join(hold.hostnames)

    def queue(self, *parts, **given):
        """Ask as a waiter does. The result's `hold` is set once it is served."""
        self.now += 1e-6
        request = self.request(*parts, wait=NEVER, **given)
        found = self._pick(request)
        if not isinstance(found, Refusal):
            return Served(found)
        waiter = finish(self.farm.queue_service.add(request, found, self.now))

        def answered():
            self._answered.append(waiter)
            self._unconfirmed += filter(None, [waiter.hold])

        waiter.on_answer = answered
        if not waiter.lane:
            answered()
        self.settle()
        return waiter

    def served(self):
        """The waiters answered since this was last asked."""
        answered, self._answered = self._answered, []
        return answered

    def holds(self):
        return list(self.farm.ledger)

    def waiters(self):
        return list(self.farm.queue)

    def withdraw(self, waiter):
        self.farm.withdraw(waiter, self.now)
        self.settle()

    def place_of(self, waiter):
        return self.farm.queue.place_of(waiter)

    def reasons(self, *waiters, has_time=True):
        """What one `ps` would say of each."""
        self.now += 1e-6
        return [finish(self.farm.reasons.of(one, self.now, has_time=has_time)) for one in waiters]

    def check_expressions(self, **given):
        finish(self.farm.check_expressions(self.request(**given), self.now))

    def waiter_notes(self, waiter):
        return self.farm.explainer.waiter_notes(waiter)

    def renew(self, hold, hold_time=None):
        self.farm.renew(hold, hold_time, self.now)

    def attach(self, hold, pid):
        """Attach a process to the first slot, and return the name that reports give the job."""
        self.farm.attach(hold, 0, pid, None, self.now)
        self.settle()
        return hold.job_name(0)

    def claim(self, *holds, serial=10, pending=()):
        """Say what the owner "s" believes that it holds, and return the keys that are lost."""
        claims = Claims(Caller("user"), "s", list(holds), list(pending), serial)
        owner = self.farm.heartbeat("user", "s", None, self.now)
        return self.run(self.farm.reconciler.reconcile(owner, claims, "this store", self.now))[0]

    def release_key(self, key, session=None):
        return self.run(self.farm.release("user", key, self.now, None, session))

    def job_results(self, job, **outcomes):
        """Give the outcome of each host's replica."""
        results = {host: Result(outcome) for host, outcome in outcomes.items()}
        self.run(self.farm.job_results("user", job, results, self.now, replicas=True))

    def release(self, hold, outcome=None, elapsed=None):
        result = outcome and Result(outcome, elapsed)
        return self.run(self.farm.release(hold.user, hold.key, self.now, result))

    def advance(self, seconds, step=None):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + (step or seconds))
            self.run(self.farm.tick(self.now))

    def sample_use(self, *, is_last=True):
        self.run(self.farm.meter.sample(self.now, is_last=is_last))

    def introduce_jobs(self):
        """Have the reporters watch the jobs that have just started."""
        self.run(self.farm._jobs.tick(self.now + 0.1))

    def stall(self, seconds):
        """Let time pass in which the chooser itself does not run."""
        self.now += seconds
        self.farm.discount_stall(seconds, self.now)

    def step_clock(self, seconds):
        """Set the time of day forwards or back, as the chooser does before a tick."""
        finish(self.farm.set_wall_offset(self.farm.effects.wall_offset + seconds))
        self.run(self.farm.tick(self.now))

    def is_durable(self):
        """Whether a change since this was last asked must be synced before it is acknowledged."""
        durable, self.farm.effects.durable = self.farm.effects.durable, False
        return durable

    def restore_from(self, old, down_for=0):
        """Start from the store that `old` leaves when it is stopped cleanly."""
        effects, self._numbers = old.farm.effects, old._numbers
        old.farm.save_figures(old.now, everything=True)
        records = old._saved | effects.changes
        saved = self._saved = {key: value for key, value in records.items() if value is not None}
        offset = old.now + effects.wall_offset + down_for
        self.farm = Farm(self.farm.policy, epoch="new", wall_offset=offset, sums=self.sums)
        self.farm.restore(msgpack.unpackb(msgpack.packb(saved)), self.now)

    def capacity(self, **given):
        request = self.request(**given | {"allow_none": True})
        return finish(self.farm.listings.capacity(request, self.now))["jobs"]

    def free_slots(self, **selection):
        """By host, as `jobs` and `idle_host_names` count them."""
        chosen = self.request(**selection).parts[0].query.selection
        rows = filter(None, self.farm.listings.slot_rows(chosen, self.now))
        return {row["hostname"]: row["slots"] for row in rows}

    def is_impossible(self, *parts, **given):
        try:
            finish(self.farm.check_possible(self.request(*parts, **given), self.now))
        except NoMatchError:
            return True
        return False

    def health_rows(self, troubled_only=False):
        return list(filter(None, health_rows(self.farm, troubled_only=troubled_only)))

    def share_rows(self):
        return finish(self.farm.listings.share_rows(self.now))

    def gpu_rows(self):
        hosts = self.farm.table.hosts.values()
        return list(filter(None, self.farm.resources.gpu_rows(hosts, self.now)))

    def counter_rows(self):
        return {row["name"]: row for row in finish(self.farm.resources.counter_rows(self.now))}

    def usage_rows(self):
        return list(self.farm.usage.listing(self.now))

    def apps(self):
        """Each app's track records, by host."""
        return {name: app.records for name, app in self.farm.records.apps.items()}

    def notes(self):
        return [text for _, text in self.farm.effects.notes]

    def explain(self, *parts, **given):
        return finish(self.farm.explainer.explain(self.request(*parts, **given), self.now))

    def check_invariants(self):
        farm, holds = self.farm, self.holds()
        table, queue = farm.table, farm.queue
        slots = [slot for hold in holds for slot in hold.slots]
        by_host = defaultdict(list)
        for slot in slots:
            by_host[slot.host].append(slot)
            assert table.find(slot.host.key) is slot.host
        for host in (table.hosts | table.unjoined).values():
            mine = by_host[host]
            assert host.slot_count == len(mine)
            assert host.held_load == pytest.approx(sum(one.load - one.borrowed for one in mine))
            for slot in mine:
                lent = sum(one.borrowed for one in mine if one.lender is slot)
                assert host.lent.get(slot, 0) == pytest.approx(lent) and lent <= slot.load + 1e-6
                assert slot.lender is None or slot.lender in mine
            assert host.held_mem == sum(slot.mem for slot in mine)
            assert sorted(host.held_gpus) == sorted(gpu for slot in mine for gpu in slot.gpus)
            assert sorted(host.held_cpus) == sorted(cpu for slot in mine for cpu in slot.cpu_set)
            assert set(host.gpu_shares) == {slot for slot in mine if slot.gpu_mem}
            whole = [gpu for slot in mine if not slot.gpu_mem for gpu in slot.gpus]
            assert all(host.held_gpus.count(gpu) == 1 for gpu in whole)
            assert {slot for hold in farm.ledger.on_host(host.key) for slot in hold.slots} >= {
                *mine
            }
        used = sum((Counter(dict(slot.farm_use)) for slot in slots), Counter())
        assert +Counter(farm.counters.held) == used
        assert all({*holds} >= one.unseen.keys() for one in farm.counters.readings.values())
        jobs = Counter(hold.user for hold in holds for _ in hold.slots)
        shares = farm.shares
        assert Counter(hold.user for hold in shares._holds for _ in hold.slots) == jobs
        if shares.has_limits:
            guests = Counter(
                hold.user
                for hold in holds
                for slot in hold.slots
                if slot.lender and slot.borrowed == slot.load
            )
            assert {user: held.jobs for user, held in shares._by_user.items()} == jobs - guests
        members = Counter((hold.request.account, hold.user) for hold in holds)
        assert {member: held.holds for member, held in farm.turns._by_member.items()} == members
        assert farm.turns._went_at.keys() <= queue.by_member.keys()
        assert table.size.cpus == pytest.approx(sum(host.cpus for host in table.hosts.values()))
        known = Counter(name for host in table.hosts.values() for name in host.fields)
        assert known <= table.known_fields and len(table.known_fields - known) == 8

        calendar = farm.calendar
        assert list(calendar.upcoming) == sorted(itertools.chain(*calendar.by_host.values()))
        assert calendar.by_user == Counter(one.user for one in calendar.upcoming)

        waiters = self.waiters()
        assert len(waiters) == queue.length == sum(len(lane.waiters) for lane in queue.lanes())
        assert all(starved in waiters for starved in farm.set_aside.by_waiter)
        assert sum(map(len, queue.siblings.values())) == len(queue.buckets)
        wakeups = farm.queue_service._wakeups
        sleepers = {lane if lane.is_parked else lane.bucket for lane in queue.lanes()}
        assert all(wakeups.refusal_of(one) or one in wakeups.woken for one in sleepers)
        assert wakeups._refusals.keys() <= sleepers.union(queue.buckets.values())


class Served:
    error = None

    def __init__(self, hold):
        self.hold = hold
