import pytest

from schedload._model.errors import NoMatchError, RefusedError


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
    assert new.pick(gpus=1) is None  # Owners have a second in which to say what they hold.
    new.advance(1)
    assert new.pick(use="seat") is None
    assert new.pick(gpus=1, hold_key="z").slots[0].gpus == (1,)
    new.advance(20)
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


@pytest.mark.parametrize(
    ("asked", "synced"),
    [
        ({"gpus": 1}, True),
        ({"use": "seat"}, True),
        ({"use": "disk"}, True),
        ({"bind": True}, True),
        ({"host": "limited"}, True),
        ({"cpus": 2, "mem": "1G"}, False),
    ],
)
def test_only_an_exclusive_grant_is_synced_before_it_is_acknowledged(make, asked, synced):
    core = make(counters={"seat": 1})
    core.add("a", gpus=1, counter_disk=1, mem_total=2**32, topology=(((0,), (1,)),))
    core.add("limited", load_limit=2)
    assert not core.is_durable()
    assert core.pick(**{"host": "a"} | asked)
    assert core.is_durable() == synced


def claimed(key, **slot):
    """An owner's record of a hold that another chooser granted."""
    return {"hold_key": key, "epoch": "old", "slots": [{"host": "a"} | slot]}


@pytest.mark.parametrize("counter", ["seat", "disk"])
@pytest.mark.parametrize(("units", "lost"), [(1, ["second"]), (2, ["first", "second"])])
def test_a_claim_cannot_oversell_a_counter(make, counter, units, lost):
    core = make(counters={"seat": 2}, host_counters={"disk": 2})
    core.add("a")
    core.pick(use=counter, user="other")
    assert core.claim(*(claimed(key, use={counter: units}) for key in ("first", "second"))) == lost


def test_a_claim_cannot_pass_a_load_limit_or_take_a_bound_cpu(core):
    core.add("a", load_limit=3, topology=(((0,), (1,)),))
    bound = list(core.pick(bind=True, user="other").slots[0].cpu_set)
    claims = claimed("bound", cpu_set=bound), claimed("heavy", load=3), claimed("fits", load=2)
    assert core.claim(*claims) == ["bound", "heavy"]


def test_an_owner_cannot_release_a_newer_hold_that_took_its_key(core):
    core.add("a")
    core.pick(session="stale", hold_key="k")
    newer = core.pick(session="new", hold_key="k")
    assert not core.release_key("k", session="stale")
    assert core.holds() == [newer]
    assert core.release_key("k", session="new")


def test_a_claim_on_an_unknown_host_leaves_an_impossible_request_impossible(core):
    core.add("a")
    core.claim(claimed("k", host="invented"))
    assert core.is_impossible(cpus=5, user="other")
    assert core.is_impossible(classes="gpu", user="other")


def test_a_claim_on_an_unknown_host_changes_the_meaning_of_no_name(core):
    core.add("sim7.lab.example")
    core.leave("sim7.lab.example")
    core.claim(claimed("one", host="sim7.invented"), claimed("two", host="invented"))
    assert core.resolve("sim7") == "sim7.lab.example"
    with pytest.raises(RefusedError, match="unknown host"):
        core.resolve("invented")


def test_a_claim_that_arrives_before_its_host_counts_once_the_host_joins(core):
    assert core.claim(claimed("k", load=3)) == []
    assert core.add("a").adj_load == 3


@pytest.mark.parametrize("step", [0, 7200, -7200])
def test_a_hold_keeps_its_time_through_a_step_of_the_clock_and_a_clean_restart(make, step):
    old = make()
    old.add("a")
    old.pick(hold_key="k", hold_time=3600)
    old.advance(300)
    old.step_clock(step)
    old.advance(60, step=1)
    new = restarted(make, old, down_for=40)
    new.advance(3190)
    assert keys(new) == ["k"]
    new.advance(20)
    assert keys(new) == []


@pytest.mark.parametrize("step", [7200, -7200])
def test_a_step_of_the_clock_moves_no_hold_host_or_waiter(core, step):
    core.add("a", 1, interval=60)
    hold, waiter = core.pick(hold_time=100), core.queue()
    core.step_clock(step)
    core.advance(99, step=1)
    assert (core.holds(), core.waiters()) == ([hold], [waiter])
    core.advance(2, step=1)
    assert core.holds() == [waiter.hold]
