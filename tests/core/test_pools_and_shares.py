import random
from collections import Counter

import pytest

from schedload._core.features.shares import deserved_shares
from schedload._core.policy import Account, Pool
from schedload._model.errors import NoMatchError, RefusedError, UsageError
from schedload._model.units import GB

QUANTUM = 15 * GB
WEIGHTS = {"a": 200, "b": 100, "c": 50}
ACCOUNTS = {name: Account(weight) for name, weight in WEIGHTS.items()}


def add_quanta(core, quanta, pool=None):
    for number, free in enumerate(quanta):
        core.add(f"{pool}{number}", 64, mem_total=free * QUANTUM + GB, pool=pool)


def capacities(core):
    return [core.capacity(mem=order * QUANTUM - GB) for order in (1, 2, 3, 4)]


def test_capacity_by_order_before_and_after_packing(make):
    core = make(memory_quantum=QUANTUM)
    add_quanta(core, [1, 1, 3, 4, 4, 4, 4])
    assert capacities(core) == [21, 9, 5, 4]
    assert all(core.pick(mem=2 * QUANTUM, rating="pack") for _ in range(4))
    assert capacities(core) == [13, 5, 2, 2]


def test_packing_uses_each_remainder_again(make):
    core = make(memory_quantum=QUANTUM)
    add_quanta(core, [8])
    assert [bool(core.pick(mem=2 * QUANTUM, rating="pack")) for _ in range(5)] == [True] * 4 + [
        False
    ]


def test_packing_by_cpus_takes_a_partly_used_host_before_an_untouched_one(make):
    core = make(pools={"tight": Pool(rating="pack")})
    for name, cpus in [("a", 4), ("b", 8), ("c", 64)]:
        core.add(name, cpus, pool="tight")
    core.pick(host="b", cpus=4)
    assert [core.best(pool="tight", cpus=2) for _ in range(5)] == ["b", "b", "a", "a", "c"]


@pytest.mark.parametrize(
    ("order", "expected"), [(2, {"parent": 2, "child": 3}), (3, {"parent": 1, "child": 2})]
)
def test_a_pool_uses_its_own_hosts_and_then_its_childs(make, order, expected):
    core = make(memory_quantum=QUANTUM, pools={"parent": Pool(), "child": Pool("parent")})
    add_quanta(core, [5], "parent")
    add_quanta(core, [4, 4], "child")
    placed = [core.best(pool="parent", mem=order * QUANTUM, rating="pack") for _ in range(5)]
    assert Counter(name[:-1] for name in placed if name) == expected
    assert placed[0] == "parent0"


def test_spill_over_goes_down_in_order_and_never_up_across_or_into_a_pool_that_refuses(make):
    pools = {"top": Pool(), "z": Pool("top"), "shut": Pool("top", lend=False), "y": Pool("top")}
    core = make(pools=pools | {"below_z": Pool("z")})
    for name in [*pools, "below_z"]:
        core.add(name, 1, pool=name)
    assert [core.best(pool="y", allow_none=True) for _ in range(2)] == ["y", None]
    assert [core.best(pool="top", allow_none=True) for _ in range(4)] == [
        "top",
        "z",
        "below_z",
        None,
    ]
    assert core.best(pool="shut") == "shut"


def test_an_unknown_pool_or_account_names_the_known_ones(make):
    core = make(pools={"sim": Pool()}, accounts={"ci": Account(members=frozenset(["robot"]))})
    with pytest.raises(UsageError, match="unknown pool x; the pools are sim"):
        core.request(pool="x")
    with pytest.raises(UsageError, match="unknown account x; the accounts are ci"):
        core.request(account="x")
    with pytest.raises(RefusedError, match="not a member"):
        core.request(account="ci")
    assert core.request(user="robot").account == "ci"


@pytest.mark.parametrize(
    ("first_wants", "expected"), [(999, {"a": 12, "b": 6, "c": 3}), (3, {"a": 3, "b": 12, "c": 6})]
)
@pytest.mark.parametrize("starvation_age", [5, 1e6])
def test_holdings_settle_at_the_weights(make, first_wants, expected, starvation_age):
    demands = {"a": first_wants, "b": 999, "c": 999}
    assert deserved_shares(21, WEIGHTS, demands) == pytest.approx(expected)
    core, chance = make(accounts=ACCOUNTS, starvation_age=starvation_age), random.Random(1)
    for number in range(3):
        core.add(f"h{number}", 7)
    # The smallest account gets there first, and each asks for something different.
    asks = {"c": {"cpus": 1}, "b": {}, "a": {"match": "cpus > 1"}}
    for name in asks:
        for _ in range(min(40, demands[name])):
            core.queue(account=name, user=name, **asks[name])
    for step in range(600):
        core.advance(1)
        hold = chance.choice(core.holds())
        core.release(hold)
        core.queue(account=hold.user, user=hold.user, **asks[hold.user])
        held = Counter(hold.user for hold in core.holds())
        assert held.total() == 21
        assert step < 200 or all(abs(held[name] - expected[name]) <= 1 for name in expected)
    rows = core.share_rows()
    assert {row["account"]: row["deserved"] for row in rows} == expected


def test_a_thousand_queued_jobs_do_not_delay_another_users_first(make):
    core = make(accounts={"default": Account()})
    core.add("a", 4)
    flood = [core.queue(user="flood") for _ in range(1000)]
    core.advance(1000, step=10)
    newcomer = core.queue(user="newcomer")
    assert "that user holds less" in core.waiter_notes(flood[4])[-1]
    assert core.place_of(newcomer) == 1
    core.release(flood[0].hold)
    assert core.served() == [newcomer]


@pytest.mark.parametrize(
    ("policy", "who"),
    [
        ({"user_limit": {"cpus": 2}}, "user busy"),
        ({"accounts": {"ci": Account(1, frozenset(["busy"]), {"cpus": 2})}}, "account ci"),
    ],
)
def test_a_limit_holds_one_back_without_idling_the_slot_and_says_so(make, policy, who):
    core = make(**policy)
    core.add("a", 3)
    first, _, limited = (core.queue(user="busy") for _ in range(3))
    assert f"{who} is limited to cpus = 2, holds 2" in core.explain(user="busy")["text"]
    assert core.queue(user="other").hold
    with pytest.raises(NoMatchError, match="limited"):
        core.queue(user="busy", cpus=3)
    core.release(first.hold)
    assert limited.hold


@pytest.mark.parametrize(
    "policy", [{"user_limit": {"cpus": 3}}, {"accounts": {"default": Account(limit={"cpus": 3})}}]
)
def test_a_limit_that_a_reload_adds_counts_what_is_held_already(core, policy):
    core.add("a", 8)
    first, _, gone = (core.pick(cpus=cpus) for cpus in (1, 2, 4))
    core.release(gone)
    core.set_policy(**policy)
    assert not core.pick(cpus=1)
    core.release(first)
    assert not core.pick(cpus=2) and core.pick(cpus=1)


def test_a_grant_elsewhere_moves_its_user_back_in_fair_order(make):
    core = make(accounts={"default": Account()})
    core.add("a", 1)
    core.add("b", 1)
    hold = core.pick(host="a", user="third")
    core.queue(host="a", user="early")
    late = core.queue(host="a", user="late")
    assert core.pick(host="b", user="early")
    core.release(hold)
    assert core.served() == [late]


def test_fair_order_follows_each_grant_when_room_for_several_appears_at_once(make):
    core = make(accounts={"default": Account()})
    core.add("a", 2)
    hold = core.pick(cpus=2, user="third")
    first = core.queue(user="early")
    core.queue(cpus=1, user="early")
    late = core.queue(match="cpus > 1", user="late")
    core.release(hold)
    assert core.served() == [first, late]


@pytest.mark.parametrize(
    ("gate", "jobs"),
    [
        ({"keep_idle_cpus": 8}, 0),
        ({"keep_idle_cpus": 3}, 2),
        ({"max_jobs": 3, "jobs_running": 1}, 2),
        ({"max_jobs": -0.25}, 1),
    ],
)
def test_capacity_stops_at_a_gate(core, gate, jobs):
    core.add("a", 4)
    assert core.capacity(**gate) == jobs


def test_capacity_leaves_out_a_host_that_is_set_aside(make):
    core = make(starvation_age=10)
    core.add("a", 4)
    core.add("b", 2)
    core.pick(host="a")
    core.queue(cpus=4)
    assert core.capacity() == 5
    core.advance(15, step=1)
    assert core.capacity() == 2
