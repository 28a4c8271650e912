"""Counters that follow a sensor, and the listing of counters."""

import pytest

from schedload._core.policy import CounterSensor
from tests.core.test_jobs import ask, join, start
from tests.licence_server import simulate

POLICY = {
    "counters": {"vcs": 10},
    "counter_sensors": {"vcs": CounterSensor("free", checkout_time=30, stale_after=300)},
}


@pytest.fixture
def core(make):
    core = make(**POLICY, owner_silence=3600)
    core.add("farm", 100)
    core.add("lic", dynamic={"free": 10}, interval=60)
    return core


def read(core, free, *, after=0, age=0):
    core.advance(after)
    core.report("lic", free=free, sensed={"free": age})
    return core.capacity(use="vcs")


def test_seats_that_are_taken_outside_are_not_offered(core):
    assert read(core, 3) == 3
    waiter = core.queue(use="vcs=4")
    assert "3 of 10 free, with 7 taken outside" in core.explain(use="vcs=4")["text"]
    assert read(core, 4) == 0 and waiter.hold


def test_a_reading_may_be_text_that_spells_a_number(core):
    assert [read(core, free) for free in ("007", "3.00", "many")] == [7, 3, 0]


def test_a_grant_counts_on_top_of_the_reading_and_then_as_part_of_it(core):
    read(core, 5)
    hold = core.pick(use="vcs=2")
    assert read(core, 5, after=10) == 3
    assert read(core, 3, after=10) == 1
    assert read(core, 3, after=10) == 3
    core.release(hold)
    assert core.capacity(use="vcs") == 3
    assert read(core, 5) == 5


def test_only_a_reading_from_after_the_checkout_time_includes_a_grant(core):
    read(core, 5)
    core.pick(use="vcs=2")
    core.advance(100)
    core.report("lic")
    assert core.capacity(use="vcs") == 3
    assert read(core, 5, age=80) == 3


@pytest.mark.parametrize("event", ["start", "attach", "start, reload", "start, restart"])
def test_the_checkout_time_begins_again_when_a_job_starts(make, core, event):
    join(core)
    read(core, 5)
    hold = ask(core, "late", use="vcs=2", host="a")
    assert read(core, 5, after=30) == 5
    assert core.attach(hold, 7) if event == "attach" else start(core, hold) == "started"
    if "reload" in event:
        core.set_policy(**POLICY | {"counter_sensors": {"vcs": CounterSensor("free", 30, 600)}})
    if "restart" in event:
        old, core = core, make(**POLICY, owner_silence=3600)
        core.restore_from(old)
        core.add("lic", 100, dynamic={"free": 5}, interval=60)
        join(core)
    assert read(core, 5, after=29) == 3
    assert read(core, 3, after=1) == 3


def test_a_reporter_that_gives_no_times_has_its_value_taken_as_current(core):
    core.report("lic", free=2)
    core.pick(use="vcs")
    core.report("lic", free=1)
    waiter = core.queue(use="vcs")
    core.advance(29)
    core.report("lic")
    assert not waiter.hold
    core.advance(1)
    core.report("lic")
    assert waiter.hold


def test_the_total_holds_even_if_jobs_have_not_taken_their_seats(core):
    core.pick(use="vcs=8")
    assert read(core, 50, after=60) == 2


def test_a_hold_may_be_replaced_while_the_server_is_full(core):
    core.pick(use="vcs=2", hold_key="mine")
    read(core, 0, after=60)
    assert core.pick(use="vcs=3", hold_key="mine") is None
    assert core.pick(use="vcs=2", hold_key="mine")


def fall_silent(core):
    core.advance(200)


def read_too_seldom(core):
    for _ in range(6):
        core.advance(60)
        core.report("lic")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda core: core.report("lic", free=None), "stale: lic no longer reports free"),
        (lambda core: core.report("lic", free="down"), "free on lic is 'down', not a number"),
        (lambda core: core.leave("lic"), "stale: lic, which reads free, is not reporting"),
        (fall_silent, "stale: lic, which reads free, is not reporting"),
        (read_too_seldom, "stale: lic read free 6m00s ago"),
    ],
)
def test_while_the_reading_is_stale_new_grants_wait_and_say_why(core, spoil, reason):
    read(core, 10)
    hold = core.pick(use="vcs")
    spoil(core)
    waiter = core.queue(use="vcs")
    assert not waiter.hold and core.holds() == [hold]
    assert reason in core.explain(use="vcs")["text"]
    assert reason in core.counter_rows()["vcs"]["problem"]
    if not core.host("lic").present:
        core.add("lic", dynamic={"free": 10})
    else:
        read(core, 10)
    assert waiter.hold


def test_a_field_that_no_host_reports_is_named_and_any_host_may_bring_it(make):
    core = make(**POLICY)
    core.add("farm")
    waiter = core.queue(use="vcs")
    assert core.farm.resources.problems(core.now) == [
        "counter vcs grants nothing new, as no host reports the field free"
    ]
    core.report("farm", free=1)
    assert waiter.hold and not core.farm.resources.problems(core.now)


def test_of_two_hosts_the_later_reading_counts(core):
    core.add("spare", dynamic={"free": 10})
    assert read(core, 4, after=20) == 4
    core.report("spare", free=9, sensed={"free": 10})
    assert core.capacity(use="vcs") == 4
    core.leave("lic")
    core.advance(10)
    core.report("spare", free=6, sensed={"free": 0})
    assert core.capacity(use="vcs") == 6


def test_a_reload_and_a_restart_still_count_recent_grants_on_top(make):
    old, new = make(counters={"vcs": 10}), make(**POLICY)
    old.add("lic", 100, dynamic={"free": 5})
    old.pick(use="vcs=2")
    old.set_policy(**POLICY)
    assert old.capacity(use="vcs") == 3
    new.restore_from(old, down_for=5)
    new.add("lic", 100, dynamic={"free": 5})
    assert new.capacity(use="vcs") == 3


def test_a_request_that_outsiders_keep_waiting_holds_up_no_smaller_one(make):
    core = make(**POLICY, starvation_age=10)
    core.add("lic", 100, dynamic={"free": 3})
    core.queue(use="vcs=8")
    core.advance(20, step=1)
    assert core.pick(use="vcs")


@pytest.mark.parametrize("fields", [{"free": 0}, {}], ids=["taken outside", "no reading"])
def test_no_host_is_set_aside_for_a_request_that_could_not_have_its_seat(make, fields):
    core = make(**POLICY, starvation_age=10)
    core.add("a", 4, dynamic=fields)
    first, *_ = (core.pick(cpus=1, hold_time=600) for _ in range(4))
    core.queue(cpus=4, use="vcs")
    core.advance(20, step=1)
    core.release(first)
    assert core.pick(cpus=1)


def test_the_listing_has_totals_users_and_waiters(make):
    core = make(**POLICY, host_counters={"disk": 2})
    core.add("a", 100, dynamic={"free": 6})
    core.add("b", counter_disk=3)
    core.pick(use="vcs=2,disk", count=2, user="ann"), core.pick(use="vcs", user="bo")
    core.queue(use="vcs=2"), core.queue(use="vcs=2"), core.queue({"use": "vcs"}, {"use": "vcs"})
    rows = core.counter_rows()
    assert [
        [row[key] for key in ("name", "total", "used", "outside", "waiting", "users", "held")]
        for row in rows.values()
    ] == [
        ["disk", 5, 2, 0, 0, ["ann"], {"ann": 2}],
        ["vcs", 10, 9, 4, 3, ["ann", "bo"], {"ann": 4, "bo": 1}],
    ]


@pytest.mark.parametrize(("seed", "interval"), [(1, 10), (2, 30)])
def test_a_licence_server_is_kept_full_and_never_oversold(seed, interval):
    outcome = simulate(seed, hours=4, interval=interval)
    assert outcome.grants > 100 and outcome.outside_users > 5
    assert outcome.oversold == 0
    assert outcome.use >= 0.9


def test_without_the_sensor_the_same_simulation_oversells():
    assert simulate(1, hours=1, interval=10, follows=False).oversold


@pytest.mark.parametrize("seed", [1, 2])
def test_with_names_a_late_checkout_is_never_oversold(seed):
    late = {"hours": 4, "interval": 30, "latest": 300}
    outcome = simulate(seed, names=True, **late)
    assert outcome.grants > 100 and outcome.oversold == 0
    assert outcome.spoken_for >= 0.9
    assert simulate(seed, **late).oversold


def listed(core, free, *seats, after=60, age=0):
    core.advance(after)
    core.report("lic", free=free, free_users=" ".join(seats), sensed={"free": age})
    return core.capacity(use="vcs")


def test_a_grant_counts_until_its_own_seats_appear(core):
    old = "user@farm/1"
    assert listed(core, 5, old) == 5
    core.pick(use="vcs=3", host="farm")
    assert listed(core, 5, old, after=3000) == 2
    assert listed(core, 3, old, "user@desk/2", "other@farm/3") == 0
    assert listed(core, 3, old, "user@FARM.example/4*2") == 2
    assert listed(core, 2, old, "user@FARM.example/4*2", "user@farm/5") == 2


def test_a_seat_is_known_by_the_machines_own_name_too(core):
    core.add("alias", nodename="real.example")
    listed(core, 5)
    core.pick(use="vcs", host="alias")
    assert listed(core, 4, "user@real/1") == 4


def test_the_seat_of_a_job_that_has_just_ended_is_not_taken_for_the_next_jobs(core):
    listed(core, 5)
    first, _ = (core.pick(use="vcs", host="farm") for _ in range(2))
    core.advance(10)
    core.release(first)
    assert listed(core, 4, "user@farm/1", after=1, age=5) == 3
    assert listed(core, 5) == 4


def test_after_a_restart_a_running_jobs_seat_is_found_again(make, core):
    core.pick(use="vcs", host="farm")
    new = make(**POLICY)
    new.restore_from(core, down_for=5)
    new.add("farm", 100)
    new.add("lic", dynamic={"free": 4, "free_users": "user@farm/1"})
    assert new.capacity(use="vcs") == 4


def test_a_second_checkout_is_not_taken_for_a_later_jobs_first(core):
    listed(core, 2)
    core.pick(use="vcs", host="farm")
    assert listed(core, 1, "user@farm/101") == 1
    core.pick(use="vcs", host="farm")
    assert listed(core, 1, "user@farm/102") == 0


def test_a_seat_that_is_given_back_is_kept_for_its_hold(core):
    listed(core, 1)
    hold = core.pick(use="vcs", host="farm")
    assert [listed(core, 0, "user@farm/101"), listed(core, 1)] == [0, 0]
    core.release(hold)
    assert core.capacity(use="vcs") == 1


def test_a_seat_that_outlasts_the_hold_it_was_put_down_to_is_anothers(core):
    listed(core, 5)
    first, _ = (core.pick(use="vcs", host="farm") for _ in range(2))
    assert listed(core, 4, "user@farm/1") == 3
    core.release(first)
    assert listed(core, 4, "user@farm/1") == 4
