import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schedload._core.holds.cpu_binding import choose_cpus
from schedload._core.placement.capacity import capacities
from schedload._model.errors import NoMatchError, UsageError
from schedload._model.units import GB
from tests.core.driver import Driver

# Two sockets of two cores of two threads, with siblings four apart.
TOPOLOGY = (((0, 4), (1, 5)), ((2, 6), (3, 7)))


def test_binding_takes_whole_cores_and_one_socket_where_it_can(core):
    core.add("a", 8, topology=TOPOLOGY)
    sets = [core.pick(cpus=cpus, bind=True).slots[0].cpu_set for cpus in (2, 4, 2)]
    assert sets == [(0, 4), (2, 3, 6, 7), (1, 5)]


@pytest.mark.parametrize(
    ("taken", "wanted", "chosen"),
    [
        ({0}, 1, (4,)),
        ({0}, 2, (1, 5)),
        ({0, 1, 2, 3}, 3, (4, 5, 6)),
        (set(), 6, (0, 1, 2, 4, 5, 6)),
    ],
)
def test_any_free_cpus_serve_when_no_tidy_set_is_left(taken, wanted, chosen):
    assert choose_cpus(TOPOLOGY, frozenset(taken), wanted) == chosen


def test_a_hold_names_gpus_that_are_not_held_busy_or_failed(core):
    core.add("a", 8, gpus=4, dynamic={"gpu0_busy": 1, "gpu2_failed": 1})
    assert [core.pick(gpus=1).slots[0].gpus for _ in range(2)] == [(1,), (3,)]
    assert core.pick(gpus=1) is None


def test_counters_are_farm_wide_or_per_host(make):
    core = make(counters={"vcs": 3}, host_counters={"scratch": 1})
    core.add("a", 8)
    core.add("b", 4, counter_scratch=2)
    assert [core.best(use="scratch") for _ in range(4)] == ["a", "b", "b", None]
    assert core.best(use="vcs=2", count=2) is None
    first, waiter = core.pick(use="vcs=2"), core.queue(use={"vcs": 2})
    core.release(first)
    assert waiter.hold
    with pytest.raises(NoMatchError, match="vcs has 3 in all"):
        core.queue(use="vcs=4")
    with pytest.raises(UsageError, match="unknown counter vsc; the counters are scratch, vcs"):
        core.queue(use="vsc")


def test_exclusive_resources_need_a_hold_that_someone_will_end(core):
    for loose in ({"hold_key": None}, {"hold_time": None}, {"hold_time": 0}):
        with pytest.raises(UsageError, match="need an owned hold"):
            core.request(gpus=1, **loose)


def test_count_is_all_or_nothing_and_distinct_spreads_it(core):
    core.add("a", 2)
    core.add("b", 8)
    assert core.best(count=3, distinct=True) is None
    assert core.best(count=11) is None
    assert core.best(count=2, distinct=True) == "b a"
    assert sorted(core.pick(count=8).hostnames) == ["a"] + ["b"] * 7


hosts = st.lists(
    st.fixed_dictionaries(
        {
            "cpus": st.sampled_from([1.5, 4, 8]),
            "mem_total": st.sampled_from([4 * GB, 16 * GB]),
            "gpus": st.integers(0, 3),
            "dynamic": st.fixed_dictionaries({"report_load": st.sampled_from([0, 0.3, 0.35, 1])}),
        },
        optional={"load_limit": st.integers(2, 6)},
    ),
    min_size=1,
    max_size=4,
)
slots = st.fixed_dictionaries(
    {},
    optional={
        "cpus": st.integers(1, 3),
        "mem": st.sampled_from(["1G", "3G", "5G"]),
        "gpus": st.integers(1, 2),
        "bind": st.booleans(),
        "use": st.sampled_from(["seat", "seat=2", "disk"]),
    },
)


def farm_of(described, **policy):
    core = Driver(counters={"seat": 3}, host_counters={"disk": 2}, **policy)
    for number, host in enumerate(described):
        core.add(f"h{number}", topology=TOPOLOGY, **host)
    return core


@settings(max_examples=200)
@given(
    described=hosts,
    earlier=st.lists(slots, max_size=4),
    asked=slots,
    quantum=st.sampled_from([0, 2 * GB]),
    limit=st.sampled_from([{}, {"cpus": 7}, {"mem": 9 * GB}]),
    rating=st.sampled_from([None, "pack"]),
)
def test_capacity_is_what_placement_then_grants(described, earlier, asked, quantum, limit, rating):
    core = farm_of(described, memory_quantum=quantum, user_limit=limit)
    for request in earlier:
        core.pick(**request)
    promised = core.capacity(**asked)
    granted = 0
    while core.pick(allow_none=True, rating=rating, **asked):
        granted += 1
    assert granted == promised


@pytest.mark.parametrize("seed", range(5))
def test_growing_sizes_are_counted_as_each_would_be_alone(seed):
    chance, core = random.Random(seed), Driver(user_limit={"cpus": 40})
    for number in range(12):
        limit = {"load_limit": chance.randrange(9)} if number % 4 == 0 else {}
        core.add(
            f"h{number}", chance.choice([2, 8, 16]), mem_total=chance.randrange(1, 99), **limit
        )
        core.report(f"h{number}", report_load=chance.randrange(5))
    for sizes in [{"cpus": 2**n} for n in range(6)], [{"cpus": 1, "mem": 2**n} for n in range(8)]:
        alone = [core.capacity(**size) for size in sizes]
        found = core.run(capacities(core.farm.placer, core.request(*sizes), core.now))
        assert found == alone[: alone.index(0) + 1]
