"""What the queue and long requests cost, counted in tries and in hosts touched, not in time."""

import difflib
from unittest import mock

import pytest

from schedload._core.holds.grants import Grants
from schedload._core.hosts.state import HostState
from schedload._core.index.compiled_query import CompiledQuery
from schedload._core.placement.rule import Kind
from schedload._core.policy import Pool
from schedload._model.errors import NoMatchError, RefusedError, suggestion
from schedload._model.units import GB


def calls_of(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def busy_hosts(core, count=20):
    """Each has 2 of its 4 CPUs free, and 4G of its 16G."""
    for number in range(count):
        dynamic = {"report_load": 2, "mem_free": 4 * GB, "temp": 70}
        core.add(f"h{number}", mem_total=16 * GB, rack=number // 2, dynamic=dynamic)


@pytest.mark.parametrize(
    ("parts", "kind", "rule", "part"),
    [
        ([{"cpus": 3}], Kind.NO_ROOM, "room", 0),
        ([{}, {"mem": "8G"}], Kind.NO_ROOM, "room", 1),
        ([{"cpus": 2, "count": 11}] * 2, Kind.NO_ROOM, "room", None),
        ([{"use": "seat=2"}], Kind.BLOCKED, "counter", None),
        ([{}, {"keep_idle_cpus": 50}], Kind.BLOCKED, "keep_idle_cpus", 1),
        ([{"gpus": 1}], Kind.CALLER_BLOCKED, "limit", None),
    ],
)
def test_a_refusal_names_its_kind_its_rule_and_its_part(make, parts, kind, rule, part):
    core = make(counters={"seat": 1}, user_limit={"gpus": 0})
    busy_hosts(core)
    refusal = core.refusal(*parts, allow_none=True)
    assert (refusal.kind, refusal.code, refusal.part) == (kind, rule, part)


@pytest.mark.parametrize(
    ("parts", "helps"),
    [
        ([{"count": 20}, {"classes": "vcs"}], "licence"),
        ([{"use": "seat"}], "seat"),
        ([{"mem": "8G"}], {"mem_free": 8 * GB}),
        ([{"match": "temp < 50"}], {"temp": 40}),
        ([{"count": 42}], {"report_load": 0}),
        ([{"count": 6, "same": "rack"}], {"report_load": 0}),
        ([{"keep_idle_cpus": 42}], {"report_load": 0}),
        ([{"count": 21}, {"count": 21}], {"report_load": 0}),
    ],
)
def test_a_waiter_is_tried_only_after_a_change_that_could_help(make, parts, helps):
    core = make(counters={"seat": 1})
    busy_hosts(core)
    core.add("licence", 1, by_request=1, class_vcs=1)
    holds = {"licence": core.pick(classes="vcs"), "seat": core.pick(use="seat", hold_load=0)}
    waiter = core.queue(*parts)
    with calls_of(Grants, "grant") as tries:
        for number in range(20):
            for load in (1, 3, 2):
                core.report(
                    f"h{number}", report_load=load, mem_free=(3 + load) * GB, temp=60 + load
                )
            core.advance(1)
        assert not tries.called
        if isinstance(helps, str):
            core.release(holds[helps])
        else:
            core.report("h7", **helps)
        assert waiter.hold and tries.call_count == 1


def test_room_for_one_of_many_sizes_costs_one_try(core):
    busy_hosts(core)
    waiters = [core.queue(mem=9 * GB + number) for number in range(200)]
    with calls_of(Grants, "grant") as tries:
        core.report("h3", mem_free=16 * GB)
    assert (core.served(), tries.call_count) == (waiters[:1], 1)


def test_room_that_a_report_opens_is_found_however_many_matches_are_watched(core):
    busy_hosts(core)
    waiters = [core.queue(match=f"temp == {number - 500}") for number in range(500)]
    for turn in range(300):
        core.report(f"h{turn % 20}", temp=turn)
    core.report("h3", temp=-1)
    core.advance(2, step=0.05)
    assert core.served() == waiters[-1:]


@pytest.mark.parametrize("more", [{}, {"rating": "pack"}, {"pool": "top"}])
def test_picks_of_many_sizes_share_their_views(make, more):
    core = make(pools={"top": Pool(), "below": Pool("top")})
    for number in range(300):
        core.add(f"h{number}", mem_total=(1 + number) * GB, pool=("top", "below")[number % 2])
    for _ in range(10):
        core.best(mem=GB, hold_time=0, **more)
    with calls_of(CompiledQuery, "rated") as ratings:
        assert all(core.best(mem=GB + size, hold_time=0, **more) for size in range(200))
    assert ratings.call_count < 300


def test_no_step_of_a_large_request_touches_many_hosts(core):
    for number in range(1000):
        core.add(f"h{number}")
    farm, most = core.farm, 0

    def in_steps(work):
        nonlocal most
        with calls_of(HostState, "recompute") as touched:
            try:
                while True:
                    touched.reset_mock()
                    next(work)
                    most = max(most, touched.call_count)
            except StopIteration as finished:
                most = max(most, touched.call_count)
                return finished.value

    in_steps(farm.explainer.explain(core.request(count=1000), core.now))
    for _ in range(2):
        hold = in_steps(farm.pick(core.request(count=1000, hold_key="k", hold_time=5), core.now))
        in_steps(farm.confirm(hold, core.now))
    assert len(hold.slots) == 1000
    for number in range(1000):
        core.set_drain(f"h{number}", drained=1, drained_until=5)
    in_steps(farm.tick(10))
    assert not core.holds() and 0 < most <= 100


def test_waiters_are_served_in_order_once_the_whole_of_a_large_release_is_back(core):
    for number in range(200):
        core.add(f"h{number}", 1)
    hold = core.pick(count=200)
    large, small = core.queue(count=200), core.queue()
    for _ in core.farm.release(hold.user, hold.key, core.now):
        core.farm.queue_service.step(core.now)
    core.settle()
    assert large.hold and not small.hold


def test_large_parts_that_need_the_same_hosts_are_impossible_by_counting(core):
    for number in range(300):
        core.add(f"h{number}")
    assert not core.is_impossible({"cpus": 4, "count": 200}, {"cpus": 2, "count": 200})
    with pytest.raises(NoMatchError, match="never take all of this request's slots together"):
        core.queue({"cpus": 4, "count": 200}, {"cpus": 2, "count": 201})


def test_a_search_that_runs_out_of_budget_does_not_say_impossible(core):
    for number in range(20):
        core.add(f"h{number}", 10, mem_total=100 * GB)
    # No two fit on a host, but neither CPUs nor memory alone show that.
    parts = [{"cpus": 9, "mem": "20G"}, {"cpus": 2, "mem": "90G"}] * 10 + [
        {"cpus": 9, "mem": "20G"}
    ]
    assert core.best(*parts[:20], hold_time=0)
    assert not core.best(*parts) and not core.is_impossible(*parts)


def test_free_slots_leave_out_hosts_that_are_set_aside(make):
    core = make(starvation_age=5)
    core.add("a", 4)
    core.add("b", 2)
    core.pick(host="a")
    core.queue(cpus=4)
    assert core.free_slots() == {"a": 3, "b": 2}
    core.advance(6)
    assert core.free_slots() == {"a": 0, "b": 2}
    assert core.capacity() == 2


def test_a_bug_met_by_one_waiter_fails_that_waiter_alone(core):
    core.add("a", 1)
    hold = core.pick()
    unlucky, other = core.queue(user="unlucky"), core.queue(mem=0, user="other")
    grant = Grants.grant

    def faulty(self, request, *more):
        1 / (request.caller.user != "unlucky")
        return (yield from grant(self, request, *more))

    with mock.patch.object(Grants, "grant", faulty), pytest.raises(ZeroDivisionError):
        core.release(hold)
    assert isinstance(unlucky.error, RefusedError) and other.hold


@pytest.mark.parametrize("typed", ["ndoe04711.farm.example", "node04711.fram.example"])
def test_the_nearest_of_many_names_is_found_by_comparing_few(typed):
    names = [f"node{number:05}.farm.example" for number in range(10_000)]
    with calls_of(difflib.SequenceMatcher, "set_seq1") as compared:
        assert suggestion(typed, names) == "; did you mean node04711.farm.example?"
    assert compared.call_count < 300
