"""A seeded run of kills and freezes, against a two-seat licence and a reservable host.

For a long run: python -m tests.faults 200 [--etcd]
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress

import schedload
from tests.daemons import Cluster, eventually
from tests.etcd import Relay, start_etcd

SEATS = 2
OWNERS = 4
SILENCE = 5

# An owner notes each moment at which it knew that it held a seat. The monotonic clock is shared.
OWNER = """
import os, random, sys, time, schedload
client, log = schedload.Client(), open(sys.argv[1], "a", buffering=1)
while True:
    try:
        with client.hold(classes=["vcs"], wait=20) as hold:
            for _ in range(random.randint(2, 15)):
                moment = time.monotonic()
                if hold.lost:
                    log.write(f"lost {hold.key} {moment}\\n")
                    break
                log.write(f"held {hold.key} {moment}\\n")
                time.sleep(0.03)
    except schedload.Error:
        time.sleep(0.1)
"""


def most_at_once(lines):
    spans = {}
    for kind, key, moment in map(str.split, lines):
        if kind == "held":
            spans.setdefault(key, []).append(float(moment))
    edges = [edge for moments in spans.values() for edge in ((min(moments), 1), (max(moments), -1))]
    most = now = 0
    for _, change in sorted(edges, key=lambda edge: (edge[0], -edge[1])):
        now += change
        most = max(most, now)
    return most, len(spans)


class Trial:
    def __init__(self, cluster, *, replicated):
        self.cluster, self.relays = cluster, []
        settings = {"owner_silence": SILENCE}
        if replicated:
            etcd_port = start_etcd(cluster)
            cluster.add_standby_ports(1)
            self.relays = [Relay(etcd_port) for _ in cluster.ports]
            for relay in self.relays:
                cluster.start_chooser(settings | {"etcd": {"endpoints": [relay.url], "lease": 2}})
        else:
            cluster.start_chooser(settings)
        seats = (f"cpus={SEATS}", f"load_limit={SEATS}", "by_request=1", "class_vcs=1")
        self.reporters = [
            cluster.start_reporter("licence", *seats),
            cluster.start_reporter("desk", "reservable=1"),
        ]
        self.log = cluster.folder / "owners.log"
        self.log.touch()
        argv = [sys.executable, "-c", OWNER, self.log]
        self.owners = [cluster.start_daemon(argv, env=cluster.environment()) for _ in range(OWNERS)]
        self.client = cluster.client()

    def close(self):
        for relay in self.relays:
            relay.close()

    def leader(self):
        eventually(self.client.ping)
        return self.cluster.ports.index(self.client._api.choosers.current[1])

    def reserve(self, comment):
        def attempt():
            with suppress(schedload.RefusedError):
                return self.client.reserve("desk", comment="-" + comment) is None

        eventually(attempt, 60)

    def strike(self, chance):
        """One fault, and its end. Return its name."""
        kinds = ["kill", "freeze"] * 2 + ["cut"] * bool(self.relays)
        kind, seconds = (
            chance.choice(kinds),
            chance.choices([0.2, 1, 3, SILENCE + 1], [9, 5, 2, 1])[0],
        )
        whom = "chooser" if kind == "cut" else chance.choice(["chooser", "reporter", "owner"])
        if whom == "chooser":
            victim = self.cluster.choosers[leader := self.leader()]
        else:
            victim = chance.choice(self.reporters if whom == "reporter" else self.owners)
        if kind == "cut":
            begin, end, seconds = self.relays[leader].cut, self.relays[leader].heal, seconds + 2
        else:
            begin, end = (
                (victim.kill, victim.start) if kind == "kill" else (victim.freeze, victim.thaw)
            )
        begin()
        time.sleep(min(seconds, 1) if kind == "kill" else seconds)
        end()
        return f"{kind} {whom}"

    def run(self, faults, seed):
        chance, struck = random.Random(seed), Counter()
        for number in range(faults):
            self.reserve(f"before fault {number}")
            struck[self.strike(chance)] += 1
            desk = eventually(lambda: self.client.get_host("desk"), 60)
            assert desk.reserved == f"before fault {number}", "a reservation was lost"
            # The farm must get going again, not merely stay safe.
            size = self.log.stat().st_size
            eventually(lambda size=size: self.log.stat().st_size > size, 60)
        for owner in self.owners:
            owner.kill()
        lines = self.log.read_text().splitlines()
        most, holds = most_at_once(lines)
        lapses = sum(line.startswith("lost") for line in lines)
        return {"faults": dict(struck), "holds": holds, "lapses": lapses, "most_at_once": most}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int)
    parser.add_argument("--etcd", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Cluster(folder)) as cluster,
        closing(Trial(cluster, replicated=flags.etcd)) as trial,
    ):
        result = trial.run(flags.faults, flags.seed)
    print(json.dumps(result))
    sys.exit(result["most_at_once"] > SEATS)
