"""A seeded run of kills, freezes, releases and cancels, against real jobs and plain holds.

Jobs share a two-seat licence and a GPU, plain holds a two-seat fake host, and a host is reserved.
For a long run: python -m tests.faults 1000 [--choosers etcd|standby|split]
"""

import argparse
import copy
import json
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import cycle, islice
from urllib.parse import urlsplit

import psutil

import schedload
from tests.daemons import Cluster, eventually
from tests.etcd import Relay, start_etcd
from tests.sshd import Sshd, runtime_directory
from tests.workload import SEATS, Workload

OWNERS = 3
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


PROCESSES = ("client", "ssh", "runner", "login")
# What can be struck, and how. Each round has each of these once.
FAULTS = [
    *(
        (kind, whom)
        for whom in ("chooser", "reporter", "owner", *PROCESSES)
        for kind in ("kill", "freeze")
    ),
    ("release", "job"),
    ("cancel", "job"),
]
_OF_A_STANDBY = [("pause", "chooser"), ("kill", "standby"), ("freeze", "standby")]
# The ways to set up the choosers, and the faults that each adds. A pause outlasts a client's
# patience. With `split`, the farm has two sides, and a split leaves each with another chooser.
CHOOSERS = {
    "one": [],
    "etcd": [("cut", "chooser")],
    "standby": _OF_A_STANDBY,
    "split": [*_OF_A_STANDBY, ("split", "network"), ("split", "network")],
}


def through(cluster, *relays):
    """The cluster as those see it who reach its first choosers through these relays."""
    seen = copy.copy(cluster)
    seen.ports = [urlsplit(relay.url).port for relay in relays] + cluster.ports[len(relays) :]
    return seen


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
    def __init__(self, cluster, ssh, *, choosers, seed):
        self.cluster, self.relays, self.thaws = cluster, [], []
        self.faults = FAULTS + CHOOSERS[choosers]
        settings = {"owner_silence": SILENCE, "counters": {"vcs": SEATS}}
        cluster.add_standby_ports(0 if choosers == "one" else 1)
        if choosers == "etcd":
            etcd_port = start_etcd(cluster)
            self.relays = [Relay(etcd_port) for _ in cluster.ports]
            for relay in self.relays:
                cluster.start_chooser(settings | {"etcd": {"endpoints": [relay.url], "lease": 2}})
        else:
            for _ in cluster.ports:
                cluster.start_chooser(settings)
        # By side, the relays to each chooser: of its clients, and of its reporters.
        self.client_links, self.reporter_links = [], []
        dhosts, left, right = [cluster.dhost], cluster, cluster
        if choosers == "split":
            dhosts = [self._add_side(self.client_links).dhost for _ in range(2)]
            left, right = (self._add_side(self.reporter_links) for _ in range(2))
        seats = (f"cpus={SEATS}", f"load_limit={SEATS}", "by_request=1", "class_vcs=1")
        self.reporters = [
            left.start_reporter("licence", *seats),
            right.start_reporter("desk", "reservable=1"),
            # So many CPUs that the machine's real load leaves room.
            right.start_reporter("a", "gpus=1", fake=False),
            left.start_reporter("b", fake=False),
        ]
        self.log = cluster.folder / "owners.log"
        self.log.touch()
        argv = [sys.executable, "-c", OWNER, self.log]
        self.owners = [
            cluster.start_daemon(argv, env=cluster.environment(SLCHOOSED_HOST=dhost))
            for dhost in islice(cycle(dhosts), OWNERS)
        ]
        self.client, self.ssh = cluster.client(), ssh
        self.chance = random.Random(seed)
        self.workload = Workload(cluster, ssh, seed, dhosts)

    def _add_side(self, links):
        links.append([Relay(port) for port in self.cluster.ports])
        self.relays += links[-1]
        return through(self.cluster, *links[-1])

    def close(self):
        for thaw in self.thaws:
            thaw.join()
        self.workload.close()
        for relay in self.relays:
            relay.close()

    def leader(self):
        eventually(self.client.ping)
        return self.cluster.ports.index(self.client._api.choosers.current[1])

    def reserve(self, comment):
        def attempt():
            with suppress(schedload.RefusedError, schedload.NoHostError):
                return self.client.reserve("desk", comment="-" + comment)

        eventually(attempt, 60)

    def running_job(self):
        jobs = [hold for hold in self.client.holds() if hold["state"] == "held" and hold["jobs"]]
        return jobs and self.chance.choice(jobs)

    def strike_job(self, kind):
        hold = eventually(self.running_job, 60)
        if kind == "release":
            self.client.hold_release(hold["key"])
        else:
            self.client.cancel(hold["jobs"][0], ssh=self.ssh)

    def strike_process(self, kind, whom, seconds):
        def strike():
            with suppress(psutil.NoSuchProcess, IndexError):
                victim = self.chance.choice(self.workload.processes(whom))
                self.workload.spare_partners(victim, whom)
                victim.kill() if kind == "kill" else victim.suspend()
                return victim

        def thaw():
            with suppress(psutil.NoSuchProcess):
                victim.resume()

        victim = eventually(strike, 60)
        if kind == "freeze":  # Other faults come meanwhile.
            self.thaws.append(threading.Timer(seconds, thaw))
            self.thaws[-1].start()

    def strike_daemon(self, kind, whom, seconds):
        if whom == "chooser":
            victim = self.cluster.choosers[leader := self.leader()]
        elif whom == "standby":
            victim = self.cluster.choosers[1]
        else:
            victim = self.chance.choice(self.reporters if whom == "reporter" else self.owners)
        if kind == "cut":
            begin, end, seconds = self.relays[leader].cut, self.relays[leader].heal, seconds + 2
        else:
            begin, end = (
                (victim.kill, victim.start) if kind == "kill" else (victim.freeze, victim.thaw)
            )
        begin()
        time.sleep(min(seconds, 1) if kind == "kill" else seconds)
        end()

    def split(self):
        """Each side's clients keep one chooser. Its reporters lose either, or none."""
        cut = [self.client_links[0][1], self.client_links[1][0]]
        for links in self.reporter_links:
            cut += self.chance.sample(links, self.chance.randint(0, 1))
        for relay in cut:
            relay.cut()
        time.sleep(2 * SILENCE)
        for relay in cut:
            relay.heal()

    def strike(self, kind, whom):
        """One fault. A daemon or an owner is back when this returns."""
        seconds = self.chance.choices([0.2, 1, 3, SILENCE + 1], [9, 5, 2, 1])[0]
        if kind == "split":
            self.split()
        elif kind == "pause":
            self.workload.detach(2 * SILENCE)
            self.strike_daemon("freeze", whom, SILENCE + 2)
        elif whom == "job":
            self.strike_job(kind)
        elif whom in PROCESSES:
            self.strike_process(kind, whom, seconds)
        else:
            self.strike_daemon(kind, whom, seconds)

    def plan(self):
        while True:
            yield from self.chance.sample(self.faults, len(self.faults))

    def run(self, faults):
        struck, size, jobs = Counter(), 0, 0
        for number, (kind, whom) in enumerate(islice(self.plan(), faults)):
            self.reserve(f"before fault {number}")
            self.strike(kind, whom)
            struck[f"{kind} {whom}"] += 1
            desk = eventually(lambda: self.client.get_host("desk"), 60)
            assert desk.reserved == f"before fault {number}", "a reservation was lost"
            # The farm must keep going, not merely stay safe. Faults overlap with its recovery.
            if number % 5 == 4:
                eventually(lambda size=size: self.log.stat().st_size > size, 60)
                eventually(lambda jobs=jobs: len(self.workload.starts()) >= jobs + 4, 60)
                size, jobs = self.log.stat().st_size, len(self.workload.starts())
        for owner in self.owners:
            owner.kill()
        self.workload.finish()
        return {"faults": dict(struck), **self.judge_holds(), **self.judge_jobs()}

    def judge_holds(self):
        lines = self.log.read_text().splitlines()
        most, holds = most_at_once(lines)
        lapses = sum(line.startswith("lost") for line in lines)
        return {"holds": holds, "lapses": lapses, "most_at_once": most}

    def judge_jobs(self):
        eventually(lambda: not self.client.holds() and not self.client.ps(), 60)
        self.client.hold(gpus=1, use={"vcs": SEATS}, wait=30).release()  # Every unit is back.
        starts, rows = self.workload.starts(), self.client.history()
        recorded = Counter(row["id"] for row in rows)
        return {
            "jobs": len(starts),
            "endings": dict(Counter(row["reason"] for row in rows if row["id"] in starts)),
            "used_twice": self.workload.clashes(),
            "started_twice": [job for job, count in starts.items() if count > 1],
            "not_once_in_history": [job for job in starts if recorded[job] != 1],
            "left_behind": self.workload.left_behind(),
        }


def is_sound(result):
    wrong = ("used_twice", "started_twice", "not_once_in_history", "left_behind")
    return result["most_at_once"] <= SEATS and not any(result[key] for key in wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", type=int)
    parser.add_argument("--choosers", choices=CHOOSERS, default="one")
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="schedload-faults-")
    print(f"logs are in {folder}, which stays if this fails", file=sys.stderr)
    with (
        runtime_directory(),
        closing(Sshd(folder)) as sshd,
        closing(Cluster(folder)) as cluster,
        closing(Trial(cluster, sshd.command, choosers=flags.choosers, seed=flags.seed)) as trial,
    ):
        result = trial.run(flags.faults)
    print(json.dumps(result))
    if not is_sound(result):
        sys.exit(1)
    shutil.rmtree(folder)
