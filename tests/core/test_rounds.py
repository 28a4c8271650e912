"""Picks that compete with the waiters for the room that their owner frees."""

import itertools

import pytest

from schedload._core.policy import Account
from schedload._core.work import finish
from schedload._model.errors import RefusedError

_serials = itertools.count(1)


def owned(core, **given):
    owner = {"session": "s", "serial": next(_serials), "hold_time": None, "wait": 60}
    return core.request(**owner | given)


def releases(core, holds):
    for hold in holds:
        yield from core.farm.release(hold.user, hold.key, core.now)


def round_of(core, ends, requests):
    """Whether each request is granted."""
    holds = core.run(core.farm.pick_after(releases(core, ends), requests, core.now))
    assert not [one for one in core.waiters() if one.request in requests]
    return [bool(hold) for hold in holds]


def fill(core, cpus=4, **given):
    core.add("a", cpus)
    core.now += 1
    return [core.pick(**given) for _ in range(cpus)]


def test_with_nobody_waiting_each_pick_that_fits_is_granted(core):
    held = fill(core)
    requests = [owned(core, cpus=cpus) for cpus in (1, 3, 1, 1)]
    assert round_of(core, held[:2], requests) == [True, False, True, False]


@pytest.mark.parametrize(
    ("mine", "granted"),
    [
        ({}, [True, False]),
        ({"priority": -1}, [True, True]),
        ({"waited": 1}, [True, False]),
        ({"priority": 1, "waited": 1}, [True, False]),
    ],
)
def test_picks_and_a_waiter_are_served_by_priority_and_then_in_turn(core, mine, granted):
    held = fill(core)
    waiter = core.queue(user="other")
    core.now += 0.1
    assert round_of(core, held[:2], [owned(core, **mine) for _ in range(2)]) == granted
    assert bool(waiter.hold) != all(granted)


def test_a_batch_keeps_its_share_and_no_more(make):
    core = make(accounts={"big": Account(weight=3), "small": Account(weight=1)})
    held = fill(core, 8, account="big")
    waiters = [core.queue(user="other", account="small") for _ in range(8)]
    assert sum(round_of(core, held, [owned(core, account="big") for _ in range(8)])) == 6
    assert sum(bool(one.hold) for one in waiters) == 2


def test_a_waiter_that_cannot_use_the_room_holds_up_no_pick_and_no_limit_applies(make):
    core = make(queue_limit=2, max_waiters_per_user=1)
    held = fill(core)
    core.add("b", 1, class_other=1)
    core.pick(classes="other")
    core.queue(user="other", classes="other")
    assert round_of(core, held, [owned(core) for _ in range(5)]) == [True] * 4 + [False]


def test_picks_in_the_queue_take_no_place_from_a_waiter(make):
    core = make(queue_limit=4, max_waiters_per_user=1)
    held = fill(core, 32)
    core.queue(user="other")
    work = core.farm.pick_after(releases(core, held), [owned(core) for _ in range(32)], core.now)
    while len(core.waiters()) < 5:
        next(work)
    request = core.request(wait=60, cpus=32)
    waiter = finish(core.farm.queue_service.add(request, core.refusal(cpus=32), core.now))
    core.run(work)
    assert core.waiters() == [waiter]


@pytest.mark.parametrize("others_wait", [False, True])
def test_a_pick_takes_no_key_that_is_in_use_and_no_cancelled_id(core, others_wait):
    held = fill(core)
    if others_wait:
        core.queue(user="other", cpus=4)
    core.farm.job_control.recall_batch("b", "user", core.now)
    core.run(core.farm.job_control.cancel("b", "user", [], core.now))
    picks = [{"hold_key": key} for key in (held[3].key, "new", "new")] + [
        {"job_id": "b.1", "batch": "b"}
    ]
    granted = round_of(core, held[:3], [owned(core, **one) for one in picks])
    assert granted == [False, True, False, False] and held[3] in core.holds()


def test_an_end_that_fails_leaves_no_pick_behind_and_the_waiters_are_served(core):
    held = fill(core)
    waiter = core.queue(user="other")

    def ends():
        yield from releases(core, held[:2])
        raise RefusedError("no")

    with pytest.raises(RefusedError):
        core.run(core.farm.pick_after(ends(), [owned(core)], core.now))
    core.settle()
    assert waiter.hold and not core.waiters() and len(core.holds()) == 3


def test_a_round_that_is_cut_short_keeps_neither_holds_nor_waiters(core):
    held = fill(core, 32)
    waiter = core.queue(user="other")
    work = core.farm.pick_after(releases(core, held), [owned(core) for _ in range(32)], core.now)
    while not waiter.hold:
        next(work)
    work.close()
    core.settle()
    assert (core.holds(), core.waiters()) == ([waiter.hold], [])
