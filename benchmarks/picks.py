"""What a pick costs, through the real chooser and library."""

import itertools
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import psutil

import schedload
from benchmarks.fleet import GB, hello
from benchmarks.live_view import Rtop
from benchmarks.rig import Rig, against, interleaved, percentile
from schedload._client.blocking import block
from tests.daemons import BIN, Wire, eventually

REQUESTS = {
    "plain": {},
    "class and match": {
        "classes": ["sim"],
        "match": 'cpus >= 32 and mem_free > 16*GB and osname == "linux"',
    },
    "rating expression": {"rating": "adj_load / cpus - mem_free / TB"},
    "cpus and memory": {"cpus": 4, "mem": "16G"},
}
LARGEST = 10_000


def cycle(client, **request):
    return lambda: client.hold(**request).release()


def keyed_cycle(client):
    """A timed hold with a key is also written to the store, and deleted from it."""
    return lambda: (client.best(hold_key="k"), client.hold_release("k"))


def by_request(rig):
    actions = {"bare": rig.start_bare_server()[1].two_round_trips}
    actions |= {name: cycle(rig.client, **request) for name, request in REQUESTS.items()}
    actions["keyed timed hold"] = keyed_cycle(rig.client)
    return against("bare", interleaved(actions))


def against_small_and_idle(rig):
    """The same pick at 100 hosts; and with 10,000 holds and 1,000 waiters."""
    with Rig(100, tls=rig.tls) as small, Rig(LARGEST, tls=rig.tls) as busy:
        for number in range(10_000):
            busy.client.best(hold_key=f"held{number}", hold_time="1h")
        for number in range(1000):
            _add_waiter(busy, number)
        eventually(lambda: block(busy.client._api.listing("holds", {}, limit=0))["waiting"] == 1000)
        rigs = {"100 hosts": small, "10,000 hosts": rig, "with holds and waiters": busy}
        times = interleaved({name: cycle(one.client) for name, one in rigs.items()})
    return {
        "10,000 hosts against 100": round(times["10,000 hosts"] / times["100 hosts"], 2),
        "holds and waiters against none": round(
            times["with holds and waiters"] / times["10,000 hosts"], 2
        ),
    }


def _add_waiter(rig, number):
    """Fifty users wait for whole large hosts, which are never idle, in twenty different ways."""
    wire = Wire(rig.cluster.ports[0], rig.client._api.choosers._tls)
    rig.callback(wire.close)
    token = rig.cluster.client_settings.get("token")
    wire.ask(
        {
            "op": "hello",
            "version": 1,
            "role": "client",
            "user": f"user{number % 50}",
            "token": token,
        }
    )
    part = {
        "cpus": 64,
        "classes": [("sim", "build", "ci", "gpu")[number % 4]],
        "mem": (1 + number % 5) * GB,
    }
    wire.send({"op": "pick", "parts": [part], "wait": 600})


def never_seen_before(rig):
    """A new expression each time, beside the plainest scan of dictionaries that does the same."""
    hosts = [(one := hello(number, None))["const"] | one["dynamic"] for number in range(rig.hosts)]
    for host in hosts:
        host["rating"] = host["report_load"] / host["cpus"]
    numbers, client = itertools.count(), rig.client

    def scan_for(rack):
        matching = (
            h for h in hosts if h["cpus"] >= 16 and h["mem_free"] > GB and h["rack"] <= rack
        )
        return lambda: min(matching, key=lambda host: host["rating"], default=None)

    def match_for(rack):
        text = f"cpus >= 16 and mem_free > GB + {next(numbers)} and rack <= {rack}"
        return client.best_or_none(match=text, hold_time=0)

    found = {}
    for name, rack in [("half match", 499), ("1 in 1,000 matches", 0), ("none matches", -1)]:
        actions = {
            "scan": lambda rack=rack: scan_for(rack)(),
            name: lambda rack=rack: match_for(rack),
        }
        found[name] = against("scan", interleaved(actions, rounds=9, repeats=10))[name]
    actions = {
        "scan": lambda: min(hosts, key=lambda host: host["report_load"] / host["cpus"] + 1),
        "rating": lambda: client.best(rating=f"report_load / cpus + {next(numbers)}", hold_time=0),
    }
    return found | {"rating": against("scan", interleaved(actions, rounds=9, repeats=10))["rating"]}


def _latencies(action, seconds):
    """Microseconds for each call, at random moments about 2 ms apart."""
    chance, found, end = random.Random(1), [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(chance.expovariate(500))
        start = time.perf_counter()
        afterwards = action()
        found.append((time.perf_counter() - start) * 1e6)
        if isinstance(afterwards, schedload.Hold):
            afterwards.release()
    return found


def under_traffic(rig):
    """With 2,000 reports a second. rtop stays open throughout, so both bear its use of the CPU."""
    port, bare = rig.start_bare_server()
    bare_fleet, rtop = rig.start_fleet(port), Rtop(rig, 160, 50)
    found = {"bare": [], "pick": []}
    for _ in range(4):
        for name, fleet, action in [
            ("bare", bare_fleet, bare.round_trip),
            ("pick", rig.fleet, rig.client.hold),
        ]:
            fleet.set_rate(2000)
            found[name] += _latencies(action, 4)
            fleet.set_rate(0)
    assert rtop.process.poll() is None
    rtop.process.kill()
    bare_fleet.close()
    return {
        label: against("bare", {name: percentile(times, share) for name, times in found.items()})
        for label, share in [("median", 0.5), ("p99", 0.99)]
    }


def memory(rig):
    return round(psutil.Process(rig.chooser.pid).memory_info().rss / 1e6)


def restart(rig):
    start = time.monotonic()
    rig.chooser.restart()
    waiting = threading.Thread(target=rig.fleet.await_ready)
    waiting.start()
    picks = []
    while waiting.is_alive() and time.monotonic() < start + 120:
        asked = time.monotonic()
        rig.client.best(hold_time=0)
        picks.append(time.monotonic() - asked)
        time.sleep(0.05)
    seconds = time.monotonic() - start
    assert len(rig.client.hostnames()) == rig.hosts
    return {
        "all back, s": round(seconds, 1),
        "picks meanwhile": len(picks),
        "slowest pick, s": round(max(picks), 2),
    }


def whole_command(rig):
    """With TLS, everything comes from client.yaml, as on a real farm."""
    environment, modules = rig.cluster.environment(), "argparse, socket, msgpack"
    if rig.tls:
        environment = os.environ | {"SCHEDLOAD_CONFIG": str(rig.credentials)}
        modules += ", ssl, yaml"

    def runs(*argv):
        return lambda: subprocess.run(argv, env=environment, check=True, stdout=subprocess.DEVNULL)

    actions = {
        "python": runs(sys.executable, "-P", "-c", f"import {modules}"),
        "rschedule best": runs(BIN / "rschedule", "best"),
    }
    return against("python", interleaved(actions, rounds=101, repeats=1))


def command_with_tls():
    with Rig(100, tls=True) as rig:
        return whole_command(rig)


def proving():
    """The whole command where a reporter vouches for its user, and where nothing does."""
    with Rig(100, tls=True, settings={"trust_stated_names": False}) as rig:
        rig.cluster.start_reporter("here")
        here = os.environ | {"SCHEDLOAD_CONFIG": str(rig.credentials)}
        environments = {"not proved": here | {"SCHEDLOAD_BOOT_ID": "elsewhere"}, "vouched": here}
        actions = {
            name: partial(
                subprocess.run,
                [BIN / "rschedule", "best"],
                env=its,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            for name, its in environments.items()
        }
        times = interleaved(actions, rounds=301, repeats=1)
        assert len({row["user"] for row in rig.client.holds()}) == len(actions)
        return against("not proved", times)


def largest_farm(*, tls):
    with Rig(LARGEST, tls=tls) as rig:
        steps = [
            by_request,
            against_small_and_idle,
            never_seen_before,
            whole_command,
            under_traffic,
            memory,
            restart,
        ]
        return {step.__name__: step(rig) for step in steps}


def on_one_cpu(hosts=LARGEST, *, tls=False, gpus=0, measure=by_request):
    """Client, chooser and bare server share a CPU, so the kernel's choice of cores adds no noise.

    The fleet has the other CPUs, if there are any.
    """
    cpus = os.sched_getaffinity(0)
    one = {min(cpus)}
    with Rig(hosts, tls=tls, gpus=gpus) as rig:
        os.sched_setaffinity(rig.fleet.pid, cpus - one or one)
        for thread in psutil.Process(rig.chooser.pid).threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, one)
        os.sched_setaffinity(0, one)  # The bare server inherits this.
        try:
            return measure(rig)
        finally:
            os.sched_setaffinity(0, cpus)


def by_farm_size():
    return {hosts: on_one_cpu(hosts) for hosts in (10, 100, 1000, 5000, LARGEST)}
