"""A simulation of one user's long sweep, and of users with a few jobs who come after it."""

import heapq
import itertools
import random

from tests.core.driver import Driver
from tests.gpu_fields import A100, gpu_fields

SWEEP, SMALL_USERS, THEIR_JOBS, JOB_SECONDS = 1000, 5, 5, 600


def simulate(seed, hosts=2, gpus=8):
    """The small users' waits in seconds, and when the sweep's last job started."""
    core, dice = Driver(), random.Random(seed)
    for number in range(hosts):
        core.add(f"h{number}", 64, **gpu_fields(*[A100] * gpus))
    numbers, waits, last_start = itertools.count(), [], 0
    # Each is a time, a tie-breaker, and a user who arrives or a hold that ends.
    events = [(dice.uniform(60, 3600), next(numbers), f"user{n}") for n in range(SMALL_USERS)]
    events = sorted([(0, next(numbers), "sweeper"), *events])
    while events:
        time, _, event = heapq.heappop(events)
        core.advance(time - core.now)
        if isinstance(event, str):
            # The small users ask for less, so hosts that are set aside could keep them out.
            count, cpus = (SWEEP, 4) if event == "sweeper" else (THEIR_JOBS, 1)
            granted = [core.queue(user=event, gpus=1, cpus=cpus).hold for _ in range(count)]
        else:
            core.release(event)
            granted = []
        for hold in filter(None, granted + [waiter.hold for waiter in core.served()]):
            length = dice.uniform(0.5, 1.5) * JOB_SECONDS
            heapq.heappush(events, (core.now + length, next(numbers), hold))
            if hold.user == "sweeper":
                last_start = core.now
            else:
                waits.append(core.now - hold.request.since)
    core.check_invariants()
    return waits, last_start
