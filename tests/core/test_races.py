"""One piece of long work is stopped after each of its steps in turn, while another runs."""

import itertools
from collections import deque

import pytest

from schedload._core.holds.hold import Hold
from schedload._core.work import finish
from schedload._model.errors import RefusedError


class Paused:
    """Work that has done some of its steps. `result` finishes it."""

    def __init__(self, work, steps):
        self._work, self.is_done = work, False
        try:
            for _ in range(steps):
                next(work)
        except StopIteration as finished:
            self._value, self.is_done = finished.value, True

    def result(self):
        return self._value if self.is_done else finish(self._work)


def wide_farm(make, **policy):
    core = make(**policy)
    for number in range(300):
        core.add(f"h{number}", x=number, gpus=1, osname="linux" if number > 150 else "bsd")
    return core


def pauses(make, asked, **policy):
    """A new farm for each step of a pick, with the pick stopped there."""
    for steps in itertools.count(1):
        core = wide_farm(make, **policy)
        paused = Paused(core.farm.pick(core.request(**asked), 0), steps)
        if paused.is_done:
            assert steps > 1
            return
        yield core, paused


@pytest.mark.parametrize("count", range(2, 30, 3))
def test_two_slow_picks_do_not_both_take_the_last_of_a_counter(make, count):
    for core, first in pauses(make, {"use": "seat", "count": count}, counters={"seat": count}):
        second = Paused(core.farm.pick(core.request(use="seat", match="x > 295"), 0), 1)
        assert [isinstance(one.result(), Hold) for one in (first, second)].count(True) == 1


def test_a_slow_pick_keeps_to_the_platform_that_its_group_took_meanwhile(make):
    for core, slow in pauses(make, {"group": "g", "count": 30, "rating": "1000 - x"}):
        quick = core.pick(group="g", rating="1 + x")
        slots = quick.slots + slow.result().slots
        assert len({slot.host.fields["osname"] for slot in slots}) == 1


@pytest.mark.parametrize("owner", [{}, {"session": "s", "serial": 1}])
def test_a_slow_pick_does_not_replace_the_hold_that_its_repeat_was_given(make, owner):
    asked = {"hold_key": "k", "gpus": 1, "count": 30, **owner}
    for core, slow in pauses(make, asked):
        repeat = core.pick(**asked)
        with pytest.raises(RefusedError, match="a newer request took the key k"):
            slow.result()
        assert core.holds() == [repeat]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("stored", [None, 0, 1, 2])
def test_a_key_keeps_the_last_of_its_holds_that_was_stored(core, order, stored):
    core.add("a", 8, gpus=4)
    first = core.pick(hold_key="k", gpus=1)
    holds = [finish(core.farm.pick(core.request(hold_key="k", gpus=1), 0)) for _ in order]
    for index in order:
        core.run((core.farm.confirm if index == stored else core.farm.revoke)(holds[index], 0))
    assert core.holds() == [first if stored is None else holds[stored]]


def test_a_pick_that_holds_nothing_frees_its_key_though_its_answer_is_lost(core):
    core.add("a", gpus=1)
    core.pick(hold_key="k", gpus=1)
    hold = finish(core.farm.pick(core.request(hold_key="k", hold_time=0), 0))
    core.run(core.farm.revoke(hold, 0))
    assert core.best(gpus=1) == "a"


def test_the_resource_log_ends_with_what_is_free_after_a_hold_is_replaced(core):
    core.add("a", 8)
    events = core.farm.effects.resource_events = deque()
    core.pick(hold_key="k", cpus=4)
    core.pick(hold_key="k", cpus=3)
    rows = [(event.event, event.free_cpus) for event in events]
    assert rows == [("allocate", 4), ("allocate", 1), ("release", 5)]


def test_an_owner_that_comes_back_while_its_holds_lapse_keeps_the_rest(core):
    core.add("a", 64)
    for serial in range(20):
        core.pick(session="s", serial=serial)
    farm = core.farm
    farm.heartbeat("user", "s", "first", 0)
    farm.heartbeat_closed("user", "s", "first", 0)
    core.now = 2
    tick = farm.tick(core.now)
    while len(core.holds()) == 20:
        next(tick)
    farm.heartbeat("user", "s", "second", core.now)
    left = core.holds()
    finish(tick)
    for _ in range(100):
        farm.heartbeat("user", "s", "second", core.now)
        core.advance(1)
    assert left and core.holds() == left


def ask_alone(core, request):
    return core.run(core.farm.pick(request, core.now))


def ask_in_a_round(core, request):
    return core.run(core.farm.pick_after(iter(()), [request], core.now))[0]


def ask_in_a_round_with_a_rival(core, request):
    core.queue(use="other")
    return ask_in_a_round(core, request)


@pytest.mark.parametrize("ask", [ask_alone, ask_in_a_round, ask_in_a_round_with_a_rival])
def test_an_owner_that_returns_from_a_standby_keeps_its_grant_until_it_can_beat(make, ask):
    core = make(owner_silence=30, counters={"seat": 1, "other": 1})
    core.add("a")
    core.pick(use="other")
    core.run(core.farm.reconciler.owner_left("user", "s", core.now))
    core.advance(29.9)
    hold = ask(core, core.request(session="s", serial=1, use="seat"))
    core.advance(29)
    assert hold in core.holds() and not core.pick(use="seat")
    core.advance(2)
    assert core.pick(use="seat")


def test_a_request_that_is_read_after_its_owners_death_is_not_kept_for_long(core):
    core.add("a")
    core.farm.heartbeat("user", "s", "channel", core.now)
    core.farm.heartbeat_closed("user", "s", "channel", core.now)
    assert core.pick(session="s", serial=1)
    core.advance(2)
    assert not core.holds()
