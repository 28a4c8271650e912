"""A wrapper process at the other end of two pipes: through ssh, or on this machine."""

from __future__ import annotations

import os
import select
import subprocess
import sys
import threading
from functools import cache
from queue import SimpleQueue
from time import monotonic

from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError
from schedload._model.fields import parse_address
from schedload._model.text import printable

_CLOSING_SECONDS = frames.GRACE_SECONDS + 2
_IDLE_SECONDS = 10
_STDERR_TAIL_BYTES = 4096
# ssh stays in the foreground, where it can ask for a password, but Ctrl-C is meant for the job.
_IGNORING_INTERRUPTS = ("/bin/sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh")


# The modules of each program in `wrapper`, each after those that it imports.
RUNNER = ("frames", "processes", "links", "job_io", "runner")
_ERRANDS = ("frames", "processes", "links", "errands")
_LOADER = """
for name, source in {!r}:
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""
# Long enough to type a password, or to end a job.
_ERRAND_SECONDS = 30


class ConnectionBroken(Exception):
    pass


@cache
def _source(program: tuple[str, ...]) -> bytes:
    modules = [(str(frames.__package__), b"")]
    for name in program:
        with open(os.path.join(os.path.dirname(frames.__file__), name + ".py"), "rb") as file:
            modules.append((f"{frames.__package__}.{name}", file.read()))
    return _LOADER.format(modules).encode()


def route_to(host: str, address: str | None, here: str) -> str | None:
    """What ssh should be given, or None for this machine."""
    return address or (None if host.lower() == here.lower() else host)


class WrapperConnection:
    """An `address` of None is this machine. One thread receives; any may send. Close it."""

    def __init__(self, ssh: list[str], address: str | None, program: tuple[str, ...]) -> None:
        source = _source(program)
        # One line with no ! or \ in single quotes means the same to sh, csh and fish.
        boot = f"import sys;exec(sys.stdin.buffer.read({len(source)}))"
        argv = [sys.executable, "-ISc", boot]
        if address:
            argv = [*_IGNORING_INTERRUPTS, *ssh, address, f"exec python3 -ISc '{boot}'"]
        pipe = subprocess.PIPE
        self._process = process = subprocess.Popen(
            argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=not address
        )
        assert process.stdin and process.stdout and process.stderr
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._poll = select.poll()
        self._poll.register(self._stdout, select.POLLIN)
        self._poll.register(self._stderr, select.POLLIN)
        self._incoming = bytearray()
        self._stderr_tail = b""
        # A thread does the writing, so `send` never blocks and is safe in a signal handler.
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._outgoing.put(source)
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        try:
            with self._stdin:
                for data in iter(self._outgoing.get, None):
                    while data:
                        data = data[self._stdin.write(data) :]
        except OSError:
            pass  # The reading side sees the connection end, and says why.

    def send(self, data: bytes) -> None:
        self._outgoing.put(data)

    def _fill(self, seconds: int) -> None:
        # Count polls instead of reading a clock, so that time spent stopped causes no time-out.
        while seconds:
            events = dict(self._poll.poll(1000))
            seconds -= not events
            try:
                if self._stderr.fileno() in events:
                    said = self._stderr.read(frames.CHUNK)
                    self._stderr_tail = (self._stderr_tail + said)[-_STDERR_TAIL_BYTES:]
                    if not said:
                        self._poll.unregister(self._stderr)
                if self._stdout.fileno() not in events:
                    continue
                data = self._stdout.read(4 * frames.CHUNK)
            except ValueError:
                raise ConnectionBroken("it was closed") from None
            if not data:
                raise ConnectionBroken(self._failure_reason())
            self._incoming += data
            return
        raise ConnectionBroken("it does not answer")

    def _failure_reason(self) -> str:
        self.hang_up()
        status = self._wait()
        if not self._stderr.closed:
            os.set_blocking(self._stderr.fileno(), False)
            self._stderr_tail += self._stderr.read(frames.CHUNK) or b""
        lines = self._stderr_tail.decode(errors="replace").strip().splitlines()
        return printable("; ".join(lines[-2:])) or f"it ended with status {status}"

    def await_greeting(self, seconds: int) -> None:
        while (at := self._incoming.find(frames.GREETING)) < 0:
            del self._incoming[: -len(frames.GREETING)]
            self._fill(seconds)
        del self._incoming[: at + len(frames.GREETING)]
        self._stderr_tail = b""

    def receive(self, seconds: int) -> tuple[int, bytes]:
        while not (taken := frames.take_frame(self._incoming)):
            self._fill(seconds)
        return taken

    def hang_up(self) -> None:
        """Tell the wrapper to end its job, if it has one, and to leave."""
        self._outgoing.put(None)

    def _wait(self) -> int:
        try:
            return self._process.wait(_CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def close(self, *, has_job: bool = False) -> None:
        self.hang_up()
        if not has_job:  # There is nothing to wait for.
            self._process.terminate()
        self._stdout.close()
        self._wait()
        self._stderr.close()


class Errands:
    """A login on a job's host. Close it."""

    def __init__(self, ssh: list[str], host: str, address: str | None, here: str) -> None:
        self._host = host
        route = route_to(host, address, here)
        self._connection = WrapperConnection(ssh, route and parse_address(route, "host"), _ERRANDS)
        self._is_greeted = False

    def ask(self, kind: int, body: bytes) -> bytes:
        connection = self._connection
        connection.send(frames.frame(kind, body))
        try:
            if not self._is_greeted:
                connection.await_greeting(_ERRAND_SECONDS)
                self._is_greeted = True
            kind, answer = connection.receive(_ERRAND_SECONDS)
        except ConnectionBroken as broken:
            raise RefusedError(f"cannot reach {self._host}: {broken}") from None
        if kind != frames.DONE:
            raise RefusedError(f"on {self._host}: {printable(os.fsdecode(answer))}")
        return answer

    def close(self) -> None:
        self._connection.close()


class IdleConnections:
    """Connections whose jobs have ended, kept for reuse: logging in takes longer than some jobs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: dict[WrapperConnection, tuple[str, float]] = {}

    def keep(self, host: str, connection: WrapperConnection) -> None:
        with self._lock:
            self._kept[connection] = host, monotonic()

    def take(self, host: str) -> WrapperConnection | None:
        with self._lock:
            for connection, (its_host, _) in reversed(self._kept.items()):
                if its_host == host:
                    del self._kept[connection]
                    return connection
        return None

    def close_stale(self, seconds: float = _IDLE_SECONDS) -> None:
        with self._lock:
            stale = [one for one, (_, at) in self._kept.items() if monotonic() - at >= seconds]
            for connection in stale:
                del self._kept[connection]
        for connection in stale:
            connection.close()

    def close(self) -> None:
        self.close_stale(0)
