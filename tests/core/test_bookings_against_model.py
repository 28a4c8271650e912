"""Random bookings, picks and restarts, against a diary of what each caller was promised.

The model is a list of periods and a count of CPUs. It shares no code with the scheduler.
"""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from schedload._core.bookings.booking import Booking

HOSTS = {"a": 1, "b": 2, "c": 4}
USERS = ("ann", "bob", "cy")
LENGTHS = (300, 600, 1800, 7200)
# Within the first, a booking is near. Beyond the second, it is not.
NEAR, FAR = 3600, 3900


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
        self.make, self.chance, self.tally = make, random.Random(seed), tally
        self.core, self.periods, self.waiting = make(starvation_age=1e9), [], []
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

    def with_room_for(self, asked):
        held = Counter(name for hold in self.core.holds() for name in hold.hostnames)
        return {name for name in HOSTS if held[name] < HOSTS[name] and self.may_have(name, asked)}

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
        ahead = choice([None] * (kind == "reserved") + [300, 600, 900, 2400, 6000])
        length = choice([None] * (kind == "reserved") + list(LENGTHS))
        start = now + (ahead or 0)
        rivals = self.on(host, "reserved") if kind == "reserved" else []
        rivals += self.on(host, "drained") if ahead else []
        end = start + length if length else math.inf
        if not ahead and not length:
            rivals = [one for one in rivals if one.user != user or one.start <= now]
        if not length:
            end = min([one.start for one in rivals if one.start > start], default=end)
        found = self.core.book(host, user, kind, start=ahead, duration=length, if_free=True)
        is_free = not any(one.overlaps(start, end) for one in rivals)
        assert isinstance(found, Booking) == is_free
        if is_free:
            assert found.end == pytest.approx(end, abs=0.01)
            self.periods.append(Period(host, user, kind, start, found.end, found))
        self.tally["booked" if is_free else "overlap"] += 1

    def cancel(self):
        if self.periods:
            period = self.chance.choice(self.periods)
            # One that began inside its user's longer one is part of that now.
            if not (self.in_force(period.host, period.kind)[1:]):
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
        old, self.core, self.waiting = self.core, self.make(starvation_age=1e9), []
        self.core.restore_from(old)
        self.add_hosts()
        self.core.advance(1)

    def check(self):
        self.periods = [one for one in self.periods if one.end > self.core.wall]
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
                    # Only a present reservation runs on through its own user's booking.
                    assert first.user == second.user and first.start <= self.core.wall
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
        steps += [scenario.wait, scenario.cancel] * 3 + [scenario.restart]
        with scenario.core.with_small_views(seed % 3):
            for _ in range(80):
                # Ends are rounded to a millisecond, so keep them clear of each other.
                scenario.core.advance(1 + scenario.chance.random())
                scenario.check()
                scenario.chance.choice(steps)()
                scenario.check()
    rarest = min(tally[name] for name in ("booked", "overlap", "kept off", "waiter served"))
    assert rarest > 4 / 3 * len(seeds)
