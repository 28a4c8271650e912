import pytest

from schedload._model.errors import NoMatchError


def restarted(make, old, *, down_for=0, **policy):
    new = make(**policy)
    new.restore_from(old, down_for)
    return new


def keys(core):
    return sorted(hold.key for hold in core.holds())


def test_keyed_and_exclusive_holds_are_stored_and_others_are_not(make):
    old = make(counters={"seat": 1})
    old.add("a", gpus=2)
    old.pick(hold_key="keyed", hold_time=100)
    old.pick(hold_key="gpu", session="s", gpus=1, use="seat", hold_time=None)
    old.pick(hold_key="owned", session="s", hold_time=None)
    old.pick(hold_key=None)
    old.release(old.pick(hold_key="released"))
    new = restarted(make, old, down_for=80, counters={"seat": 1})
    assert keys(new) == ["gpu", "keyed"]
    new.add("a", gpus=2)
    assert new.pick(use="seat") is None
    assert new.pick(gpus=1, hold_key="z").slots[0].gpus == (1,)
    new.advance(21)
    assert keys(new) == ["gpu", "z"]
    new.advance(10)
    assert keys(new) == ["z"]


def test_a_clock_set_back_gives_a_hold_no_more_than_it_had(make):
    old = make()
    old.add("a")
    old.pick(hold_time=100)
    new = restarted(make, old, down_for=-3600)
    new.advance(100)
    assert not keys(new)


def test_records_usage_groups_and_drains_survive(make):
    old = make()
    old.add("a", archname="one")
    old.add("b", archname="two")
    old.release(old.pick(app="sim", host="b", group="g"), "ok", 5)
    hold = old.pick(app="sim", host="a")
    old.advance(10)
    old.release(hold, "failed")
    old.set_drain("b", drained="disk")
    new = restarted(make, old)
    new.add("a", archname="one")
    new.add("b", archname="two")
    assert new.health_rows() == old.health_rows()
    assert new.usage_rows() == old.usage_rows()
    assert (new.best(), new.best(group="g")) == ("a", None)


def test_after_a_restart_no_waiter_is_failed_for_30_s(make):
    old = make()
    old.add("a")
    new = restarted(make, old)
    new.add("a")
    waiter = new.queue(classes="sim")
    new.advance(29, step=1)
    assert new.waiters() == [waiter]
    new.advance(12, step=1)
    assert isinstance(waiter.error, NoMatchError)


@pytest.mark.parametrize(
    ("details", "lost"),
    [
        ({"epoch": "old", "store": "this store"}, []),
        ({"epoch": "old", "store": "other", "exclusive": True}, []),
        ({"epoch": "old", "store": "this store", "exclusive": True}, ["k"]),
        ({"epoch": "0", "store": "this store"}, ["k"]),
        ({"epoch": "old", "slots": [{"host": "a", "gpus": [1]}]}, []),
        ({"epoch": "old", "slots": [{"host": "a"}, {"host": "a", "gpus": [0]}]}, ["k"]),
    ],
)
def test_an_owners_hold_is_taken_in_unless_it_lapsed_here_or_clashes(core, details, lost):
    host = core.add("a", gpus=2)
    core.pick(gpus=1, user="other")
    assert core.claim({"hold_key": "k", "slots": [{"host": "a"}]} | details) == lost
    assert host.adj_load == 2 - len(lost)


def test_holds_that_an_owner_no_longer_claims_end_unless_they_overtook_its_claim(core):
    core.add("a")
    for serial, key in enumerate(["released", "pending", "newer"], 1):
        core.pick(session="s", serial=serial, hold_key=key)
    core.claim(serial=2, pending=["pending"])
    assert keys(core) == ["newer", "pending"]


def test_an_owners_repeated_request_gets_the_same_hold(core):
    core.add("a")
    core.add("b")
    assert len({core.pick(session="s", serial=1, hold_key="k") for _ in range(2)}) == 1
