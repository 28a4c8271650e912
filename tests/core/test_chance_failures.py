"""A host is singled out only for failing more than the others, in seeded simulations."""

import heapq
import itertools
import random
from collections import Counter, deque

import pytest

NAMES = [{"app": "sim"}, {"program": "tests.txt"}]


def run_batch(core, fails, chance, *, hosts, cpus=4, retries=0, tests=500, **name):
    """Return the failures by host, and the hosts that were shown as failing at any time."""
    for number in range(hosts):
        core.add(f"h{number}", cpus)
    backlog, ends, order = deque((test, ()) for test in range(tests)), [], itertools.count()
    failures, shown = Counter(), set()
    while backlog or ends:
        while backlog:
            test, tried = backlog[0]
            hold = core.pick(**name, job=f"t{test}", avoid=list(tried), wait=60)
            if not hold:
                break
            backlog.popleft()
            failed = fails(test, hold.hostnames[0])
            seconds = 0.01 if failed else chance.uniform(5, 15)
            heapq.heappush(ends, (core.now + seconds, next(order), hold, test, tried, failed))
        core.now, _, hold, test, tried, failed = heapq.heappop(ends)
        core.release(hold, "failed" if failed else "ok")
        if failed:
            failures[hold.hostnames[0]] += 1
            if len(tried) < retries:
                backlog.appendleft((test, (*tried, *hold.hostnames)))
        shown |= singled_out(core)
    return failures, shown


def singled_out(core):
    return {row["hostname"] for row in core.health_rows(troubled_only=True)}


def failing(kind, chance):
    if kind == "scattered":
        broken = set(chance.sample(range(500), 15))
    elif kind == "clustered":
        broken = {first + step for first in chance.sample(range(100, 495), 3) for step in range(5)}
    else:
        return lambda test, host: chance.random() < kind
    return lambda test, host: test in broken


@pytest.mark.parametrize("name", NAMES, ids=["app", "no app"])
@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.parametrize("kind", ["scattered", "clustered", 0.03, 0.2])
@pytest.mark.parametrize(
    "hosts", [3, *(pytest.param(count, marks=pytest.mark.slow) for count in (2, 10, 40))]
)
def test_tests_that_fail_anywhere_single_out_no_host(core, hosts, kind, retries, name):
    chance = random.Random(1)
    _, shown = run_batch(core, failing(kind, chance), chance, hosts=hosts, retries=retries, **name)
    assert not shown


@pytest.mark.parametrize("name", NAMES, ids=["app", "no app"])
@pytest.mark.parametrize("breaks_at", [0, 200])
@pytest.mark.parametrize("kind", [0, "scattered"])
def test_a_host_that_fails_everything_is_singled_out_among_them(core, kind, breaks_at, name):
    chance = random.Random(1)
    anywhere = failing(kind, chance)

    def fails(test, host):
        return anywhere(test, host) or (host == "h0" and test >= breaks_at)

    failures, shown = run_batch(core, fails, chance, hosts=4, **name)
    assert shown == singled_out(core) == {"h0"}
    # Its first jobs and the probes. Each job that it had begun before it broke lets in three more.
    assert failures["h0"] <= (27 if breaks_at and "program" in name else 18)


@pytest.mark.parametrize("name", NAMES, ids=["app", "no app"])
def test_a_host_that_fails_a_third_of_its_jobs_is_singled_out(core, name):
    chance = random.Random(1)

    def fails(test, host):
        return chance.random() < (0.33 if host == "h0" else 0.01)

    run_batch(core, fails, chance, hosts=4, **name)
    assert singled_out(core) == {"h0"}
