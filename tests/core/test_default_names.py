"""Track records of jobs that name no app, and of holds under which a job could not start."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from schedload._core.features.track_records.records import REST_SECONDS
from schedload._core.features.track_records.rows import app_rows
from schedload._core.holds.grants import Grants
from schedload._core.jobs.facts import asked_facts
from schedload._core.reports.listings import hold_row
from tests.core.test_costs import calls_of

MAKE = {"program": "make", "job": "j", "user": "alice"}
_serials = itertools.count(1)


def three_hosts(core, cpus=2):
    core.add("bad", cpus, max_clock=9000)
    core.add("good1", cpus)
    core.add("good2", cpus)


def run_jobs(core, count, at_once, fails, **request):
    """Return the failures by host, and the share of the time that jobs waited beside a free CPU."""
    chance, failures, ends, asked, wasted = random.Random(1), Counter(), [], 0, 0
    began = core.now
    while True:
        fresh = [waiter.hold for waiter in core.served()]
        while asked < count and len(fresh) + len(ends) + len(core.waiters()) < at_once:
            asked += 1
            fresh += filter(None, [core.queue(**MAKE | {"job": f"j{asked}"} | request).hold])
        for hold in fresh:
            failed = fails(hold.hostnames[0])
            failures[hold.hostnames[0]] += failed
            seconds = 0.01 if failed else chance.uniform(5, 15)
            heapq.heappush(ends, (core.now + seconds, hold.key, hold, failed))
        if not ends:
            return +failures, wasted / (core.now - began)
        when, _, hold, failed = heapq.heappop(ends)
        if core.waiters() and any(core.free_slots().values()):
            wasted += when - core.now
        core.advance(when - core.now)
        core.release(hold, "failed" if failed else "ok")


def bench(core, **request):
    """Make `bad` a host that gets only probes."""
    for number, (host, outcome) in enumerate([("good1", "ok")] + [("bad", "failed")] * 3):
        core.release(core.pick(host=host, **MAKE | {"job": f"b{number}"} | request), outcome)


def fill_good_hosts(core):
    return [core.pick(host=host, cpus=2) for host in ("good1", "good2")]


def states(core):
    return [(row["hostname"], row["app"], row["state"]) for row in core.health_rows()]


@pytest.mark.parametrize("at_once", [1, 6, 40])
@pytest.mark.parametrize("worked_before", [0, 100])
def test_a_host_that_fails_everything_swallows_few_jobs(core, at_once, worked_before):
    three_hosts(core)
    if worked_before:
        run_jobs(core, worked_before, 40, lambda host: False)
    assert 1 <= run_jobs(core, 40, at_once, lambda host: host == "bad")[0]["bad"] <= 5


@pytest.mark.parametrize("app", [None, "sim"])
@pytest.mark.parametrize("seed", [0, 2, 3])
def test_chance_failures_elsewhere_do_not_clear_a_host_that_fails_everything(core, seed, app):
    three_hosts(core)
    chance = random.Random(seed)
    failures, _ = run_jobs(
        core, 200, 200, lambda host: host == "bad" or chance.random() < 0.1, app=app
    )
    assert failures["bad"] <= 15


def test_a_typo_does_not_make_jobs_wait_for_a_busy_host(core):
    three_hosts(core)
    core.pick(host="good2", cpus=2)
    for _ in range(20):
        core.release(core.queue(**MAKE).hold, "failed")
    assert all(core.queue(**MAKE).hold for _ in range(4))


def test_a_job_with_no_program_is_not_counted_against_its_host(core):
    three_hosts(core)
    bench(core, program=None)
    assert core.best(job="j") == "bad"


@pytest.mark.parametrize("at_once", [1, 40])
def test_a_command_that_fails_everywhere_restricts_no_host(core, at_once):
    three_hosts(core)
    run_jobs(core, 20, 20, lambda host: False)
    run_jobs(core, 40, at_once, lambda host: True)
    assert not states(core)
    assert all(core.queue(**MAKE).hold for _ in range(6))


@pytest.mark.parametrize("cpus", [2, 64])
@pytest.mark.parametrize("rate", [0.1, 0.3])
def test_a_command_that_fails_now_and_then_leaves_no_host_idle(core, cpus, rate):
    three_hosts(core, cpus)
    chance = random.Random(2)
    assert run_jobs(core, 600, 200, lambda host: chance.random() < rate)[1] < 0.05


def test_a_typo_marks_no_host_and_limits_none(core):
    three_hosts(core, 64)
    core.release(core.pick(host="good1", **MAKE | {"job": "earlier"}), "ok")
    core.release(core.pick(**MAKE), "failed")
    assert not states(core)
    assert core.capacity(**MAKE) == 3 * 64


def test_the_name_is_one_users_own(core):
    three_hosts(core)
    bench(core, user="b (alice", program="a")
    bench(core, user="bob", app="make (alice's)")
    assert core.best(**MAKE, hold_time=0) == "bad"
    assert core.best(**MAKE | {"program": "a (b"}, hold_time=0) == "bad"
    bench(core)
    assert core.best(**MAKE, hold_time=0) != "bad"
    for other in ({"user": "bob"}, {"program": "sh"}, {"app": "make"}, {"app": "make (alice's)"}):
        assert core.best(**MAKE | other, hold_time=0) == "bad"


@pytest.mark.parametrize("program", ["make", "a/b", "x" * 128])
def test_the_record_survives_a_restart_and_is_reset_by_its_shown_name(make, program):
    old, core = make(), make()
    three_hosts(old)
    bench(old, program=program)
    core.restore_from(old)
    three_hosts(core)
    name = f"{program[:118]} (alice's)"
    assert states(core) == [("bad", name, "probes only")]
    assert core.run(core.farm.reset_records("bad", name, core.now)) == [name]
    assert not states(core)


def test_a_stored_hold_keeps_its_name(make):
    old, core = make(), make()
    old.add("a", counter_licence=1)
    old.pick(**MAKE, use="licence")
    core.restore_from(old)
    assert {name: its["a"].running for name, its in core.apps().items()} == {"make (alice's)": 1}


def test_the_name_has_no_quota_no_timings_and_is_not_shown_as_an_app(make):
    core = make(daily_quota=1)
    core.add("a")
    for _ in range(3):
        core.release(core.pick(**MAKE), "ok", 10)
    hold = core.pick(**MAKE)
    assert not core.apps()["make (alice's)"]["a"].run_time.count
    assert not core.health_rows() and not list(app_rows(core.farm))
    assert hold_row(hold, core.now)["app"] is asked_facts(hold.request, core.now)["app"] is None


def test_waiters_of_many_programs_stand_in_one_line_and_cost_one_try(core):
    core.add("a", 1)
    hold = core.pick()
    waiters = [core.queue(**MAKE | {"program": f"p{number}"}) for number in range(200)]
    assert [core.place_of(one) for one in waiters] == list(range(1, 201))
    assert len({one.lane for one in waiters}) == 1
    with calls_of(Grants, "grant") as tries:
        core.release(hold)
    assert (core.served(), tries.call_count) == (waiters[:1], 1)


@pytest.mark.parametrize("is_free_at_first", [False, True])
def test_a_host_that_is_closed_to_one_program_serves_the_next_in_line(core, is_free_at_first):
    three_hosts(core)
    bench(core)
    good = fill_good_hosts(core)
    filler = None if is_free_at_first else core.pick(cpus=2)
    waiters = [core.queue(**MAKE | {"program": name}) for name in ["make", "make", *["sh"] * 3]]
    waiters.append(core.queue(**MAKE))
    if filler:
        core.release(filler)
    assert [one.hold.hostnames for one in waiters[2:4]] == [["bad"]] * 2
    waiting = [one for one in waiters if not one.hold]
    assert [core.place_of(one) for one in waiting] == [1, 2, 3, 4]
    core.served()
    for hold in good:
        core.release(hold)
    assert core.served() == waiting


def owned(**more):
    return {"session": "s", "serial": next(_serials), "hold_time": None} | more


def start(core, hold):
    """What `Hold.run` does where `bad` refuses ssh."""
    core.farm.outcomes.of_start(hold, 0, core.now, ok=hold.hostnames != ["bad"])


@pytest.mark.parametrize("app", [None, "sim"])
@pytest.mark.parametrize("outcome", [None, "failed", "ok"])
def test_holds_avoid_a_host_that_could_not_start_a_job(core, app, outcome):
    three_hosts(core)
    landed = Counter()
    for _ in range(12):
        hold = core.pick(**owned(app=app))
        start(core, hold)
        core.release(hold, outcome)
        landed[hold.hostnames[0]] += 1
    assert landed["bad"] == 1
    assert ("bad", "*", "last failed") in states(core)
    assert core.best(hold_time=0) == core.best() == "bad"


def test_holds_avoid_a_host_on_which_run_could_not_start_until_it_has_rested(core):
    three_hosts(core)
    core.advance(2 * REST_SECONDS)
    core.release(core.pick(**MAKE), "unstarted")
    core.advance(REST_SECONDS - 1)
    assert core.explain(**owned())["hostname"] != "bad"
    core.advance(2)
    assert core.explain(**owned())["hostname"] == "bad"


def test_a_start_clears_the_failure(core):
    three_hosts(core)
    hold = core.pick(**owned(app="sim"))
    core.farm.outcomes.of_start(hold, 0, core.now, ok=True)
    assert "*" not in core.apps()
    start(core, hold)
    core.farm.outcomes.of_start(hold, 0, core.now, ok=True)
    core.release(hold, "ok")
    assert states(core) == [("bad", "sim", "good")]
    assert core.best(**owned()) == "bad"


@pytest.mark.parametrize("app", [None, "sim"])
def test_a_hold_waits_for_a_host_that_can_start_jobs_if_there_is_one(make, app):
    core = make(owner_silence=1e6)
    three_hosts(core)
    fill_good_hosts(core)
    for _ in range(3):
        start(core, hold := core.queue(**owned(app=app)).hold)
        core.release(hold)
    waiter = core.queue(**owned(app=app))
    assert not waiter.hold
    assert "could not start" in core.explain(**owned(app=app, wait=1))["text"]
    for request in (owned(host="bad"), {}):
        assert core.release(core.queue(app=app, **request).hold)
    core.advance(REST_SECONDS + 1)
    assert waiter.hold.hostnames == ["bad"]


def test_a_timed_hold_passes_an_owned_one_that_avoids_the_free_host(core):
    three_hosts(core)
    fill_good_hosts(core)
    hold = core.pick(**owned(cpus=2))
    for _ in range(3):
        start(core, hold)
    first, timed = core.queue(**owned()), core.queue()
    assert core.place_of(timed) == 2
    core.release(hold)
    assert timed.hold and not first.hold
