"""Users take turns, by the largest part of the farm that each holds."""

from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schedload._core.policy import Account
from schedload._core.work import finish
from schedload._model.units import GB
from tests import sweep
from tests.core.driver import Driver
from tests.gpu_fields import A100, gpu_fields


def users_served(core, hold, count):
    """Whose waiters get the room as each in turn releases it."""
    users = []
    for _ in range(count):
        core.release(hold)
        (waiter,) = core.served()
        hold = waiter.hold
        users.append(hold.user)
    return users


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("seconds", [1, 3600], ids=["at once", "when the sweep is starved"])
@pytest.mark.parametrize("cpus", [4, 1], ids=["alike", "smaller"])
def test_one_job_behind_forty_of_another_users_is_next(core, gpus, seconds, cpus):
    core.add("a", 64, **gpu_fields(*[A100] * gpus))
    flood = [core.queue(user="flood", gpus=1, cpus=4) for _ in range(40)]
    core.advance(seconds, step=60)
    newcomer = core.queue(user="newcomer", gpus=1, cpus=cpus)
    assert core.place_of(newcomer) == 1
    core.release(flood[0].hold)
    assert core.served() == [newcomer]


def test_users_who_hold_nothing_take_turns_at_one_slot(core):
    core.add("a", 1)
    first = core.pick(user="ann")
    for user in ["ann"] * 3 + ["bo"] * 2 + ["cy"]:
        core.queue(user=user)
    assert users_served(core, first, 6) == ["bo", "cy", "ann", "bo", "ann", "ann"]


@pytest.mark.parametrize(
    ("held", "is_first"),
    [
        ({"cpus": 19}, True),
        ({"cpus": 21}, False),
        ({"mem": "190G"}, True),
        ({"mem": "210G"}, False),
        ({"gpus": 1}, False),
        ({"gpu_mem": "30G", "gpu_shared": True}, True),
        ({"gpu_mem": "35G", "gpu_shared": True}, False),
    ],
)
@pytest.mark.parametrize("by", ["user", "account"])
def test_the_resource_of_which_one_holds_most_decides(make, held, is_first, by):
    accounts = {"ann": Account(), "bo": Account()} if by == "account" else {}
    core = make(counters={"seat": 1}, accounts=accounts)
    core.add("a", 100, mem_total=1000 * GB, **gpu_fields(*[A100] * 4))
    core.pick(**{by: "ann"}, cpus=20), core.pick(**{by: "bo"}, **held)
    seat = core.pick(user="cy", use="seat")
    ann, bo = (core.queue(**{by: name}, use="seat") for name in ("ann", "bo"))
    core.release(seat)
    assert core.served() == [bo if is_first else ann]


def test_the_order_follows_the_farm_as_it_grows(make):
    core = make(counters={"seat": 1})
    core.add("a", 10, **gpu_fields(*[A100] * 4))
    core.pick(user="ann", cpus=5), core.pick(user="bo", gpus=1)
    seat = core.pick(user="cy", use="seat")
    bo, ann = (core.queue(user=name, use="seat") for name in ("bo", "ann"))
    assert (core.place_of(bo), core.place_of(ann)) == (1, 2)
    core.add("b", 90)
    core.release(seat)
    assert core.served() == [ann]


def test_a_large_job_of_a_user_who_holds_little_still_has_room_set_aside(make):
    core = make(starvation_age=10)
    core.add("a", 4), core.add("shells", 1, by_request=1)
    core.pick(user="ann", host="shells")
    running = [core.pick(user=f"user{number}", cpus=1) for number in range(4)]
    large = core.queue(user="ann", cpus=4)
    core.advance(20, step=1)
    for hold in running:
        core.queue(user=hold.user, cpus=1)
        core.release(hold)
    assert core.served() == [large]


def test_places_in_line_are_the_order_in_which_new_room_is_given(core):
    core.add("a", 3)
    for user in ("ann", "ann", "bo"):
        core.pick(user=user)
    waiters = [core.queue(user=user) for user in ["ann"] * 3 + ["bo"] * 4 + ["cy"] * 5]
    listed = finish(core.farm.queue.in_order())
    assert [core.place_of(waiter) for waiter in listed] == list(range(1, 13))
    core.add("b", 12)
    served = core.served()
    assert [one.request.caller.user for one in listed[:3]] == ["cy", "bo", "cy"]
    assert all(set(served[:count]) == set(listed[:count]) for count in (1, 3, 6, 9, len(waiters)))


def test_small_users_wait_minutes_behind_a_sweep_of_ten_hours():
    waits, last_start = sweep.simulate(1)
    assert len(waits) == 25 and last_start > 9 * 3600
    assert max(waits) < 2 * sweep.JOB_SECONDS


SIZE = {"cpus": 1000, "mem": 1000 * GB, "gpus": 64}
amounts = st.fixed_dictionaries(
    {
        "cpus": st.integers(1, 40),
        "mem": st.integers(0, 40).map(GB.__mul__),
        "gpus": st.integers(0, 2),
    }
)
users = st.sampled_from(["ann", "bo", "cy", "di"])
steps = st.lists(
    st.tuples(st.sampled_from(["hold", "wait", "wait", "free"]), users, amounts, st.integers(0, 1)),
    min_size=10,
    max_size=24,
)


@settings(max_examples=100)
@given(steps=steps)
def test_the_seat_goes_to_the_oldest_waiter_of_a_user_who_holds_least(steps):
    core = Driver(counters={"seat": 1}, starvation_age=1e6)
    core.add("a", SIZE["cpus"], mem_total=SIZE["mem"], gpus=SIZE["gpus"])
    seat, held, waiting = core.pick(user="first", use="seat"), [], []
    asks, last = {}, {}

    def rank(waiter):
        own = [its for user, its in held if user == waiter.request.caller.user]
        parts = (Fraction(sum(its[kind] for its in own), size) for kind, size in SIZE.items())
        just_left = last if seat.user == waiter.request.caller.user else {}
        least = (Fraction(just_left.get(kind, 0) * 99, 100 * size) for kind, size in SIZE.items())
        return waiter.request.priority, max(*parts, *least)

    for verb, user, asked, priority in steps:
        if verb == "hold":
            assert core.pick(user=user, **asked)
            held.append((user, asked))
        elif verb == "wait":
            waiting.append(core.queue(user=user, use="seat", priority=priority, **asked))
            asks[waiting[-1]] = asked
        elif waiting:
            core.release(seat)
            (served,) = core.served()
            equals = [one for one in waiting if rank(one) == min(map(rank, waiting))]
            assert served is next(
                one for one in equals if one.request.caller.user == served.hold.user
            )
            waiting.remove(served)
            seat, last = served.hold, asks[served]
    core.check_invariants()


def test_a_user_with_a_shell_is_next_for_the_one_gpu(core):
    core.add("a", 64, gpus=1)
    core.pick(user="small", cpus=1)
    first, *_ = (core.queue(user="sweeper", gpus=1) for _ in range(40))
    core.queue(user="small", gpus=1), core.queue(user="small", gpus=1)
    assert users_served(core, first.hold, 4) == ["small", "sweeper"] * 2


def test_a_gpu_that_is_withheld_is_no_part_of_the_farm(core):
    core.add("a", 64, **gpu_fields(A100, A100), gpu1_withheld="in MIG mode")
    assert core.farm.table.size.gpus == 1
