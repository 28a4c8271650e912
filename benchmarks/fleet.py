"""A fleet of simulated hosts that speak the real protocol, each on its own connection.

python -m benchmarks.fleet PORT HOSTS [--seconds N] [--tls-ca FILE] [--gpus N]

It connects to loopback only, prints `ready` once every host is in, and ends with its stdin or its
time. The first line on stdin is the token, and each later one sets the reports a second. Hosts
reconnect with a jittered back-off of up to 2 s, as slreportd does.

A line `RATE COUNT` sends only COUNT reports, and prints `answered` once the chooser has read the
last. Such reports are numbered from 1 in the field `report_number`.
"""

import argparse
import heapq
import random
import resource
import selectors
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import msgpack

from tests.gpu_fields import A10, A100, H100, L40, T4, gpu_fields

GB = 2**30
INTERVAL = 60
CLASSES = ("sim", "build", "ci", "gpu")
POOLS = {"all": {}, "east": {"parent": "all"}, "west": {"parent": "all"}}
OTHER_FIELDS = [
    *("swap_used", "total_rss", "total_size", "load_avg", "fixed_load"),
    *(f"fs_root_{what}" for what in ("size", "free", "pct")),
    *(f"disk_{way}_{what}" for way in ("rd", "wr") for what in ("num", "bytes")),
    *(f"network_{way}_{what}" for way in ("rx", "tx") for what in ("bytes", "packets")),
    *(f"pressure_{what}_{how}" for what in ("cpu", "memory", "io") for how in ("some", "full")),
]


def framed(message):
    body = msgpack.packb(message)
    return len(body).to_bytes(4) + body


def const_fields(number):
    chance = random.Random(number)
    cpus = chance.choice([16, 32, 32, 64])
    return {
        "hostname": f"node{number:05}.farm.example",
        "cpus": cpus,
        "physical_cpus": cpus // 2,
        "max_clock": chance.randrange(2400, 3700, 100),
        "mem_total": cpus * 4 * GB,
        "osname": "linux",
        "osvers": "6.1.0-28-amd64",
        "archname": "x86_64",
        "cpu_model": "Simulated 64-bit processor",
        "distro": "debian-12",
        "libc": "glibc-2.36",
        "reservable": 1,
        "fake": 0,
        "class_" + CLASSES[number % 4]: 1,
        "rack": number % 1000,
        "pool": list(POOLS)[number % 3],
    }


def load_fields(const, chance):
    busy = chance.uniform(0.1, 0.7)
    load = round(busy * const["cpus"], 1)
    return {
        "total_load": load,
        "report_load": load,
        "total_pctcpu": round(busy * 100),
        "mem_free": int((1 - busy) * const["mem_total"]),
        "network_rx_bytes": chance.randrange(10**8),
    }


def hello(number, token):
    const, chance = const_fields(number), random.Random(number)
    process = {"user": "sim", "nice": 0, "mem": GB, "state": "run", "cpu_time": 600, "pctcpu": 99.5}
    cores = const["physical_cpus"]
    return {
        "op": "hello",
        "version": 1,
        "role": "reporter",
        "interval": INTERVAL,
        "token": token,
        "id": f"fleet-{number}",
        "secret": f"secret-{number}",
        "voucher": {
            "machine": f"{number:043}",
            "socket": f"{number:032}",
            "uid": 1,
            "key": bytes(32),
        },
        "const": const,
        "stored": {"reserved": 0, "drained": 0},
        "dynamic": {name: chance.randrange(10**6) for name in OTHER_FIELDS}
        | {"fixed_load": 0}
        | load_fields(const, chance),
        "topology": [[[core, core + cores] for core in range(cores)]],
        "processes": [
            process | {"pid": 1000 + n, "command": f"simv +test=case{n} +seed={number}"}
            for n in range(8)
        ],
    }


def with_gpus(hello, count):
    """Each device is of any model, and one in four is busy."""
    chance = random.Random(hello["id"])
    devices = chance.choices([T4, A10, A100, L40, H100], k=count)
    hello["const"] |= gpu_fields(*devices) if devices else {}
    for index in range(count):
        busy = int(chance.random() < 0.25)
        use = {"busy": busy, "failed": 0, "util": 95 * busy, "mem_used": 12 * GB * busy}
        hello["dynamic"] |= {f"gpu{index}_{name}": value for name, value in use.items()}
    return hello


class Simulation:
    def __init__(self, port, count, tls, token, gpus):
        self.address, self.tls = ("127.0.0.1", port), tls
        self.consts = [const_fields(number) for number in range(count)]
        self.hellos = [framed(with_gpus(hello(number, token), gpus)) for number in range(count)]
        self.chance, self.sockets = random.Random(0), {}
        self.selector = selectors.DefaultSelector()
        self.retries = [(0, number, 0.1) for number in range(count)]
        self.dialler, self.dialled = ThreadPoolExecutor(16), SimpleQueue()
        self.rate, self.owed, self.turn = 0, 0, 0
        self.numbered, self.last_number = 0, 0

    def dial(self, number, back_off):
        try:
            connection = socket.create_connection(self.address, 30)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_hostname="localhost")
            connection.sendall(self.hellos[number])
            connection = connection if b"welcome" in connection.recv(4096) else connection.close()
        except OSError:
            connection = None
        self.dialled.put((number, back_off, connection))

    def retry(self, number, back_off):
        when = time.monotonic() + self.chance.uniform(0.5, 1) * back_off
        heapq.heappush(self.retries, (when, number, min(2, 2 * back_off)))

    def lose(self, number):
        self.selector.unregister(self.sockets[number])
        self.sockets.pop(number).close()
        self.retry(number, 0.1)

    def connect_those_due(self):
        while self.retries and self.retries[0][0] <= time.monotonic():
            self.dialler.submit(self.dial, *heapq.heappop(self.retries)[1:])
        while not self.dialled.empty():
            number, back_off, connection = self.dialled.get()
            if connection:
                self.sockets[number] = connection
                self.selector.register(connection, selectors.EVENT_READ, number)
            else:
                self.retry(number, back_off)

    def next_report(self):
        """The host whose turn it is, and its frame."""
        if self.numbered == self.last_number:
            host = self.turn = (self.turn + 1) % len(self.consts)
            dynamic = load_fields(self.consts[host], self.chance) if self.rate else {}
            return host, {"op": "report", "dynamic": dynamic}
        self.numbered += 1
        host = self.numbered % len(self.consts)
        dynamic = load_fields(self.consts[host], self.chance) | {"report_number": self.numbered}
        if self.numbered < self.last_number:
            return host, {"op": "report", "dynamic": dynamic}
        self.rate = self.owed = 0
        return host, {"op": "report", "dynamic": dynamic, "ping": True}

    def report(self, seconds):
        self.owed = min(100, self.owed + seconds * max(self.rate, len(self.consts) / INTERVAL))
        while self.owed >= 1:
            self.owed -= 1
            host, report = self.next_report()
            if host in self.sockets:
                try:
                    self.sockets[host].sendall(framed(report))
                except OSError:
                    self.lose(host)

    def hear(self, number):
        """After the welcome, the only news is a pong or a hang-up."""
        with suppress(OSError):
            if b"pong" in self.sockets[number].recv(4096):
                print("answered", flush=True)
                return
        self.lose(number)

    def obey(self, rate, count=0):
        self.rate, self.last_number = float(rate), self.numbered + int(count)

    def run(self, seconds):
        self.selector.register(sys.stdin, selectors.EVENT_READ)
        last, was_ready = time.monotonic(), False
        end = last + seconds
        while last < end:
            self.connect_those_due()
            is_ready = len(self.sockets) == len(self.consts)
            if is_ready and not was_ready:
                print("ready", flush=True)
            was_ready = is_ready
            for key, _ in self.selector.select(0.001 if self.rate else 0.05):
                if key.data is not None:
                    self.hear(key.data)
                elif line := sys.stdin.readline():
                    self.obey(*line.split())
                else:
                    return
            now = time.monotonic()
            self.report(now - last)
            last = now


class Fleet:
    """The simulation as a child process."""

    def __init__(self, port, count, settings=None, gpus=0):
        settings = settings or {}
        argv = [sys.executable, "-m", "benchmarks.fleet", str(port), str(count), f"--gpus={gpus}"]
        argv += ["--tls-ca", settings["tls_ca"]] if settings else []
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid, self.numbered = self._process.pid, 0
        self._say(settings.get("token", ""))
        self.await_ready()

    def _say(self, line):
        print(line, file=self._process.stdin, flush=True)

    def await_ready(self):
        assert self._process.stdout.readline() == "ready\n"

    def set_rate(self, reports_a_second):
        self._say(reports_a_second)

    def send_reports(self, count, reports_a_second):
        """Return once the chooser has read the last of them."""
        self._say(f"{reports_a_second} {count}")
        assert self._process.stdout.readline() == "answered\n"
        self.numbered += count

    def close(self):
        self._process.kill()
        self._process.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("hosts", type=int)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--tls-ca")
    parser.add_argument("--gpus", type=int, default=0)
    flags = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    context = flags.tls_ca and ssl.create_default_context(cafile=flags.tls_ca)
    token = sys.stdin.readline().strip()
    simulation = Simulation(flags.port, flags.hosts, context, token, flags.gpus)
    simulation.run(flags.seconds)
    simulation.dialler.shutdown(cancel_futures=True)
