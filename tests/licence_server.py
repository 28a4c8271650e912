"""A simulated licence server, with outside users and a queue of jobs, on the real scheduler."""

import itertools
import random
from dataclasses import dataclass

from schedload._core.policy import CounterSensor
from tests.core.driver import Driver

SEATS, JOB_SECONDS = 10, 600
# Outside users try this often on average, leave if no seat is free, and else stay about this long.
ARRIVAL_SECONDS, STAY_SECONDS = 200, 600


@dataclass
class Outcome:
    grants: int = 0
    # Grants beyond the seats that the last reading showed as free, less those yet to be taken.
    oversold: int = 0
    # Jobs that found no seat, since an outside user came after the reading.
    beaten: int = 0
    outside_users: int = 0
    # The share of the seats that were checked out, on average; and either that or granted.
    use: float = 0
    spoken_for: float = 0


def simulate(seed, *, hours, interval, checkout_time=30, latest=20, follows=True, names=False):
    """Jobs are always waiting, and the sensor reads the server every `interval` seconds.

    A job checks out up to `latest` seconds after its grant. With `names`, seats are listed.
    """
    sensors = {"sim": CounterSensor("free", checkout_time)} if follows else {}
    core, dice = Driver(counters={"sim": SEATS}, counter_sensors=sensors), random.Random(seed)
    core.add("farm", 100, dynamic={"free": 0})
    outcome, left, handles = Outcome(), 0, itertools.count()
    # When each outside user leaves; when each job checks out; and when each that has a seat ends.
    outside = {next(handles): dice.expovariate(1 / STAY_SECONDS) for _ in range(4)}
    starting, running = {}, {}
    for second in range(hours * 3600):
        core.advance(1)
        outside = {handle: end for handle, end in outside.items() if end > second}
        for hold in [hold for hold, (end, _) in running.items() if end <= second]:
            del running[hold]
            core.release(hold)
        if dice.random() < 1 / ARRIVAL_SECONDS and len(outside) + len(running) < SEATS:
            outside[next(handles)] = second + dice.expovariate(1 / STAY_SECONDS)
            outcome.outside_users += 1
        if second % interval == 0:
            # Jobs that have yet to check out have had their grants from an earlier reading.
            free = SEATS - len(outside) - len(running)
            left = free - len(starting)
            seats = [f"user@desk/{handle}" for handle in outside]
            seats += [f"user@farm/{handle}" for _, handle in running.values()]
            listed = {"free_users": " ".join(seats)} if names else {}
            core.report("farm", free=free, sensed={"free": 0}, **listed)
        for hold in [hold for hold, due in starting.items() if due <= second]:
            del starting[hold]
            if len(outside) + len(running) < SEATS:
                running[hold] = second + JOB_SECONDS, next(handles)
            else:
                outcome.beaten += 1
                left += 1
                core.release(hold)
        granted = [waiter.hold for waiter in core.served()]
        while len(core.waiters()) < 3:
            granted += filter(None, [core.queue(use="sim").hold])
        for hold in granted:
            starting[hold] = second + dice.randint(0, latest)
            outcome.grants += 1
            outcome.oversold += left <= 0
            left -= 1
        taken = len(outside) + len(running)
        outcome.use += taken / SEATS / (hours * 3600)
        outcome.spoken_for += min(SEATS, taken + len(starting)) / SEATS / (hours * 3600)
    core.check_invariants()
    return outcome
