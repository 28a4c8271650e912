"""The scheduler alone with a long queue: what it costs, and who waits."""

import itertools
from statistics import median

from benchmarks.rig import against, interleaved
from schedload._core.policy import Account
from tests import sweep
from tests.core.driver import Driver


def _serving(waiters, accounts=5):
    """A full farm; 50 users wait in 8 ways. Each step frees a slot and refills."""
    core = Driver(accounts={f"account{n}": Account(50 * (n + 1)) for n in range(accounts)})
    for number in range(100):
        core.add(f"h{number}", 8, mem_total=2**40)
    numbers = itertools.count()

    def ask():
        n = next(numbers)
        account = f"account{n % accounts}" if accounts else None
        return core.queue(user=f"user{n % 50}", account=account, mem=f"{1 + n % 8}G")

    running = [ask().hold for _ in range(800)]
    for _ in range(waiters):
        ask()

    def step():
        core.release(running.pop(0))
        (served,) = core.served()
        running.append(served.hold)
        ask()

    return step


def serving_the_next():
    steps = {"50 waiters": _serving(50), "5,000 waiters": _serving(5000)}
    steps["5,000 with no accounts"] = _serving(5000, accounts=0)
    return against("50 waiters", interleaved(steps))


def waits_behind_a_sweep():
    """In minutes, over ten seeds."""
    runs = [sweep.simulate(seed) for seed in range(10)]
    waits = [wait / 60 for its, _ in runs for wait in its]
    return {
        "small users' median": round(median(waits), 1),
        "their longest": round(max(waits), 1),
        "the sweep's last start": round(median(last for _, last in runs) / 60),
    }
