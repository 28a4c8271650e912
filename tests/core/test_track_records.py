import heapq
import math
import random
from collections import Counter
from statistics import mean

import pytest

from schedload._core.features.platform_groups import queue_shares
from schedload._core.features.track_records.apps import CEILING
from schedload._core.features.track_records.average import Average
from schedload._core.features.usage import HALF_LIFE
from schedload._model.errors import NoMatchError, RefusedError
from schedload._model.units import DAY


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([10, 20, 30, 1000, -5], [4, 65, 6125]),
        ([10] * 18 + [29], [19, 11, 18]),
        ([10] * 19 + [29], [20, 10.19, 3.61]),
        ([10, math.nan, math.inf], [1, 10, 0]),
    ],
)
def test_the_running_average(samples, expected):
    average = Average()
    for sample in samples:
        average.add(sample, 0.01)
    assert average.record() == pytest.approx(expected)


def test_the_queue_is_split_by_throughput():
    throughputs = {"a": 700, "b": 290, "c": 10, "d": 0}
    assert queue_shares(75, throughputs) == (37, {"a": 26, "b": 11, "c": 1, "d": 1})


def allowances(core, app="sim"):
    return {host: record.allowance for host, record in core.apps()[app].items()}


def finish(core, host, outcome, elapsed=None, app="sim", **request):
    core.release(core.pick(host=host, app=app, **request), outcome, elapsed)


def ten_hosts(core):
    core.add("bad", 4, max_clock=9000)
    for number in range(9):
        core.add(f"good{number}", 4)


def run_jobs(core, count, at_once, outcome_on):
    """Keep `at_once` jobs asked for. A success takes about a minute; a failure is instant."""
    landed, ends, chance, asked = Counter(), [], random.Random(1), 0
    fresh = []
    while landed.total() < count or ends:
        while asked < count and asked - landed.total() + len(ends) < at_once:
            asked += 1
            if hold := core.queue(app="sim").hold:
                fresh.append(hold)
        for hold in fresh + [waiter.hold for waiter in core.served()]:
            outcome = outcome_on(hold.hostnames[0])
            seconds = chance.uniform(30, 90) if outcome == "ok" else 0.01
            heapq.heappush(ends, (core.now + seconds, hold.key, hold, outcome))
            landed[hold.hostnames[0]] += 1
        fresh = []
        when, _, hold, outcome = heapq.heappop(ends)
        core.advance(when - core.now)
        core.release(hold, outcome)
    return landed


@pytest.mark.parametrize("at_once", [1, 10, 500])
def test_a_host_that_fails_everything_gets_few_jobs_and_returns_once_mended(core, at_once):
    ten_hosts(core)
    landed = run_jobs(core, 500, at_once, lambda host: "failed" if host == "bad" else "ok")
    assert 5 <= landed["bad"] <= 25
    assert allowances(core)["bad"] == 1
    assert "bad fails at app sim: it gets only probes" in core.notes()
    assert "bad ranks last" in core.explain(app="sim")["text"]
    assert run_jobs(core, 300, at_once, lambda host: "ok")["bad"] >= 20
    assert allowances(core)["bad"] == CEILING
    assert core.notes()[-1] == "bad is back in full use for app sim"


def test_flaky_tests_are_not_announced_and_a_bad_host_still_stands_out(core):
    ten_hosts(core)
    chance = random.Random(2)
    run_jobs(
        core, 2000, 30, lambda host: "failed" if host == "bad" or chance.random() < 0.1 else "ok"
    )
    assert core.notes() == ["bad fails at app sim: it gets only probes"]


@pytest.mark.parametrize("at_once", [1, 500])
@pytest.mark.parametrize("worked_before", [0, 200])
def test_a_command_that_fails_everywhere_restricts_no_host(core, at_once, worked_before):
    ten_hosts(core)
    run_jobs(core, worked_before, 40, lambda host: "ok")
    run_jobs(core, 200, at_once, lambda host: "failed")
    assert set(allowances(core).values()) == {CEILING}
    assert all(core.queue(app="sim").hold for _ in range(40))


def test_an_allowance_halves_to_1_limits_jobs_at_once_and_doubles_back(core):
    core.add("a", 64)
    core.add("b")
    finish(core, "b", "ok")
    seen = []
    for outcome in ["failed", "timeout"] * 4 + ["ok"]:
        finish(core, "a", outcome)
        seen.append(allowances(core)["a"])
    assert seen == [64, 64, 8, 4, 2, 1, 1, 1, 2]
    assert [core.best(host="a", app="sim") for _ in range(3)] == ["a", "a", None]
    assert core.best(host="a", app="other") == "a"


def test_the_last_host_is_used_however_bad(core):
    core.add("a", class_only=1)
    core.add("b")
    finish(core, "b", "ok")
    for _ in range(10):
        finish(core, "a", "failed")
    assert core.queue(classes="only", app="sim").hold.hostnames == ["a"]


def test_with_no_app_a_failure_counts_only_if_the_same_job_succeeds_elsewhere(core):
    core.add("a", 8)
    core.add("b")
    for job in "xyz":
        finish(core, "a", "failed", app=None, job=job)
    finish(core, "b", "ok", app=None, job="another")
    assert not core.health_rows()
    for job in "xyz":
        finish(core, "b", "ok", app=None, job=job)
    assert allowances(core, "-")["a"] == CEILING // 8


def test_a_host_that_cannot_start_jobs_is_avoided_for_every_app(core):
    core.add("a", 8)
    core.add("b")
    finish(core, "a", "unstarted", app="one")
    assert core.best(app="another") == "b"
    finish(core, "a", "ok", app="third")
    assert core.best(app="another") == "a"


def test_the_daily_quota_caps_jobs_until_the_next_day(make):
    core = make(daily_quota=2)
    core.add("a")
    finish(core, "a", "ok")
    finish(core, "a", "ok")
    waiter = core.queue(app="sim")
    assert "daily quota of 2" in core.explain(app="sim")["text"]
    core.advance(DAY)
    assert waiter.hold


def test_an_outcome_counts_once_and_a_bad_run_time_poisons_nothing(core):
    core.add("a")
    hold = core.pick(app="sim", hold_time=5)
    core.advance(10)
    for _ in range(2):
        core.release(hold, "ok", 10)
    for elapsed in (-1, math.nan, math.inf, 1e30):
        finish(core, "a", "ok", elapsed)
    finish(core, "a", "ok", 1e6)
    (row,) = core.health_rows()
    assert (row["ok"], row["run_time"]) == (6, 55)


def test_records_are_bounded(core):
    core.add("a")
    with core.with_most_records(5):
        running = core.pick(app="long")
        for number in range(20):
            finish(core, "a", "ok", app=f"app{number}")
        core.release(running, "ok")
    assert len(core.apps()) == 5
    assert all(row["running"] == 0 for row in core.health_rows())


def mean_run_time(core, rating, sizes=(1,), load=0.3):
    """Twelve hosts with equal clocks and true speeds of 1, 2 and 4."""
    chance, ends, times, speeds_by_size = random.Random(7), [], [], {size: [] for size in sizes}
    speeds = {f"h{number:02}": (1, 2, 4)[number % 3] for number in range(12)}
    for name in speeds:
        core.add(name, 4)
    rate = load * 4 * sum(speeds.values()) / (100 * mean(sizes))
    for number in range(2000):
        arrival = core.now + chance.expovariate(rate)
        while ends and ends[0][0] < arrival:
            core.now, _, hold, seconds = heapq.heappop(ends)
            core.release(hold, "ok", seconds)
        core.now, size = arrival, chance.choice(sizes)
        hold = core.pick(app="sim", rating=rating, size=size)
        host = hold.slots[0].host
        seconds = (
            size * chance.uniform(50, 150) / speeds[host.name] * max(1, host.adj_load / host.cpus)
        )
        heapq.heappush(ends, (core.now + seconds, number, hold, seconds))
        times.append(seconds)
        speeds_by_size[size].append(speeds[host.name])
    return mean(times), {size: mean(found) for size, found in speeds_by_size.items()}


def test_fastest_learns_true_speeds_and_cuts_the_mean_run_time(make):
    core = make()
    assert mean_run_time(core, "fastest")[0] <= 0.7 * mean_run_time(make(), None)[0]
    told = core.explain(app="sim", rating="fastest", hold_load=0)
    assert told["winner"]["estimated_seconds"] == pytest.approx(25, rel=0.3)
    assert all(record.run_time.count > 10 for record in core.apps()["sim"].values())


def test_large_jobs_go_to_fast_hosts(core):
    speeds = mean_run_time(core, "fastest", sizes=(1, 10), load=0.4)[1]
    assert speeds[10] > 1.2 * speeds[1]


def two_platforms(core):
    core.add("x1", 8, osname="linux", archname="x86_64", cpu_model="old")
    core.add("x2", 2, osname="linux", archname="x86_64", cpu_model="new")
    core.add("arm", 6, osname="linux", archname="aarch64")


@pytest.mark.parametrize(("level", "hosts"), [("coarse", {"x1", "x2"}), ("fine", {"x1"})])
def test_a_group_keeps_to_the_platform_of_its_first_host(core, level, hosts):
    two_platforms(core)
    assert {core.best(group="g", platform=level) for _ in range(12)} == hosts


@pytest.mark.parametrize(("outcome", "next_host"), [("failed", "arm"), ("ok", "x2")])
def test_a_group_that_has_had_only_failures_is_freed(core, outcome, next_host):
    two_platforms(core)
    core.release(core.pick(group="g"), outcome)
    assert core.best(group="g", avoid=["x1"]) == next_host


def test_distinct_slots_of_a_group_find_a_platform_that_has_enough(core):
    two_platforms(core)
    core.add("huge", 64, osname="linux", archname="riscv64")
    assert core.best(group="g", count=2, distinct=True) == "x1 x2"
    with pytest.raises(NoMatchError, match="3 different hosts of one platform"):
        core.queue(group="h", count=3, distinct=True)


def test_a_bounded_queue_keeps_places_for_committed_groups(make):
    core = make(queue_limit=4)
    core.add("a", 1)
    core.pick(group="g")
    core.queue(), core.queue()
    with pytest.raises(RefusedError, match="2 places for requests with no platform"):
        core.queue()
    core.queue(group="g"), core.queue(group="g")
    with pytest.raises(RefusedError, match="queue is full"):
        core.queue(group="g")


def usage(core, column="total"):
    return {row["name"]: row[column] for row in core.usage_rows()}


def test_usage_is_cpu_time_scaled_by_speed_with_a_recent_figure_that_halves(core):
    core.add("a", max_clock=4000)
    hold = core.pick(cpus=2)
    core.advance(100)
    core.release(hold)
    core.advance(HALF_LIFE)
    assert usage(core) == dict.fromkeys(("user", "default", "a"), 400)
    assert usage(core, "recent")["user"] == pytest.approx(200)


def test_agreeing_replicas_are_credited_equally_and_the_odd_one_is_marked(core):
    for name, clock in [("a", 2000), ("b", 4000), ("c", 2000)]:
        core.add(name, max_clock=clock)
    hold = core.pick(count=3, distinct=True, app="sim", job="j")
    core.advance(10)
    core.release(hold)
    for _ in range(2):
        core.job_results("j", a="ok", b="ok", c="wrong")
    assert [usage(core)[name] for name in "abc"] == [15, 15, 0]
    marked = [(row["hostname"], row["wrong"]) for row in core.health_rows(troubled_only=True)]
    assert marked == [("c", 1)]


@pytest.mark.parametrize(("most", "running"), [(1100, 1000), (5, 10)])
def test_eviction_skips_the_records_of_running_jobs(core, most, running):
    core.add("a")
    with core.with_most_records(most):
        finish(core, "a", "ok", app="long0")
        holds = [core.pick(app=f"long{number}") for number in range(running)]
        for number in range(200):
            finish(core, "a", "ok", app=f"short{number}")
        rows = {row["app"]: row for row in core.health_rows()}
        assert all(rows[f"long{number}"]["running"] == 1 for number in range(running))
        assert rows["long0"]["ok"] == 1
        assert len(rows) <= max(most, running + 1)
        for hold in holds:
            core.release(hold, "ok")
        assert not any(row["running"] for row in core.health_rows())
