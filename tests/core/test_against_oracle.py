"""Picks, explanations, capacity, "impossible" and the queue, against a brute-force placer."""

from contextlib import suppress
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from schedload._core.policy import Account
from schedload._model.errors import NoMatchError, RefusedError
from schedload._model.units import GB
from tests.core.driver import Driver
from tests.core.oracle import MATCHES, Oracle, Request

COUNTERS = {"counters": {"seat": 3}, "host_counters": {"disk": 2}}
STORED = ("reserved", "drained")
DYNAMIC = ("report_load", "mem_free", "gpu0_busy")


class Scene(NamedTuple):
    hosts: list[dict]
    limits: dict
    steps: list


class Pair:
    """The scheduler and the oracle, given the same hosts. The oracle checks every grant."""

    def __init__(self, hosts, limits, **policy):
        self.core = Driver(**COUNTERS, **limits, **policy)
        self.oracle = Oracle(**COUNTERS, **limits)
        self.asked_by = {}
        for number, host in enumerate(hosts):
            self.oracle.hosts[f"h{number}"] = dict(host)
            const = dict(host)
            stored, dynamic = (
                {name: const.pop(name) for name in layer if name in const}
                for layer in (STORED, DYNAMIC)
            )
            cores = tuple((cpu,) for cpu in range(const.pop("bindable", 0)))
            self.core.add(f"h{number}", stored=stored, dynamic=dynamic, topology=(cores,), **const)

    def ask(self, method, request):
        key = {"hold_key": request.key} if request.key else {}
        return method(*request.parts, user=request.user, allow_none=request.allow_none, **key)

    def _granted(self, request, hold):
        slots = [(one.host.name, one.load, one.mem, one.gpus, one.cpu_set) for one in hold.slots]
        self.oracle.grant(request, hold.key, slots)

    def pick(self, request):
        """The hosts granted, which are none if the request is refused."""
        with suppress(RefusedError):
            if hold := self.ask(self.core.pick, request):
                self._granted(request, hold)
                return hold.hostnames
        return []

    def queue(self, request):
        try:
            waiter = self.ask(self.core.queue, request)
        except (NoMatchError, RefusedError):
            assert not self.oracle.can_place(request)
            return
        if waiter.hold:
            self._granted(request, waiter.hold)
        else:
            self.asked_by[waiter] = request

    def report(self, number, fields):
        name = f"h{number % len(self.oracle.hosts)}"
        self.oracle.hosts[name] |= fields
        stored = {key: value for key, value in fields.items() if key in STORED}
        dynamic = {key: value for key, value in fields.items() if key in DYNAMIC}
        self.core.report(name, stored=stored, **dynamic)

    def apply(self, kind, detail):
        core = self.core
        holds, waiters = core.holds(), core.waiters()
        if kind == "queue":
            self.queue(detail._replace(allow_none=True))
        elif kind == "release" and holds:
            hold = holds[detail % len(holds)]
            del self.oracle.holds[hold.user, hold.key]
            core.release(hold)
        elif kind == "withdraw" and waiters:
            core.withdraw(waiters[detail % len(waiters)])
        elif kind == "report":
            self.report(*detail)
        elif kind == "advance":
            core.advance(detail, step=1)
        for waiter in core.served():
            request = self.asked_by.pop(waiter, None)
            if request and waiter.hold:
                self._granted(request, waiter.hold)
            elif request and isinstance(waiter.error, NoMatchError):
                assert not self.oracle.can_place_when_empty(request)

    def assert_same_state(self):
        self.core.check_invariants()
        held = {(hold.user, hold.key): hold.hostnames for hold in self.core.holds()}
        assert held == {
            name: [slot.host for slot in slots] for name, slots in self.oracle.holds.items()
        }


def some_of(*choices):
    """Merge one dict from each list. An empty dict, written several times, makes the rest rare."""
    return st.tuples(*map(st.sampled_from, choices)).map(
        lambda chosen: {name: value for one in chosen for name, value in one.items()}
    )


def values(name, *choices, without=0):
    return [{}] * without + [{name: choice} for choice in choices]


LOADS = values("report_load", 0.3, 0.35, 1, 2, without=8)
hosts = some_of(
    [{"cpus": cpus, "bindable": min(4, int(cpus))} for cpus in (4, 4, 4, 2, 3, 6, 2.5)],
    values("mem_total", 8 * GB, 4 * GB, 6 * GB),
    values("gpus", 2, 1, 3, 0),
    values("class_x", 1, 1, 0),
    values("class_y", 0, 1),
    values("rack", "r1", "r1", "r2", "r2", without=1),
    values("load_limit", 2, 3, without=6) + values("counter_disk", 1, 3),
    LOADS,
    [{}] * 12 + [{"reserved": "mine"}, {"drained": "disk"}, {"mem_free": 3 * GB}, {"gpu0_busy": 1}],
)
farms = st.lists(hosts, min_size=2, max_size=4) | st.lists(hosts, min_size=1, max_size=2)
limits = some_of(
    values("user_limit", {"cpus": 5}, {"mem": 8 * GB}, {"gpus": 2}, {"jobs": 4}, without=8),
    values("max_holds_per_user", 1, 2, without=6),
)
SIZES = [
    *values("cpus", 1, 2, 2, 3, 4, without=4),
    *values("hold_load", 0.5, 2, -1),
    {"bind": True},
    {"bind": True, "cpus": 2},
]
RESOURCES = [
    *values("mem", 2 * GB, 3 * GB, 4 * GB, without=7),
    *values("gpus", 1, 2),
    *values("use", {"seat": 1}, {"disk": 1}, {"disk": 2, "seat": 1}),
]
COUNTS = [
    *values("count", 2, 2, 3, without=8),
    {"count": 2, "distinct": True},
    {"count": 2, "distinct": True},
    *values("same", "rack"),
    {"count": 2, "same": "rack"},
    {"count": 3, "same": "rack"},
    {"count": 2, "same": "rack", "distinct": True},
]
GATES = [
    *values("keep_idle_cpus", 3, 6, -0.5, without=20),
    {"max_jobs": 2, "jobs_running": 1},
    {"max_jobs": -0.5, "jobs_running": 2},
]
users = st.sampled_from(["u1", "u2"])
parts = some_of(
    SIZES,
    RESOURCES,
    COUNTS,
    GATES,
    values("classes", ["x"], ["y"], ["x", "y"], without=8)
    + values("match", *filter(None, MATCHES))
    + values("avoid", ["h0"], ["h1"])
    + values("allow_reserved", True),
    values("rating", "pack", without=3),
)
requests = st.builds(
    Request,
    parts=st.sampled_from([2, 1, 2, 3]).flatmap(
        lambda count: st.lists(parts, min_size=count, max_size=count)
    ),
    user=users,
    # Most requests replace a hold, so that the farm does not simply fill up.
    key=st.sampled_from(["k1", "k1", "k1", "k2", None]),
    allow_none=st.sampled_from([True, True, True, False]),
)
reports = some_of(
    values("report_load", 0, 0, 0.3, 2),
    values("gpu0_busy", 0, 1, without=2),
    values("mem_free", GB, 4 * GB, 64 * GB, without=3),
    values("drained", 0, "disk", without=4) + values("reserved", 0, "mine"),
)


@st.composite
def snug_requests(draw, farm):
    """Cut the hosts' CPUs, memory or GPUs into parts that only just fit, or only just do not."""
    keyword, total, unit = draw(
        st.sampled_from([("cpus", "cpus", 1)] * 2 + [("mem", "mem_total", GB), ("gpus", "gpus", 1)])
    )
    sizes = [host[total] // unit for host in farm]
    for index in range(2):
        sizes.append(draw(st.integers(1, sizes[index] - 1)))
        sizes[index] -= sizes[-1]
    sizes[0] += draw(st.sampled_from([0, 0, 0, 1]))
    extras = st.sampled_from([{}] * 6 + [{"rating": "pack"}, {"match": "adj_load < 2"}])
    cut_up = [{keyword: size * unit} | draw(extras) for size in draw(st.permutations(sizes))]
    return Request(cut_up, "u1", "k1")


idle_hosts = some_of(
    values("cpus", 4, 6, 5, 3), values("mem_total", 8 * GB, 5 * GB, 6 * GB), values("gpus", 2, 3, 4)
)
small_requests = st.builds(
    Request,
    parts=st.lists(some_of(SIZES, RESOURCES), min_size=1, max_size=2),
    user=users,
    key=st.none() | st.text(max_size=20),
)


def histories(asked):
    details = {
        "queue": asked,
        "release": st.integers(0, 20),
        "withdraw": st.integers(0, 20),
        "report": st.tuples(st.integers(0, 3), reports),
        "advance": st.integers(1, 8),
    }
    events = {kind: st.tuples(st.just(kind), detail) for kind, detail in details.items()}
    kinds = st.sampled_from([*["queue"] * 5, *["release"] * 2, *details])
    return st.lists(kinds.flatmap(events.get), min_size=15, max_size=30)


@st.composite
def scenes(draw, *, waiting=False):
    """Hosts, limits, and a series of requests or, with `waiting`, of events."""
    if draw(st.booleans()):
        farm, limited = draw(st.lists(idle_hosts, min_size=2, max_size=3)), {}
        asked = snug_requests(farm)
    else:
        farm, limited, asked = draw(farms), draw(limits), requests
    steps = (
        histories(small_requests | asked) if waiting else st.lists(asked, min_size=5, max_size=8)
    )
    return Scene(farm, limited, draw(steps))


# Each order of these parts fails if every slot takes the best host at its turn.
TWO_HOSTS = [{"cpus": 6}, {"cpus": 4}]
TIGHT = Request([{"cpus": 4}, {"cpus": 3, "count": 2}])


@settings(max_examples=70)
@given(scene=scenes())
def test_a_grant_is_valid_and_nothing_else_changes_the_farm(scene):
    pair = Pair(scene.hosts, scene.limits)
    for request in scene.steps:
        loads = [pair.core.host(name).adj_load for name in pair.oracle.hosts]
        pair.ask(pair.core.explain, request)
        pair.assert_same_state()
        assert [pair.core.host(name).adj_load for name in pair.oracle.hosts] == loads
        if pair.ask(pair.core.is_impossible, request):
            assert not pair.oracle.can_place(request)
            assert not pair.oracle.can_place_when_empty(request)
        pair.pick(request)
        pair.assert_same_state()


@settings(max_examples=150)
@given(scene=scenes())
@example(scene=Scene(TWO_HOSTS, {}, [TIGHT]))
def test_a_pick_succeeds_exactly_when_the_oracle_can_place_it(scene):
    pair = Pair(scene.hosts, scene.limits)
    for request in scene.steps:
        fits = pair.oracle.can_place(request)
        assert bool(pair.pick(request)) == fits


@settings(max_examples=60)
@given(scene=scenes())
@example(scene=Scene([{"cpus": 4}], {}, [Request([{"cpus": 4}], key="k")] * 2))
@example(scene=Scene([{"cpus": 4}], {"max_holds_per_user": 1}, [Request([{}])] * 2))
def test_explain_names_the_hosts_that_a_pick_then_gets(scene):
    pair = Pair(scene.hosts, scene.limits)
    for request in scene.steps:
        assert pair.ask(pair.core.explain, request)["hostnames"] == pair.pick(request)


@settings(max_examples=70)
@given(scene=scenes())
@example(scene=Scene([{"cpus": 4}], {}, [Request([{"cpus": 4}] * 2)]))
def test_a_request_that_lasting_facts_rule_out_is_impossible(scene):
    pair = Pair(scene.hosts, scene.limits)
    for request in scene.steps:
        if pair.oracle.is_ruled_out(request):
            assert pair.ask(pair.core.is_impossible, request)
        pair.pick(request)


@settings(max_examples=100)
@given(farm=farms, limits=limits, asked=st.lists(parts, min_size=4, max_size=6))
@example(farm=[{"cpus": 4}], limits={}, asked=[{"keep_idle_cpus": 3}])
@example(farm=[{"cpus": 4}], limits={}, asked=[{"max_jobs": 2, "jobs_running": 1}])
@example(farm=[{"cpus": 4}], limits={}, asked=[{"match": "adj_load < 2"}])
@example(farm=[{"cpus": 4}], limits={"max_holds_per_user": 2}, asked=[{}])
@example(farm=[{"cpus": 4}] * 2, limits={}, asked=[{"count": 2, "distinct": True}])
@example(farm=[{"cpus": 4}] * 2, limits={"user_limit": {"cpus": 5}}, asked=[{"hold_load": -1}])
def test_capacity_is_the_number_of_jobs_that_picks_then_grant(farm, limits, asked):
    pair = Pair(farm, limits)
    for part in asked:
        promised, granted = pair.core.capacity(**part), 0
        pair.assert_same_state()
        while pair.pick(Request([part])):
            granted += 1
            if "max_jobs" in part:
                part = part | {"jobs_running": part["jobs_running"] + 1}
        assert promised == granted
        assert not pair.oracle.can_place(Request([part]))
        # One hold stays, so that the next part meets a farm that is partly used.
        while len(pair.core.holds()) > 1:
            pair.apply("release", 0)


def accounts(fair):
    return {"one": Account(2, frozenset(["u1"]))} if fair else {}


@settings(max_examples=50)
@given(scene=scenes(waiting=True), fair=st.booleans())
def test_nothing_is_granted_twice_while_hosts_are_set_aside(scene, fair):
    pair = Pair(scene.hosts, scene.limits, accounts=accounts(fair), starvation_age=2)
    for event in scene.steps:
        pair.apply(*event)
        pair.assert_same_state()


@settings(max_examples=70)
@given(scene=scenes(waiting=True), fair=st.booleans())
@example(scene=Scene(TWO_HOSTS, {}, [("queue", TIGHT)]), fair=False)
def test_no_waiter_that_fits_is_left(scene, fair):
    pair = Pair(scene.hosts, scene.limits, accounts=accounts(fair), starvation_age=1e6)
    for event in scene.steps:
        pair.apply(*event)
        pair.assert_same_state()
        for waiter in pair.core.waiters():
            assert not pair.oracle.can_place(pair.asked_by[waiter])


@pytest.mark.parametrize(
    ("part", "hostnames", "valid"),
    [
        ({"count": 2, "same": "rack"}, ["a", "b"], True),
        ({"count": 2, "same": "rack"}, ["a", "c"], False),
        ({"same": "rack"}, ["bare"], False),
        ({"count": 2, "distinct": True}, ["c", "c"], False),
        ({"count": 2}, ["a", "a"], False),
        ({"count": 2}, ["c"], False),
    ],
)
def test_the_oracle_judges_the_slots_of_a_part_together(part, hostnames, valid):
    racks = {"a": {"rack": 1}, "b": {"rack": 1}, "c": {"rack": 2, "cpus": 2}, "bare": {}}
    oracle = Oracle(hosts={name: {"cpus": 1} | fields for name, fields in racks.items()})
    assert oracle.is_valid(Request([part]), hostnames) == valid
