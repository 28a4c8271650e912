"""A stand-in chooser on loopback, and real slreportd processes to talk to it."""

import itertools
import socket
import time

from schedload._wire import REVISION, Decoder, encode
from tests.agent.waiting import PATIENCE
from tests.daemons import BIN

WELCOME = {"op": "welcome", "version": 1, "revision": REVISION}


class Peer:
    """One reporter's connection, and the host as its frames have described it so far."""

    def __init__(self, connection):
        self.connection = connection
        self._decoder = Decoder()
        self._ids = itertools.count(1)
        self.const, self.stored, self.dynamic = {}, {}, {}
        self.jobs, self.processes, self.ended = {}, [], {}
        self.hello = self.receive()

    def send(self, **message):
        self.connection.sendall(encode(message))

    def receive(self):
        data = b""
        while (message := self._decoder.next_message(data)) is None:
            if not (data := self.connection.recv(65536)):
                raise EOFError
        for name in ("const", "stored", "dynamic"):
            merged = getattr(self, name) | message.get(name, {})
            setattr(self, name, {key: value for key, value in merged.items() if value is not None})
        self.jobs = message.get("jobs", self.jobs)
        self.processes = message.get("processes", self.processes)
        self.ended |= message.get("ended", {})
        if message.get("ping"):
            self.send(op="pong")
        return message

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, (self.dynamic, self.jobs, self.processes)
            self.receive()

    def ask(self, op, **keys):
        request_id = next(self._ids)
        self.send(op=op, id=request_id, **keys)
        deadline = time.monotonic() + PATIENCE
        while (message := self.receive()).get("id") != request_id:
            assert time.monotonic() < deadline, f"{op} was never answered"
        return message

    def do(self, op, **keys):
        answer = self.ask(op, **keys)
        assert answer["op"] == "done", answer
        return answer

    def row(self, pid):
        return next((row for row in self.processes if row["pid"] == pid), None)


class StandInChooser:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(PATIENCE)
        self._connections = []
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def accept(self, *, welcome=True, tls=None):
        connection, _ = self._listener.accept()
        connection.settimeout(PATIENCE)
        if tls:
            connection = tls.wrap_socket(connection, server_side=True)
        self._connections.append(connection)
        peer = Peer(connection)
        if welcome:
            peer.send(**WELCOME)
        return peer

    def close(self):
        for connection in (self._listener, *self._connections):
            connection.close()


class Slreportd:
    """A process, with its log."""

    def __init__(self, launcher, arguments, log_path, **options):
        self._log_path = log_path
        with open(log_path, "wb") as log:
            argv = [BIN / "slreportd", *map(str, arguments)]
            self._process = launcher.Popen(argv, stdout=log, stderr=log, **options)

    def __getattr__(self, name):
        return getattr(self._process, name)

    @property
    def log(self):
        return self._log_path.read_text()

    def stop(self):
        self.terminate()
        return self.wait(PATIENCE)
