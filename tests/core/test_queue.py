from collections import deque

import pytest

from schedload._core.policy import Pool
from schedload._model.errors import NoMatchError, RefusedError
from schedload._model.units import GB


def test_waiters_are_served_by_priority_then_age_as_room_appears(core):
    core.add("a", 1)
    hold = core.pick()
    old, young, urgent = core.queue(), core.queue(cpus=1), core.queue(priority=-1)
    for expected in (urgent, old, young):
        core.release(hold)
        assert core.served() == [expected]
        hold = expected.hold


def test_a_report_or_a_new_host_serves_a_waiter(core):
    core.add("a", 1, dynamic={"report_load": 1})
    first, second = core.queue(), core.queue()
    core.report("a", report_load=0)
    core.add("b", 1)
    assert (first.hold.hostnames, second.hold.hostnames) == (["a"], ["b"])


def test_one_that_does_not_fit_is_passed_over(core):
    core.add("a", 4, mem_total=4096 << 20)
    core.add("b", 2, mem_total=8192 << 20)
    p, q, r = (
        core.queue(cpus=cpus, mem=f"{mb}M") for cpus, mb in [(3, 1000), (4, 1000), (1, 6000)]
    )
    assert (p.hold.hostnames, q.hold, r.hold.hostnames) == (["a"], None, ["b"])
    core.release(p.hold)
    assert q.hold.hostnames == ["a"]


def test_asking_again_with_a_key_keeps_its_place_and_holds_once(core):
    host = core.add("a", 1)
    hold = core.pick()
    first, _ = core.queue(hold_key="k"), core.queue()
    again = core.queue(hold_key="k")
    assert isinstance(first.error, RefusedError)
    core.release(hold)
    assert again.hold and host.adj_load == 1


def test_a_waiter_that_replaces_a_hold_counts_the_room_that_it_gives_back(core):
    host = core.add("a", 4)
    core.pick(hold_key="k", cpus=2)
    other = core.pick(cpus=2)
    bigger = core.queue(hold_key="k", cpus=4)
    core.release(other)
    assert bigger.hold and host.adj_load == 4


def stream_past(core, large, small, seconds):
    """Keep small jobs coming, one ending each second, and return when `large` was served."""
    running = deque(core.holds())
    for _ in range(seconds):
        core.queue(**small)
        core.advance(1)
        if running:
            core.release(running.popleft())
        running += [waiter.hold for waiter in core.served() if waiter is not large]
        if large.hold:
            return core.now
    return None


@pytest.mark.parametrize(
    ("large", "small"),
    [
        ({"cpus": 4}, {}),
        ({"hold_load": 4}, {}),
        ({"count": 4}, {}),
        ({"use": "seat=4", "hold_load": 0}, {"use": "seat"}),
    ],
)
def test_a_stream_of_small_requests_does_not_starve_a_large_one(make, large, small):
    core = make(starvation_age=60, counters={"seat": 4})
    core.add("a", *((64,) if "use" in large else (4,)), load_limit=64 if "use" in large else 4)
    for _ in range(4):
        core.pick(**small)
    assert 60 < stream_past(core, core.queue(**large), small, 200) < 70


def test_plain_best_avoids_a_set_aside_host_while_another_is_usable(make):
    core = make(starvation_age=10)
    core.add("big", 64)
    core.add("small", 1, load_limit=2)
    core.pick(host="big")
    core.queue(cpus=64)
    assert core.best() == "big"
    core.advance(11)
    assert [core.best(favor_host="big") for _ in range(3)] == ["small", "small", "big"]
    assert core.best(allow_none=True) is None


def test_load_that_no_hold_accounts_for_sets_nothing_aside(make):
    core = make(starvation_age=10)
    core.add("a", 4, dynamic={"report_load": 1})
    core.pick()
    core.queue(cpus=4)
    core.advance(100, step=1)
    assert core.best(allow_none=True) == "a"


@pytest.mark.parametrize(
    "asked", [{"app": "x"}, {"max_jobs": 2, "jobs_running": 2}, {"keep_idle_cpus": 9}]
)
def test_nothing_is_set_aside_for_a_waiter_that_room_would_not_help(make, asked):
    core = make(starvation_age=10, daily_quota=1)
    core.add("a", 8)
    hold = core.pick(cpus=8, app="x")
    waiter = core.queue(cpus=4, **asked)
    core.advance(20, step=1)
    core.release(hold, "ok")
    assert core.best(cpus=1) == "a" and not waiter.hold


def test_a_host_is_no_longer_set_aside_once_its_waiter_is_over_a_limit(make):
    core = make(starvation_age=10, user_limit={"cpus": 8})
    core.add("a", 8)
    core.add("b", 1)
    core.pick(host="a", user="other")
    core.queue(cpus=8)
    core.advance(20, step=1)
    assert core.best(cpus=1) == "b" and not core.best(cpus=1, user="other")
    core.advance(5, step=1)
    assert core.best(cpus=1, user="other") == "a"


def test_a_starved_waiter_gets_the_host_that_its_app_may_use(make):
    core = make(starvation_age=10, daily_quota=1)
    core.add("spent", 4)
    core.add("unspent", 4)
    core.release(core.pick(host="spent", app="x"), "ok")
    core.pick(host="unspent")
    core.queue(cpus=4, app="x")
    core.advance(20, step=1)
    assert core.free_slots() == {"spent": 4, "unspent": 0}


def test_a_counter_that_a_sensor_reports_may_rise(core):
    core.add("a", dynamic={"counter_disk": 0})
    waiter = core.queue(use="disk=2")
    core.report("a", counter_disk=2)
    assert waiter.hold


def test_a_host_is_no_longer_set_aside_once_its_waiter_leaves(make):
    core = make(starvation_age=10)
    core.add("a", 4)
    core.pick()
    large = core.queue(cpus=4)
    core.advance(11)
    small = core.queue()
    assert not small.hold
    core.withdraw(large)
    assert small.hold


def test_several_resources_are_all_or_nothing_and_never_deadlock(make):
    core = make(starvation_age=1)
    host = core.add("host", 1, class_sim=1)
    core.add("licence", 1, by_request=1, class_vcs=1)
    sim, vcs = {"classes": "sim"}, {"classes": "vcs"}
    held_licence = core.pick(classes="vcs")
    one, other = core.queue(sim, vcs), core.queue(vcs, sim)
    assert host.adj_load == 0
    core.advance(20, step=1)
    core.release(held_licence)
    assert (one.hold.hostnames, other.hold) == (["host", "licence"], None)
    core.release(one.hold)
    assert other.hold.hostnames == ["licence", "host"]


def test_a_choosy_part_is_not_crowded_out_by_an_easy_one(core):
    core.add("a", 1, class_gpu=1, max_clock=4000)
    core.add("b", 1)
    assert core.best({}, {"classes": "gpu"}, allow_none=True) == "b a"


def test_a_users_holds_and_waiters_are_bounded(make):
    core = make(max_holds_per_user=2, max_waiters_per_user=1)
    core.add("a", 3)
    first = core.pick()
    core.pick(user="other", hold_load=2)
    waiter = core.queue()
    with pytest.raises(RefusedError, match="1 waiters, the limit"):
        core.queue()
    core.pick()
    with pytest.raises(RefusedError, match="2 holds, the limit"):
        core.pick()
    core.add("b")
    assert not waiter.hold
    core.release(first)
    assert waiter.hold


def test_a_waiter_whose_user_has_the_most_holds_lets_other_users_pass(make):
    core = make(max_holds_per_user=1)
    core.add("a", 1, class_sim=1)
    core.add("b", 1)
    hold = core.pick(classes="sim", user="third")
    full, other = core.queue(classes="sim"), core.queue(classes="sim", user="other")
    assert core.best(host="b") == "b"
    core.release(hold)
    assert (core.served(), core.waiters()) == ([other], [full])


def test_only_an_older_request_may_take_a_host_that_is_set_aside(make):
    core = make(starvation_age=10)
    core.add("a", 4, dynamic={"temp": 60})
    core.pick()
    older, large = core.queue(match="temp < 50"), core.queue(cpus=4)
    core.advance(15, step=1)
    younger = core.queue()
    core.report("a", temp=40)
    assert core.served() == [older]
    assert core.waiters() == [large, younger]


@pytest.mark.parametrize(
    ("large", "small"),
    [
        ({"mem": "16G"}, {"mem": "1G"}),
        ({"gpus": 4}, {"gpus": 1}),
        ({"use": "disk=4"}, {"use": "disk"}),
    ],
)
def test_a_request_that_is_smaller_in_one_resource_may_not_take_a_set_aside_host(
    make, large, small
):
    core = make(starvation_age=10)
    core.add("a", 8, mem_total=16 << 30, gpus=4, counter_disk=4)
    hold, waiter = core.pick(**small), core.queue(**large)
    core.advance(15, step=1)
    assert core.pick(**small) is None
    core.release(hold)
    assert waiter.hold


@pytest.mark.parametrize(
    ("part", "small"),
    [({"cpus": 4}, {}), ({"mem": "4G"}, {"mem": "1G"}), ({"gpus": 4}, {"gpus": 1})],
)
def test_parts_that_each_need_a_whole_host_are_not_starved(make, part, small):
    core = make(starvation_age=60)
    for name in "ab":
        core.add(name, 64 if small else 4, mem_total=4 << 30, gpus=4)
    for _ in range(8):
        core.pick(**small)
    large = core.queue(part, part)
    assert stream_past(core, large, small, 100)
    assert sorted(large.hold.hostnames) == ["a", "b"]


@pytest.mark.parametrize(
    "parts",
    [
        [{"cpus": 4}] * 2,
        [{"cpus": 3}, {"cpus": 2}],
        [{"mem": "5G"}, {"mem": "4G"}],
        [{"gpus": 2}, {"gpus": 1}],
        [{"use": "disk"}] * 2,
    ],
)
def test_parts_that_together_need_more_than_the_farm_has_are_impossible_at_once(core, parts):
    core.add("a", 4, mem_total=8 << 30, gpus=2, counter_disk=1)
    with pytest.raises(NoMatchError):
        core.queue(*parts)
    assert not core.waiters()


@pytest.mark.parametrize(
    ("keyword", "field"), [("cpus", "cpus"), ("mem", "mem_total"), ("gpus", "gpus")]
)
def test_parts_that_fit_in_only_one_way_are_placed(core, keyword, field):
    core.add("a", **{"cpus": 8, field: 6})
    core.add("b", **{"cpus": 8, field: 4})
    assert core.best({keyword: 4}, {keyword: 3, "count": 2}) == "b a a"


@pytest.mark.parametrize(
    ("before", "after", "asked"),
    [
        ({"counters": {"seat": 1}}, {"counters": {"seat": 2}}, {"use": "seat"}),
        ({"host_counters": {"disk": 1}}, {"host_counters": {"disk": 2}}, {"use": "disk"}),
        ({"user_limit": {"jobs": 1}}, {}, {}),
    ],
)
def test_a_reload_serves_the_waiters_that_it_makes_room_for(make, before, after, asked):
    core = make(**before)
    core.add("a")
    core.pick(**asked)
    waiter = core.queue(**asked)
    assert not waiter.hold
    core.set_policy(**after)
    assert core.served() == [waiter] and waiter.hold


def test_waiters_watch_the_hosts_that_a_reload_adds_to_their_pool(make):
    core = make(pools={"top": Pool(), "below": Pool("top", False)})
    core.add("a", 1, pool="top", mem_total=8 * GB)
    core.add("b", 1, pool="below", mem_total=8 * GB)
    core.pick(host="a")
    hold = core.pick(host="b")
    waiters = [core.queue(pool="top", mem=mem) for mem in ("1G", "2G")]
    core.set_policy(pools={"top": Pool(), "below": Pool("top", True)})
    core.release(hold)
    assert core.served() == waiters[:1]
