"""What a pick costs at 10,000 hosts with 10,000 bookings."""

import random
import time
from functools import partial

from benchmarks import picks
from benchmarks.rig import Rig, against, chosen, interleaved

USERS = 50
SOON, WEEK = 1800, 7 * 86400


def _book_singly(rig, latest):
    """One on each host, at random times."""
    chance, wires = random.Random(1), [rig.wire(f"user{number}") for number in range(USERS)]
    for number, name in enumerate(rig.client.hostnames()):
        start = time.time() + chance.uniform(SOON, latest)
        frame = {"op": "reserve", "host": name, "from": start, "duration": 3600}
        assert wires[number % USERS].ask(frame)["op"] == "ok"


def _book_a_window(rig):
    """One drain of all but 20 of the largest hosts."""
    hosts = sorted(rig.client.hosts(), key=lambda host: (host.cpus, host.get("class_sim", 0)))
    rig.client.drain([host.hostname for host in hosts[:-20]], start=f"+{SOON}", duration="4h")


CASES = {
    "none": lambda rig: None,
    "week": partial(_book_singly, latest=WEEK),
    "hour": partial(_book_singly, latest=3600),
    "window": _book_a_window,
}


def _measure(case, rig):
    began = time.monotonic()
    CASES[case](rig)
    found = {"booking, s": round(time.monotonic() - began, 1)}
    found["bookings"] = len(rig.client.reservations())
    actions = {"bare": rig.start_bare_server()[1].two_round_trips}
    requests = picks.REQUESTS | {"10 minutes long": {"hold_time": "10m"}}
    if case != "hour":  # There no host would do.
        requests["a day long"] = {"hold_time": "1d"}
    actions |= {name: picks.cycle(rig.client, **request) for name, request in requests.items()}
    found["cycles"] = against("bare", interleaved(actions))
    return found | {"never seen before": picks.never_seen_before(rig), "MB": picks.memory(rig)}


def _as_largest():
    """The week's bookings, measured as `largest` does: on any CPU, and under traffic too."""
    with Rig(picks.LARGEST) as rig:
        CASES["week"](rig)
        steps = picks.by_request, picks.whole_command, picks.under_traffic, picks.restart
        return {step.__name__: step(rig) for step in steps}


def measure(*names):
    runs = {case: partial(picks.on_one_cpu, measure=partial(_measure, case)) for case in CASES}
    runs["largest"] = _as_largest
    return {name: runs[name]() for name in chosen(names, runs)}
