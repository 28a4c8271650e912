"""What the benchmarks share: a real chooser with a fleet, its baseline, and fair timing."""

import selectors
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from statistics import median

import yaml

from benchmarks.bare_server import BareClient
from benchmarks.fleet import GB, Fleet
from tests.daemons import Cluster, eventually, free_port

LONGEST_SECONDS = 600
# The largest simulated hosts have 256 GB, and at most 90% of that is ever free.
NEVER_FREE = 232 * GB
MB = 2**20


class Rig(ExitStack):
    """With `tls`, the chooser also checks tokens, as it would on a real network.

    It then trusts stated names unless `settings` says otherwise, so that one process is many users.
    """

    def __init__(self, hosts, *, tls=False, settings=None, gpus=0):
        super().__init__()
        self.hosts, self.tls, self._settings = hosts, tls, dict(settings or {})
        self._gpus = gpus

    def __enter__(self):
        try:
            folder = self.enter_context(tempfile.TemporaryDirectory())
            self.cluster = cluster = self.enter_context(closing(Cluster(folder)))
            self.credentials = cluster.folder / "farm"
            if self.tls:
                self._make_credentials()
            self.chooser = cluster.start_chooser(self._settings)
            self.fleet = self.start_fleet(cluster.ports[0])
            self.client = cluster.client(timeout=LONGEST_SECONDS)
        except BaseException:
            self.close()
            raise
        return self

    def _make_credentials(self):
        folder, cluster = self.credentials, self.cluster
        cluster.run("init", folder, "--dhost", f"localhost:{cluster.ports[0]}", program="slcreds")
        for name, settings in [
            ("client", cluster.client_settings),
            ("reporter", cluster.reporter_settings),
        ]:
            settings["token"] = yaml.safe_load((folder / f"{name}.yaml").read_text())["token"]
            settings["tls_ca"] = str(folder / "ca.crt")
        self._settings.setdefault("trust_stated_names", True)
        files = {"tls_cert": "chooser.crt", "tls_key": "chooser.key", "tokens_file": "tokens.json"}
        self._settings |= {key: str(folder / name) for key, name in files.items()}

    def start_fleet(self, port):
        fleet = Fleet(port, self.hosts, self.cluster.reporter_settings, self._gpus)
        return self.enter_context(closing(fleet))

    def wire(self, user="bench"):
        """A client's connection that has said hello. Not for a rig with TLS."""
        wire = self.cluster.wire()
        wire.socket.settimeout(LONGEST_SECONDS)
        answer = wire.ask({"op": "hello", "version": 1, "role": "client", "user": user})
        assert answer["op"] == "welcome", answer
        return wire

    def count_waiters(self):
        return sum(row["state"] == "waiting" for row in self.client.holds())

    @contextmanager
    def waiters(self, requests):
        """Keep each pick in the queue, for one of 50 users, and check that none has left it."""
        with ExitStack() as stack:
            selector = stack.enter_context(selectors.DefaultSelector())
            for number, request in enumerate(requests):
                wire = stack.enter_context(closing(self.wire(f"user{number % 50}")))
                wire.send({"op": "pick", "wait": "1h"} | request)
                assert (answer := wire.receive())["op"] == "waiting", answer
                selector.register(wire.socket, selectors.EVENT_READ)
            done = threading.Event()
            reader = threading.Thread(target=_discard_frames, args=(selector, done))
            reader.start()
            stack.callback(reader.join)
            stack.callback(done.set)
            yield
            assert self.count_waiters() == len(requests)

    def await_empty_queue(self):
        eventually(lambda: not self.count_waiters())

    def start_bare_server(self):
        """Return its port and a client of it."""
        port = free_port()
        keys = [self.credentials / name for name in ("chooser.crt", "chooser.key")] * self.tls
        self.cluster.start_daemon(
            [sys.executable, "-m", "benchmarks.bare_server", port, *keys], port=port
        )
        client = BareClient(port, self.cluster.client_settings.get("tls_ca"))
        return port, self.enter_context(closing(client))


def _discard_frames(selector, done):
    while not done.wait(1):
        for key, _ in selector.select(0):
            key.fileobj.recv(65536)


def each_with_its_own_mem(count):
    """Picks that are possible, and never fit."""
    return [{"parts": [{"mem": NEVER_FREE + number * MB}]} for number in range(count)]


def chosen(names, known):
    """The names asked for, or all that are known."""
    if unknown := set(names) - set(known):
        sys.exit(f"unknown case {', '.join(unknown)}; they are {', '.join(known)}")
    return names or list(known)


def interleaved(actions, *, rounds=21, repeats=100):
    """Microseconds for each action: the median of rounds taken in turn, so all share the noise."""
    times = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            start = time.perf_counter()
            for _ in range(repeats):
                action()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: median(found[1:]) for name, found in times.items()}


def against(baseline, times):
    """Each time beside its ratio to the baseline's."""
    return {
        name: {"us": round(time, 1), "ratio": round(time / times[baseline], 2)}
        for name, time in times.items()
    }


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
