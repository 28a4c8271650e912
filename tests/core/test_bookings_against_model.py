"""Random bookings, picks and restarts, against a diary of what each caller was promised.

The model is a list of periods and a count of CPUs, with or without limits on each user.
It shares no code with the scheduler.
"""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from schedload._core.bookings.booking import Booking
from schedload._model.errors import RefusedError
from tests.core.test_bookings import to_reserve

HOSTS = {"a": 1, "b": 2, "c": 4}
USERS = ("ann", "bob", "cy")
LENGTHS = (300, 600, 1800, 7200)
# Within the first, a booking is near. Beyond the second, it is not.
NEAR, FAR = 3600, 3900
# The limits on a user's CPUs and on a reservation, and the gap that keeps two reservations apart.
MOST_CPUS, LONGEST, GAP = 4, 2400, 600


@dataclass(eq=False)
class Period:
    host: str
    user: str
    kind: str
    start: float
    end: float
    booking: Booking

    def overlaps(self, start, end):
        return self.start < end and start < self.end


class Scenario:
    def __init__(self, make, seed, tally):
        self.chance, self.tally = random.Random(seed), tally
        self.most_cpus, self.longest = (MOST_CPUS, LONGEST) if seed % 2 else (math.inf, math.inf)
        limit = {"cpus": MOST_CPUS} if seed % 2 else {}
        self.make = lambda: make(starvation_age=1e9, user_limit=limit)
        self.core, self.periods, self.waiting = self.make(), [], []
        self.add_hosts()

    def add_hosts(self):
        for name, cpus in HOSTS.items():
            self.core.add(name, cpus, reservable=1)

    def on(self, host, kind=None):
        return [one for one in self.periods if one.host == host and kind in (None, one.kind)]

    def in_force(self, host, kind):
        now = self.core.wall
        return [one for one in self.on(host, kind) if one.start <= now < one.end]

    def anothers_within(self, host, user, seconds):
        now = self.core.wall
        return any(
            now < one.start < now + seconds and (one.kind == "drained" or one.user != user)
            for one in self.on(host)
        )

    def may_have(self, host, asked):
        """Whether the bookings leave a host open to a request."""
        owners = {one.user for one in self.in_force(host, "reserved")}
        return (
            owners == ({asked["user"]} if asked["mine"] else set())
            and not self.in_force(host, "drained")
            and not self.anothers_within(host, asked["user"], asked["time_limit"])
        )

    def moments(self, user, start, end):
        """At each moment that matters: the user's reserved hosts, and where else they hold."""
        now = self.core.wall
        own = [one for one in self.periods if (one.user, one.kind) == (user, "reserved")]
        for moment in [start, *(one.start for one in own if start < one.start < end)]:
            reserved = {one.host for one in own if one.start <= moment < one.end}
            held = [
                hold.hostnames[0]
                for hold in self.core.holds()
                if (
                    hold.user == user
                    and hold.granted_at + (hold.request.length or 900)
                    > self.core.now + moment - now
                )
                or (hold.user, moment) == (user, now)
            ]
            yield reserved, [name for name in held if name not in reserved]

    def may_reserve(self, host, user, start, end):
        return all(
            host in reserved
            or held.count(host) >= HOSTS[host]
            or sum(map(HOSTS.get, reserved | {host})) + len(held) - held.count(host)
            <= self.most_cpus
            for reserved, held in self.moments(user, start, end)
        )

    def may_hold(self, host, asked):
        now, user = self.core.wall, asked["user"]
        return sum(hold.user == user for hold in self.core.holds()) < self.most_cpus and all(
            host in reserved or sum(map(HOSTS.get, reserved)) + len(held) < self.most_cpus
            for reserved, held in self.moments(user, now, now + asked["time_limit"])
        )

    def joined_length(self, host, user, start, end):
        own = [one for one in self.on(host, "reserved") if one.user == user]
        while near := [one for one in own if one.overlaps(start - GAP, end + GAP)]:
            start, end = min(start, near[0].start), max(end, near[0].end)
            own.remove(near[0])
        return end - start

    def with_room_for(self, asked):
        held = Counter(name for hold in self.core.holds() for name in hold.hostnames)
        free = {name for name in HOSTS if held[name] < HOSTS[name] and self.may_have(name, asked)}
        allowed = {name for name in free if self.may_hold(name, asked)}
        self.tally["hold over limit"] += allowed != free
        return allowed

    def a_request(self):
        choice = self.chance.choice
        return {
            "user": choice(USERS),
            "mine": self.chance.random() < 0.25,
            "time_limit": choice((0, *LENGTHS)),
            "hold_time": 900,
            "cpus": 1,
        }

    def book(self):
        choice, now = self.chance.choice, self.core.wall
        host, user, kind = (
            choice(list(HOSTS)),
            choice(USERS),
            choice(["reserved"] * 5 + ["drained"]),
        )
        ahead = choice([None, 300, 600, 900, 2400, 6000])
        ending = [one for one in self.periods if one.end < math.inf]
        if ending and self.chance.random() < 0.3:
            last = choice(ending)
            host, user, ahead = last.host, last.user, last.end - now + choice([1, 300, 700])
        longest = self.longest if kind == "reserved" else math.inf
        length = choice([None] * (kind == "reserved") + [one for one in LENGTHS if one <= longest])
        start = now + (ahead or 0)
        rivals = self.on(host, "reserved") if kind == "reserved" else []
        rivals += self.on(host, "drained") if ahead else []
        end = start + (length or longest)
        if not ahead and not length:
            rivals = [one for one in rivals if one.user != user or one.start <= now]
        if not length:
            end = min([one.start for one in rivals if one.start > start] + [end])
        outcome = "booked"
        if any(one.overlaps(start, end) for one in rivals):
            outcome = "overlap"
        elif self.joined_length(host, user, start, end) > longest + 1:
            outcome = "too long"
        elif kind == "reserved" and not self.may_reserve(host, user, start, end):
            outcome = "over limit"
        self.tally[outcome] += 1
        terms = self.core.terms(user, kind, ahead, duration=length, if_free=True, longest=longest)
        desk, clock = self.core.farm.desk, self.core.now
        if outcome != "booked":
            with pytest.raises(RefusedError) as raised:
                desk.fit(terms, host, clock)
            assert (raised.value.cause == "limit") == (outcome != "overlap")
            return
        found = desk.fit(terms, host, clock)
        assert found.end == pytest.approx(end, abs=0.01)
        if not ((old := desk.displaced(found, clock)) and desk.outlasts(old, found)):
            self.core.farm.book(found, clock)
            self.core.settle()
        self.periods.append(Period(host, user, kind, found.start, found.end, found))

    def book_the_best(self):
        choice = self.chance.choice
        user, ahead, length = choice(USERS), choice([900, 2400]), choice(LENGTHS[:3])
        start, end = self.core.wall + ahead, self.core.wall + ahead + length
        possible = {
            host
            for host in HOSTS
            if not any(one.overlaps(start, end) for one in self.on(host))
            and self.joined_length(host, user, start, end) <= self.longest + 1
            and self.may_reserve(host, user, start, end)
            and not self.in_force(host, "drained")
        }
        asked = to_reserve(self.core, user, start=ahead, duration=length, longest=self.longest)
        hold = self.core.pick(**asked, allow_reserved=True)
        assert hold.hostnames[0] in possible if possible else hold is None
        for one in hold.bookings if hold else ():
            self.periods.append(Period(one.key, user, "reserved", one.start, one.end, one))

    def cancel(self):
        if self.periods:
            period = self.chance.choice(self.periods)
            self.periods.remove(period)
            self.core.cancel_booking(period.booking)

    def pick(self):
        asked = self.a_request()
        possible, host = self.with_room_for(asked), self.core.best(**asked)
        assert host in possible if possible else host is None
        if host and not asked["time_limit"] and self.anothers_within(host, asked["user"], NEAR):
            assert all(self.anothers_within(one, asked["user"], FAR) for one in possible)
        if asked["time_limit"] and possible != self.with_room_for(asked | {"time_limit": 0}):
            self.tally["kept off"] += 1

    def wait(self):
        asked = self.a_request()
        self.waiting.append((asked, self.core.queue(**asked)))

    def advance(self):
        self.core.advance(self.chance.choice((100, 300, 900)))

    def restart(self):
        old, self.core, self.waiting = self.core, self.make(), []
        self.core.restore_from(old)
        self.add_hosts()
        self.core.advance(1)

    def check(self):
        self.periods = [one for one in self.periods if one.end > self.core.wall]
        for host, kind in itertools.product(HOSTS, ("reserved", "drained")):
            # Of those that are in force together, the longest stands.
            together = sorted(self.in_force(host, kind), key=lambda one: (-one.end, one.start))
            assert kind == "drained" or len({one.user for one in together}) <= 1
            self.periods = [one for one in self.periods if one not in together[1:]]
            ids = [one.booking.id for one in together[:1]]
            assert ids == list(filter(None, [self.core.host(host).fields.get(f"{kind}_id")]))
        for asked, waiter in self.waiting:
            if waiter.hold:
                assert self.may_have(waiter.hold.hostnames[0], asked)
                self.tally["waiter served"] += 1
            else:
                assert not waiter.error and not self.with_room_for(asked)
        self.waiting = [pair for pair in self.waiting if not pair[1].hold]
        for host in HOSTS:
            listed = self.core.bookings(host)
            for first, second in itertools.combinations(listed, 2):
                if first.kind == second.kind and first.end > second.start:
                    # Only a present drain, or a user's own reservation, runs on through a booking.
                    assert first.user == second.user or first.kind == "drained"
                    assert first.start <= self.core.wall
            fields, present = self.core.host(host).fields, self.in_force(host, "reserved")
            assert {one.user for one in present} == {fields.get("reserved_by")} - {None}
            assert bool(fields.get("drained")) == bool(self.in_force(host, "drained"))


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 180), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_bookings_overlap_and_no_work_of_known_length_runs_into_anothers(make, seeds):
    tally = Counter()
    for seed in seeds:
        scenario = Scenario(make, seed, tally)
        steps = [scenario.book, scenario.pick, scenario.advance] * 6
        steps += [scenario.wait, scenario.cancel] * 3 + [scenario.book_the_best, scenario.restart]
        with scenario.core.with_small_views(seed % 3):
            for _ in range(80):
                # Ends are rounded to a millisecond, so keep them clear of each other.
                scenario.core.advance(1 + scenario.chance.random())
                scenario.check()
                scenario.chance.choice(steps)()
                scenario.check()
    rarest = min(tally[name] for name in ("booked", "overlap", "kept off", "waiter served"))
    assert rarest > len(seeds)
    assert (
        min(tally[name] for name in ("too long", "over limit", "hold over limit")) > len(seeds) / 4
    )
