"""The chooser's CPU time for a report, with waiters that never fit against an empty queue."""

import time
from functools import partial

import psutil

from benchmarks.fleet import GB
from benchmarks.rig import MB, NEVER_FREE, Rig, against, chosen, each_with_its_own_mem

TARGET = 5
REPORTS_A_SECOND = 1000
# The fleet waits for the chooser after this many, so a slow chooser gets no backlog.
REPORTS_AT_A_TIME = 50
STARVATION_SECONDS = 1
KEPT = {"hold_key": "kept", "hold_time": "1h"}


def _taken_licence(rig):
    rig.cluster.add_host("vcs", 1, fake=1, class_vcs=1, by_request=1, load_limit=1)
    assert rig.client.best(classes=["vcs"], **KEPT) == "vcs"
    return [{"parts": [{"count": 200}, {"classes": ["vcs"]}]}]


def _nearly_fitting(count, rig):
    """About 2,850 slots of 21 CPUs are free on 5,000 hosts. A waiter is just out of reach."""
    free = rig.client.capacity(cpus=21)
    slots = max(rig.hosts * 3 // 5, free + int(2 * rig.hosts**0.5))
    assert free > 0.7 * slots
    return [{"parts": [{"cpus": 21, "count": slots + number}]} for number in range(count)]


def _keeping_idle(count, rig):
    return [{"parts": [{"match": f"rack != {n}", "keep_idle_cpus": -0.9}]} for n in range(count)]


def _different_sizes(rig):
    """No host ever has 60 free CPUs."""
    return [{"parts": [{"cpus": 60 + n % 5, "mem": (1 + n) * GB}]} for n in range(128)]


def _own_matches(rig):
    return [{"parts": [{"match": f"mem_free > {NEVER_FREE + n * MB}"}]} for n in range(1000)]


def _taken_counter(rig):
    rig.client.best(use="vcs=1", **KEPT)
    return [
        {"parts": [{"use": "vcs=1", "mem": (1 + n) * MB}]} | KEPT | {"hold_key": f"waiter{n}"}
        for n in range(1000)
    ]


# The hosts, the chooser's settings, and a function that prepares the farm and returns the picks.
QUEUES = {
    "licence": (1000, {}, _taken_licence),
    "own-mem": (1000, {}, lambda rig: each_with_its_own_mem(1000)),
    "nearly-fits": (5000, {}, partial(_nearly_fitting, 1)),
    "keep-idle-30": (5000, {}, partial(_keeping_idle, 30)),
    "keep-idle-40": (5000, {}, partial(_keeping_idle, 40)),
    "starved": (5000, {"starvation_age": STARVATION_SECONDS}, _different_sizes),
    "own-match": (1000, {}, _own_matches),
    "own-count": (1000, {}, partial(_nearly_fitting, 100)),
    "counter": (1000, {"counters": {"vcs": 1}}, _taken_counter),
}


def _cpu_seconds(rig):
    return sum(psutil.Process(rig.chooser.pid).cpu_times()[:2])


def _microseconds_a_report(rig, seconds):
    fleet, end = rig.fleet, time.monotonic() + seconds
    first, before = fleet.numbered, _cpu_seconds(rig)
    while time.monotonic() < end:
        fleet.send_reports(REPORTS_AT_A_TIME, REPORTS_A_SECOND)
    rig.wire()  # Its welcome comes after any reports that the last one overtook.
    used, sent = _cpu_seconds(rig) - before, fleet.numbered - first
    latest = min(sent, rig.hosts)
    assert len(rig.client.hostnames(match=f"report_number > {fleet.numbered - latest}")) == latest
    return used / sent * 1e6


def _percent_of_a_core(rig, seconds):
    """With only the hosts' heartbeats."""
    before = _cpu_seconds(rig)
    time.sleep(seconds)
    return round(100 * (_cpu_seconds(rig) - before) / seconds, 1)


def _one_queue(name, hosts, seconds):
    usual_hosts, settings, prepare = QUEUES[name]
    starves, idle = "starvation_age" in settings, {}
    with Rig(hosts or usual_hosts, settings=settings) as rig:
        requests = prepare(rig)
        times = {"empty": _microseconds_a_report(rig, seconds / 3)}
        if starves:
            idle["empty"] = _percent_of_a_core(rig, seconds / 3)
        with rig.waiters(requests):
            if starves:
                time.sleep(2 * STARVATION_SECONDS)
                idle["queued"] = _percent_of_a_core(rig, seconds / 2)
            times["queued"] = _microseconds_a_report(rig, seconds)
    found = {"empty, us": round(times["empty"], 1)} | against("empty", times)["queued"]
    return found | ({"no traffic, % of a core": idle} if starves else {})


def measure(*names, hosts=None, seconds=10):
    found = {name: _one_queue(name, hosts, seconds) for name in chosen(names, QUEUES)}
    return {"target ratio": TARGET} | found
