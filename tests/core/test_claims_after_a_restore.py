"""Claims that meet the holds of a store that is out of date, on a virtual clock."""

import pytest

from schedload._core.hosts.membership import Report
from tests.core.driver import NEVER
from tests.core.test_jobs import COPY, SOCKET, ask, report_end, start, supervised

POLICY = {"counters": {"seat": 1}, "host_counters": {"disk": 1}, "owner_silence": NEVER}
JOB = {"id": "y", "command": "make", "serial": 1, "copies": [COPY | {"rank": 0}]}
# The host has one of each.
EXCLUSIVE = [{"use": "seat"}, {"use": "disk"}, {"gpus": 1}, {"bind": True}]
SEAT = EXCLUSIVE[0]


def join(core):
    report = Report({"hostname": "a", "cpus": 8, "gpus": 1}, job_socket=SOCKET)
    core.farm.join(report, core.now, interval=NEVER, topology=(((0,),),))


def restored(make, asked, *, has_job=False):
    """A chooser whose store has the hold `x`, of 100 s ago, and a claim to the same units."""
    old, new = make(**POLICY), make(**POLICY)
    join(old)
    stale = ask(old, "x", **asked) if has_job else old.pick(hold_key="x", **asked)
    claim = {"hold_key": "y", "epoch": "old", "store": "replaced", "serial": 1, "age": 50}
    claim["slots"] = [stale.slots[0].record()]
    if has_job:
        start(old, stale)
    new.restore_from(old, down_for=100)
    join(new)
    return new, claim


def end_stale(core):
    core.run(core.farm.force_release("user", "x", core.now))
    core.advance(5, step=1)


@pytest.mark.parametrize("asked", EXCLUSIVE, ids=str)
@pytest.mark.parametrize("has_job", [False, True])
@pytest.mark.parametrize("key", ["y", "x"])
def test_a_running_job_is_counted_whatever_has_its_units_or_its_key(make, asked, has_job, key):
    core, claim = restored(make, asked, has_job=has_job)
    core.advance(60, step=1)
    supervised(core)
    for _ in range(2):
        assert core.claim(claim | {"hold_key": key, "jobs": [JOB]}) == ["x"] * (key == "x")
    assert len(core.holds()) == 2
    ((host, name),) = supervised(core)
    end_stale(core)
    assert not core.pick(**asked)
    report_end(core, host, name)
    core.claim()
    assert core.pick(**asked)


@pytest.mark.parametrize("asked", EXCLUSIVE, ids=str)
def test_a_hold_from_after_the_backup_is_taken_in_as_the_chooser_starts(make, asked):
    core, claim = restored(make, asked)
    assert core.claim(claim) == []
    end_stale(core)
    assert not core.pick(**asked)


def test_a_hold_from_after_the_backup_replaces_the_one_that_had_its_key(make):
    core, claim = restored(make, SEAT)
    assert core.claim(claim | {"hold_key": "x"}) == []
    assert [hold.request.session for hold in core.holds()] == ["s"]


@pytest.mark.parametrize(("age", "late"), [(150, 0), (0, 5)])
def test_a_hold_with_no_job_is_lost_if_the_other_may_be_the_newer(make, age, late):
    core, claim = restored(make, SEAT)
    core.advance(late)
    assert core.claim(claim | {"age": age}) == ["y"]


def test_a_claim_to_a_taken_key_whose_job_is_invalid_leaves_no_hold(make):
    core, claim = restored(make, SEAT)
    core.advance(5)
    assert core.claim(claim | {"hold_key": "x", "jobs": [JOB | {"copies": [{}]}]}) == ["x"]
    assert [hold.key for hold in core.holds()] == ["x"]
