import pytest

from schedload._model.errors import NoMatchError, UsageError


@pytest.fixture
def racks(core):
    """The best host is in the rack with the least room."""
    core.add("a1", 2, rack="a", max_clock=9000)
    core.add("b1", 2, rack="b")
    core.add("b2", 2, rack="b")
    core.add("bare", 64)
    return core


def test_the_best_hosts_group_is_used_if_it_can_take_every_slot_and_else_another(racks):
    assert racks.explain(count=2, same="rack")["hostnames"] == ["a1", "a1"]
    assert racks.best(count=3, same="rack") == "b1 b2 b1"


def test_capacity_counts_whole_jobs_in_each_group(racks):
    assert [racks.capacity(count=count, same="rack") for count in (1, 2, 3, 5)] == [6, 3, 1, 0]


def test_a_waiter_is_served_when_one_group_has_room_and_not_when_the_farm_has(racks):
    hold = racks.pick(host="b1", cpus=2)
    waiter = racks.queue(count=4, same="rack")
    assert "room for 2 of the 4 slots on hosts with the same rack" in str(
        racks.explain(count=4, same="rack")["notes"]
    )
    racks.add("c1", 3, rack="c")
    assert not waiter.hold
    racks.release(hold)
    assert sorted(waiter.hold.hostnames) == ["b1", "b1", "b2", "b2"]


def test_a_host_that_moves_into_a_group_serves_a_waiter(racks):
    racks.pick(host="b1", cpus=2)
    waiter = racks.queue(count=4, same="rack")
    racks.report("bare", stored={"rack": "b"})
    assert waiter.hold


def test_more_slots_than_any_group_has_are_impossible_unless_the_field_is_dynamic(racks):
    with pytest.raises(NoMatchError, match="5 slots with the same rack, and the farm has only 4"):
        racks.queue(count=5, same="rack")
    racks.report("bare", rack="z")
    assert not racks.is_impossible(count=66, same="rack")


def test_hosts_of_one_group_are_set_aside_for_a_starved_waiter(make):
    core = make(starvation_age=5)
    for name in ("a1", "b1", "a2", "b2"):
        core.add(name, 2, rack=name[0])
        core.pick(host=name)
    waiter = core.queue(count=4, same="rack")
    core.advance(6)
    assert core.waiter_notes(waiter) == ["set aside for this request: a1, a2"]


def test_each_part_has_a_group_of_its_own(racks):
    part = {"count": 2, "cpus": 1, "same": "rack"}
    assert racks.best(part, part, part) == "a1 a1 b1 b2 b1 b2"


def test_a_field_that_is_misspelt_or_that_holds_change_is_named(racks):
    explanation = racks.explain(count=2, same="rakc")
    assert explanation["outcome"] == "impossible"
    assert "no host has a field rakc; did you mean rack?" in explanation["notes"]
    with pytest.raises(UsageError, match="same cannot use free_cpus"):
        racks.pick(count=2, same="free_cpus")
