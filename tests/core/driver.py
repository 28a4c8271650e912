"""The real scheduler on a virtual clock, for tests and simulations."""

import itertools
from collections import Counter
from unittest import mock

import msgpack
import pytest

from schedload._core.farm import Farm
from schedload._core.features.track_records import records
from schedload._core.features.track_records.outcomes import Result
from schedload._core.holds.hold import WIRE_HOLD
from schedload._core.hosts.membership import Report
from schedload._core.index import ranked_views as views
from schedload._core.placement import explain
from schedload._core.policy import Policy
from schedload._core.recovery import reconcile, restore
from schedload._core.reports import listings
from schedload._core.request import Caller, Request, build_part, check_request
from schedload._model import keywords
from schedload._model.errors import NoMatchError

NEVER = 1e9


class Driver:
    def __init__(self, **policy):
        self.farm = Farm(Policy(**policy))
        self.now = 0.0
        self._numbers = itertools.count()

    @staticmethod
    def with_small_views(uses_before_view):
        """A context in which views are built after this many uses, and keep only two hosts."""
        return mock.patch.multiple(views, USES_BEFORE_VIEW=uses_before_view, _TOP=2)

    @staticmethod
    def with_most_records(count):
        """A context in which only this many track records are kept."""
        return mock.patch.object(records, "MAX_RECORDS", count)

    def set_policy(self, **policy):
        self.farm.set_policy(Policy(**policy), self.now)

    def add(self, name, cpus=4, *, stored=None, dynamic=None, interval=NEVER, topology=(), **const):
        report = Report({"hostname": name, "cpus": cpus, **const}, stored, dynamic)
        return self.farm.join(report, self.now, interval=interval, topology=topology)

    def host(self, name):
        return self.farm.table.hosts[name]

    def report(self, name, *, stored=None, jobs=None, **dynamic):
        self.farm.report(self.host(name), Report(None, stored, dynamic, jobs), self.now)

    def leave(self, name):
        self.farm.leave(self.host(name), self.now)

    def set_drain(self, name, **fields):
        self.farm.set_drain(name, fields, self.now)

    def resolve(self, name):
        return self.farm.table.resolve(name)

    def request(self, *parts, user="user", **given):
        """A request that lasts, and has a key, unless it says otherwise."""
        given = {"hold_key": f"key{next(self._numbers)}", "hold_time": NEVER} | given
        options = keywords.read_keywords(given, WIRE_HOLD)
        allow_none = bool(options.get("allow_none") or options.get("wait"))
        policy = self.farm.policy
        built = tuple(
            build_part(
                keywords.read_keywords(part, keywords.WIRE_PART), policy, allow_none=allow_none
            )
            for part in parts or [given]
        )
        account = policy.account_for(user, options.get("account"))
        request = Request(built, Caller(user, admin=True), account, options, self.now)
        check_request(request)
        return request

    def pick(self, *parts, **given):
        return self.farm.pick(self.request(*parts, **given), self.now)

    def best(self, *parts, **given):
        hold = self.pick(*parts, **given)
        return hold and " ".join(hold.hostnames)

    def queue(self, *parts, **given):
        """Ask as a waiter does. The result's `hold` is set once it is served."""
        self.now += 1e-6
        request = self.request(*parts, wait=NEVER, **given)
        if hold := self.farm.pick(request, self.now):
            return Served(hold)
        return self.farm.wait(request, self.now)

    def served(self):
        """The waiters answered since this was last asked."""
        answered, self.farm.effects.answered = self.farm.effects.answered, []
        return answered

    def holds(self):
        return list(self.farm.ledger)

    def waiters(self):
        return list(self.farm.queue)

    def withdraw(self, waiter):
        self.farm.withdraw(waiter, self.now)

    def place_of(self, waiter):
        return self.farm.queue.place_of(waiter)

    def waiter_notes(self, waiter):
        return explain.waiter_notes(self.farm, waiter)

    def renew(self, hold, hold_time=None):
        self.farm.renew(hold, hold_time, self.now)

    def attach(self, hold, pid):
        """Attach a process to the first slot, and return the name that reports give the job."""
        self.farm.attach(hold, 0, pid, None, self.now)
        return hold.job_name(0)

    def claim(self, *holds, serial=10, pending=()):
        """Say what the owner "s" believes that it holds, and return the keys that are lost."""
        given = {"holds": list(holds), "pending": list(pending), "serial": serial}
        return reconcile(self.farm, Caller("user"), "s", given, "this store", self.now)[0]

    def release_key(self, key, session=None):
        return self.farm.release("user", key, self.now, None, session)

    def job_results(self, job, **outcomes):
        """Give the outcome of each host's replica."""
        results = {host: Result(outcome) for host, outcome in outcomes.items()}
        self.farm.outcomes.of_job("user", job, results, replicas=True, now=self.now)

    def release(self, hold, outcome=None, elapsed=None):
        result = outcome and Result(outcome, elapsed)
        return self.farm.release(hold.user, hold.key, self.now, result)

    def advance(self, seconds, step=None):
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + (step or seconds))
            self.farm.tick(self.now)

    def stall(self, seconds):
        """Let time pass in which the chooser itself does not run."""
        self.now += seconds
        self.farm.discount_stall(seconds, self.now)

    def step_clock(self, seconds):
        """Set the time of day forwards or back, as the chooser does before a tick."""
        self.farm.effects.wall_offset += seconds
        self.farm.tick(self.now)

    def is_durable(self):
        """Whether a change since this was last asked must be synced before it is acknowledged."""
        durable, self.farm.effects.durable = self.farm.effects.durable, False
        return durable

    def restore_from(self, old, down_for=0):
        """Start from the store that `old` leaves when it is stopped cleanly."""
        effects = old.farm.effects
        effects.save_due(old.now, everything=True)
        saved = {key: value for key, value in effects.changes.items() if value is not None}
        self.farm.epoch = "new"
        self.farm.effects.wall_offset = old.now + effects.wall_offset + down_for
        restore(self.farm, msgpack.unpackb(msgpack.packb(saved)), self.now)

    def capacity(self, **given):
        request = self.request(**given | {"allow_none": True})
        return listings.capacity(self.farm, request, self.now)["jobs"]

    def is_impossible(self, *parts, **given):
        try:
            self.farm.waiting.check_possible(self.request(*parts, **given), self.now)
        except NoMatchError:
            return True
        return False

    def health_rows(self, troubled_only=False):
        return list(listings.health_rows(self.farm, troubled_only=troubled_only))

    def share_rows(self):
        return listings.share_rows(self.farm)

    def usage_rows(self):
        return list(self.farm.usage.listing(self.now))

    def apps(self):
        """Each app's track records, by host."""
        return {name: app.records for name, app in self.farm.records.apps.items()}

    def notes(self):
        return list(self.farm.effects.notes)

    def explain(self, *parts, **given):
        work = explain.explain(self.farm, self.request(*parts, **given), self.now)
        try:
            while True:
                next(work)
        except StopIteration as finished:
            return finished.value | {"text": explain.as_text(finished.value)}

    def check_invariants(self):
        farm = self.farm
        slots = [slot for hold in farm.ledger for slot in hold.slots]
        for host in farm.table.hosts.values():
            mine = [slot for slot in slots if slot.host is host]
            assert set(host.slots) == set(mine)
            assert host.held_load == pytest.approx(sum(slot.load for slot in mine))
            assert host.held_mem == sum(slot.mem for slot in mine)
            assert sorted(host.held_gpus) == sorted(gpu for slot in mine for gpu in slot.gpus)
            assert sorted(host.held_cpus) == sorted(cpu for slot in mine for cpu in slot.cpu_set)
        assert all(farm.table.hosts[slot.host.key] is slot.host for slot in slots)
        used = sum((Counter(dict(slot.farm_use)) for slot in slots), Counter())
        assert +Counter(farm.ledger.farm_use) == used
        jobs = Counter(slot.hold.user for slot in slots)
        assert {user: held.jobs for user, held in farm.shares.by_user.items()} == jobs
        waiters = list(farm.queue)
        assert len(waiters) == farm.queue.length
        assert len(waiters) == sum(len(line.by_age) for line in farm.queue.lines.values())
        assert all(starved in waiters for starved in farm.starvation.hosts.values())


class Served:
    error = None

    def __init__(self, hold):
        self.hold = hold
