"""A real etcd on loopback, and a relay to it that a test can cut."""

import select
import socket
import threading
from base64 import b64decode, b64encode
from contextlib import suppress

import httpx
import pytest

from tests.daemons import PATIENCE, eventually, free_port

needs_etcd = pytest.mark.slow(needs="etcd")


def start_etcd(cluster, *flags, scheme="http"):
    port, peers = free_port(), f"http://127.0.0.1:{free_port()}"
    clients = f"{scheme}://127.0.0.1:{port}"
    argv = ["etcd", "--data-dir", cluster.folder / f"etcd-{port}"]
    argv += ["--initial-cluster", f"default={peers}"]
    argv += ["--listen-client-urls", clients, "--advertise-client-urls", clients]
    argv += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
    argv += ["--heartbeat-interval", "20", "--election-timeout", "200", *flags]
    cluster.start_daemon(argv, port=port)
    return port


def encoded(text):
    return b64encode(text.encode()).decode()


class Operator:
    """Starts an etcd, and makes the calls that etcdctl would. That is in another package."""

    def __init__(self, cluster, *flags):
        self.port = start_etcd(cluster, "--bcrypt-cost", "4", *flags)
        self.url = f"http://127.0.0.1:{self.port}"
        self._has_auth = False
        eventually(lambda: self.post("kv/range", key=encoded("a")).is_success)

    def post(self, method, token=None, **body):
        headers = {"Authorization": token} if token else {}
        url = f"{self.url}/v3/{method}"
        return httpx.post(
            url, json=body, headers=headers, timeout=PATIENCE, trust_env=False, verify=False
        )

    def call(self, method, **body):
        token = None
        if self._has_auth:
            token = self.post("auth/authenticate", name="root", password="root").json()["token"]
        return self.post(method, token, **body).raise_for_status().json()

    def value(self, key):
        pairs = self.call("kv/range", key=encoded(key)).get("kvs", ())
        return b64decode(pairs[0].get("value", "")) if pairs else None

    def waste(self, size):
        """Write one more revision of a key, and say whether etcd took it."""
        return self.post("kv/put", key=encoded("junk"), value=encoded("x" * size)).is_success

    def fill(self):
        eventually(lambda: not self.waste(100_000))

    def make_room(self):
        """The steps in docs/storage.md."""
        revision = self.call("maintenance/status")["header"]["revision"]
        self.call("kv/compaction", revision=revision, physical=True)
        self.call("maintenance/defragment")
        for alarm in self.call("maintenance/alarm").get("alarms", ()):
            self.call("maintenance/alarm", action="DEACTIVATE", **alarm)

    def allow(self, permission):
        prefix = {"key": encoded("/schedload/"), "range_end": encoded("/schedload0")}
        self.call("auth/role/grant", name="schedload", perm={"permType": permission, **prefix})

    def enable_auth(self, password):
        """Make the user schedload, whose role has only the prefix."""
        for name, its_password in (("root", "root"), ("schedload", password)):
            self.call("auth/user/add", name=name, password=its_password)
            self.call("auth/role/add", name=name)
            self.call("auth/user/grant", user=name, role=name)
        self.allow("READWRITE")
        self.call("auth/enable")
        self._has_auth = True


class Relay:
    """While it is cut, bytes are held up, as in a partition; they arrive late once it heals."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._flowing = threading.Event()
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._pump, args=[near], daemon=True).start()

    def _pump(self, near):
        with suppress(OSError), near, socket.create_connection(self._target) as far:
            while True:
                for source in select.select([near, far], [], [])[0]:
                    data = source.recv(65536)
                    self._flowing.wait()
                    if not data:
                        return
                    (far if source is near else near).sendall(data)

    def cut(self):
        self._flowing.clear()

    def heal(self):
        self._flowing.set()

    def close(self):
        self.heal()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
