import random

import pytest

from schedload._core.features import sticky
from schedload._core.work import finish
from schedload._model.errors import UsageError

# As `rschedule best --sticky 100` asks.
LOGIN = {"sticky": 100, "hold_key": None, "hold_time": 10}


@pytest.fixture
def four(core):
    for name in "abcd":
        core.add(
            name, 4, class_any=1, class_late=int(name > "b"), mem_total=8, dynamic={"mem_free": 8}
        )
    return core


def test_each_user_and_request_keeps_its_host_until_the_time_has_passed_unused(four):
    asks = [{}, {"user": "other"}, {"classes": "late"}, {"sticky": None}]
    assert [four.best(**LOGIN | ask) for ask in asks] == list("abcd")
    four.report("a", report_load=40)
    for _ in range(3):
        four.advance(99)
        assert [four.best(**LOGIN | ask) for ask in asks] == list("abcd")
    assert "sticky" in four.explain(**LOGIN)["text"]
    four.advance(100)
    assert four.best(**LOGIN) == "b"


def test_a_login_needs_no_room_on_its_host_but_a_hold_does(four):
    assert {four.best(**LOGIN, cpus=4, allow_none=True) for _ in range(20)} == {"a"}
    assert four.host("a").held_load == 4 + 19
    assert [four.best(sticky=100, cpus=2, user="other") for _ in range(4)] == list("bbcc")


def test_a_waiter_whose_host_becomes_known_is_served_past_another_users(core):
    core.add("a", 1)
    taken = core.pick()
    first, other, second = (core.queue(**LOGIN, user=user) for user in ("me", "other", "me"))
    core.release(taken)
    core.report("a", report_load=0.01)
    assert first.hold and second.hold and not other.hold


def test_two_first_picks_that_overlap_get_one_host(core):
    for number in range(3000):
        core.add(f"h{number:04}", 1, number=number)
    asked = LOGIN | {"match": "number % 7 == 6", "rating": "number + 9 * adj_load"}
    slow = core.farm.pick(core.request(**asked), core.now)
    next(slow)
    assert core.best(**asked) == finish(slow).hostnames[0] == "h0006"


def test_it_is_for_one_slot(four):
    for more in ({"count": 2}, {"keep_idle_cpus": 1, "allow_none": True}):
        with pytest.raises(UsageError, match="sticky is for one slot"):
            four.best(**LOGIN, **more)


def test_what_is_remembered_is_bounded(four, make, monkeypatch):
    def stored():
        return sum(key[:7] == "sticky/" for key, one in four.farm.effects.changes.items() if one)

    monkeypatch.setattr(sticky, "MAX_REMEMBERED", 10)
    for number in range(30):
        four.best(**LOGIN, user=f"u{number}")
    assert stored() == 10
    four.advance(101)
    for _ in range(5):
        four.best(**LOGIN)
    assert stored() == 1


@pytest.mark.parametrize("seed", range(20))
def test_against_a_list_of_last_hosts(make, seed):
    chance, core, last, wall = random.Random(seed), make(), {}, 0
    up, drained = set("abcd"), set()
    for name in sorted(up):
        core.add(name)
    for _ in range(150):
        name, user, step = chance.choice("abcd"), chance.choice("xyz"), chance.random()
        if step < 0.1:
            core.leave(name) if name in up else core.add(name)
            up ^= {name}
        elif step < 0.2 and name in up:
            drained ^= {name}
            core.set_drain(name, drained="ops" if name in drained else None)
        elif step < 0.3 and name in up:
            core.report(name, report_load=chance.randrange(20))
        elif step < 0.45:
            core.advance(seconds := chance.randrange(1, 70))
            wall += seconds
        elif step < 0.48:
            core, old = make(), core
            core.restore_from(old)
            for name in sorted(up):
                core.add(name)
        else:
            host, until = last.get(user, (None, 0))
            plain = core.explain(hold_key=None, hold_time=10, user=user)["hostname"]
            expected = host if wall < until and host in up - drained else plain
            assert core.best(**LOGIN, user=user) == expected
            last[user] = (expected, wall + 100) if expected else (host, until)
