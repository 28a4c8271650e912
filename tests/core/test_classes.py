"""A field that stands in for a class."""

import pytest

from schedload._core.hosts import state
from schedload._core.hosts.membership import GONE_SECONDS


def test_a_true_field_stands_in_for_a_class_that_no_host_has(core):
    for name, value in {"a": 0, "b": "0.00", "c": "", "d": 1, "e": "R2023a"}.items():
        core.add(name, matlab=value)
    core.add("f", class_sim=1)
    assert set(core.free_slots(classes="matlab")) == {"d", "e"}
    assert core.best(classes=["matlab", "sim"], count=3, distinct=True) == "d e f"
    assert core.best(classes="matlab", rating="-cpus", count=2, distinct=True) == "d e"
    explanation = core.explain(classes="matlab", cpus=8)
    assert explanation["outcome"] == "impossible" and "no host has a" not in explanation["text"]
    assert core.is_impossible(classes="free_cpus")


@pytest.mark.parametrize("scans_before_view", [0, 100])
def test_a_real_class_shuts_the_field_out_even_while_its_hosts_are_away(core, scans_before_view):
    with core.with_small_views(scans_before_view):
        for name in "abc":
            core.add(name, gpu=1)
        assert all(core.best(classes="gpu", hold_time=0) for _ in range(3))
        version = core.farm.table.version
        core.add("z", cpus=1, class_gpu=1)
        # A listing that follows changes must hear that the others are no longer selected.
        assert len(core.farm.listings.changed_since(version)) == 4
        assert [core.best(classes="gpu", hold_time=0) for _ in range(3)] == [*"zzz"]
        core.report("z", stored={"class_gpu": 0})
        assert core.best(classes="gpu") is None
        core.leave("z")
        core.advance(GONE_SECONDS + 1)
        assert core.host("z") is None and core.is_impossible(classes="gpu")


def test_a_waiter_is_served_when_the_field_comes_true(core):
    core.add("a", dynamic={"cool": 0})
    waiter = core.queue(classes="cool")
    assert not waiter.hold
    core.report("a", cool=1)
    assert waiter.hold.hostnames == ["a"]


@pytest.mark.parametrize("last", [{"class_gpu": 1}, {}, None])
def test_after_a_restart_the_field_waits_for_hosts_that_may_have_the_class(make, last):
    old, new = make(), make()
    old.add("a", gpu=1)
    old.add("z")
    new.restore_from(old)
    new.add("a", gpu=1)
    waiter = new.queue(classes="gpu")
    new.advance(4, step=1)
    assert not waiter.hold and new.best(classes="gpu") is None
    if last is not None:
        new.add("z", **last)
    new.advance(4 if last is not None else 120, step=1)
    assert waiter.hold.hostnames == ["z" if last else "a"]


def test_the_names_of_classes_are_not_remembered_without_bound(core, monkeypatch):
    monkeypatch.setattr(state, "MAX_CLASSES", 3)
    core.add("a", gpu=1)
    for name in ("p", "q", "r", "gpu"):
        host = core.add("b", **{f"class_{name}": 0})
    assert len(host.farm_classes) == 3 and core.best(classes="gpu") is None


def test_a_field_does_not_open_a_host_that_is_only_for_its_own_classes(core):
    core.add("a", rack=1)
    core.add("licence", cpus=64, by_request=1, class_vcs=1, rack=1)
    assert set(core.free_slots(classes="rack")) == {"a"}
