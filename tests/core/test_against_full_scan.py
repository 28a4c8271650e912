"""The incremental scheduler against a plain scan that shares no code with it."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.driver import Driver

NAMES = ["a", "b", "c", "d", "e"]
MATCHES = {
    None: lambda host: True,
    "cpus >= 4": lambda host: host["cpus"] >= 4,
    "adj_load < 2": lambda host: host["adj_load"] < 2,
    "temp < 50": lambda host: host.get("temp") is not None and host["temp"] < 50,
}
RATINGS = {
    None: lambda host: host["rating"] if host["rating"] > 0 else None,
    "adj_load": lambda host: host["adj_load"],
    "-temp": lambda host: None if host.get("temp") is None else -host["temp"],
}


def derived(fields, held):
    adj_load = fields.get("report_load", 0) + held
    busy = 0.8 + 0.2 * (fields.get("total_pctcpu", 0) + 1) / 100
    rating = math.log(1e9 * busy * (adj_load + 1) / (fields["cpus"] * 0.4 * 2000))
    return fields | {
        "adj_load": adj_load,
        "free_cpus": int(max(0, fields["cpus"] - adj_load) + 0.7),
        "rating": 0 if adj_load >= fields.get("load_limit", math.inf) else rating,
    }


def full_scan(hosts, request):
    rate, load = RATINGS[request["rating"]], request["hold_load"]
    matching = [
        host
        for host in hosts
        if (not request["classes"] or any(host.get("class_" + name) for name in request["classes"]))
        and MATCHES[request["match"]](host)
        and not host.get("drained")
        and (request["allow_reserved"] or not host.get("reserved"))
    ]
    usable = [
        host
        for host in matching
        if rate(host) is not None and host["adj_load"] + load <= host.get("load_limit", math.inf)
    ]
    if request["allow_none"]:
        total = sum(host["cpus"] for host in matching)
        max_jobs, keep_idle = (
            math.floor(-value * total) if value < 0 else value
            for value in (request["max_jobs"], request["keep_idle_cpus"])
        )
        if max_jobs - request["jobs_running"] < 1:
            return None
        if sum(host["free_cpus"] for host in usable) < keep_idle:
            return None
        usable = [host for host in usable if host["free_cpus"]]
    for host in usable:
        if host["hostname"] == request["favor_host"] and host["free_cpus"]:
            return host["hostname"]
    return min(((rate(host), host["hostname"]) for host in usable), default=(0, None))[1]


name = st.sampled_from(NAMES)
flag = st.integers(0, 1)
requests = st.fixed_dictionaries(
    {
        "classes": st.lists(st.sampled_from(["x", "y"]), max_size=2),
        "match": st.sampled_from(list(MATCHES)),
        "rating": st.sampled_from(list(RATINGS)),
        "allow_reserved": st.booleans(),
        "allow_none": st.booleans(),
        "hold_load": st.sampled_from([1, 2, 0.5]),
        "favor_host": st.none() | name,
        "max_jobs": st.sampled_from([-1, -0.5, 3]),
        "jobs_running": st.sampled_from([0, 2]),
        "keep_idle_cpus": st.sampled_from([0, 3, -0.25]),
    }
)
consts = st.fixed_dictionaries(
    {"cpus": st.sampled_from([1, 2, 4, 8]), "class_x": flag},
    optional={"load_limit": st.integers(1, 4)},
)
dynamics = st.fixed_dictionaries(
    {},
    optional={
        "report_load": st.sampled_from([0, 0.25, 1, 3.5]),
        "total_pctcpu": st.sampled_from([0, 50, 100]),
        "temp": st.none() | st.integers(40, 60),
        "class_y": flag,
    },
)
events = st.one_of(
    st.tuples(st.just("join"), name, consts),
    st.tuples(st.just("report"), name, dynamics),
    st.tuples(
        st.just("store"), name, st.dictionaries(st.sampled_from(["reserved", "drained"]), flag)
    ),
    st.tuples(st.just("leave"), name, st.none()),
    st.tuples(st.just("forget"), name, st.none()),
    st.tuples(st.just("release"), name, st.integers(0, 20)),
    *[st.tuples(st.just("pick"), name, st.integers(0, 2))] * 4,
)


@settings(max_examples=250)
@given(
    first=st.lists(consts, min_size=3, max_size=5),
    kinds=st.lists(requests, min_size=3, max_size=3),
    history=st.lists(events, min_size=15, max_size=60),
    uses_before_view=st.sampled_from([0, 1, 1000]),
)
def test_views_and_a_full_scan_always_agree(first, kinds, history, uses_before_view):
    core, present, holds = Driver(), {}, []
    with core.with_small_views(uses_before_view):
        for kind, host, detail in [
            ("join", *pair) for pair in zip(NAMES, first, strict=False)
        ] + history:
            if kind == "join":
                present[host] = {"hostname": host, **detail}
                core.add(host, **detail)
            elif kind == "pick":
                held = {one: sum(load for _, on, load in holds if on == one) for one in present}
                expected = full_scan(
                    [derived(present[one], held[one]) for one in present], kinds[detail]
                )
                hold = core.pick(**kinds[detail])
                assert (hold and hold.hostnames[0]) == expected
                holds += [(hold, expected, kinds[detail]["hold_load"])] if hold else []
            elif kind == "release" and holds:
                core.release(holds.pop(detail % len(holds))[0])
            elif kind == "forget":
                core.advance(700)
            elif kind == "leave" and present.pop(host, None):
                core.leave(host)
            elif kind in ("report", "store") and host in present:
                present[host] |= detail
                core.report(host, **{"stored": detail} if kind == "store" else detail)
    core.check_invariants()
