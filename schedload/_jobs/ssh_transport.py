"""A wrapper process at the other end of two pipes: through ssh, or on this machine."""

from __future__ import annotations

import marshal
import os
import select
import signal
import sys
import threading
from _frozen_importlib_external import MAGIC_NUMBER, SourceFileLoader
from functools import cache
from queue import SimpleQueue

from schedload._jobs import ssh_failures
from schedload._jobs.child import Child
from schedload._jobs.ssh_options import route_to, ssh_argv
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError
from schedload._model.fields import parse_address
from schedload._model.text import printable

_CLOSING_SECONDS = frames.GRACE_SECONDS + 2
_STDERR_TAIL_BYTES = 4096
# ssh stays in the foreground, where it can ask for a password, but Ctrl-C is meant for the job.
_IGNORING_INTERRUPTS = ("/bin/sh", "-c", 'trap "" INT QUIT; exec "$@"', "sh")

# The modules of each program in `wrapper`, each after those that it imports.
RUNNER = ("frames", "processes", "links", "first_process", "job_io", "job", "runner")
_ERRANDS = ("frames", "processes", "links", "errands")
# Compiling takes longer than starting Python, so a host with our version is spared it.
_LOADER = f"""
import marshal, _frozen_importlib_external as importer
is_alike = importer.MAGIC_NUMBER == {MAGIC_NUMBER!r}
for name, source, code in marshal.load(sys.stdin.buffer):
    module = sys.modules[name] = type(sys)(name)
    exec(marshal.loads(code) if is_alike and code else compile(source, name, "exec"), vars(module))
module.main()
""".encode()
# Every Python 3 reads this version of marshal's format.
_MARSHAL_VERSION = 2
# Long enough to type a password, or to end a job.
_ERRAND_SECONDS = 30


class ConnectionBroken(Exception):
    def __init__(self, reason: str, is_hosts_fault: bool = True, tries: int = 1) -> None:
        super().__init__(reason)
        self.is_hosts_fault, self.tries = is_hosts_fault, tries


@cache
def _code(program: tuple[str, ...]) -> bytes:
    modules = [(str(frames.__package__), b"", b"")]
    for short_name in program:
        name = f"{frames.__package__}.{short_name}"
        path = os.path.join(os.path.dirname(frames.__file__), short_name + ".py")
        file = SourceFileLoader(name, path)
        modules.append((name, file.get_data(path), marshal.dumps(file.get_code(name))))
    return _LOADER + marshal.dumps(modules, _MARSHAL_VERSION)


class WrapperConnection:
    """`login` is ssh's words, or None for this machine. One thread receives; any may send.

    Close it.
    """

    def __init__(self, login: list[str] | None, program: tuple[str, ...]) -> None:
        # One line with no ! or \ in single quotes means the same to sh, csh and fish.
        boot = f"import sys;exec(sys.stdin.buffer.read({len(_LOADER)}))"
        argv = [sys.executable, "-ISc", boot]
        if login:
            argv = [*_IGNORING_INTERRUPTS, *login, f"exec python3 -ISc '{boot}'"]
        self._process = process = Child(argv, new_session=not login)
        self._stdin, self._stdout, self._stderr = process.stdin, process.stdout, process.stderr
        self._poll = select.poll()
        self._poll.register(self._stdout, select.POLLIN)
        self._poll.register(self._stderr, select.POLLIN)
        self._incoming = bytearray()
        self._stderr_tail = b""
        self.is_greeted = False
        # A thread does the writing, so `send` never blocks and is safe in a signal handler.
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._outgoing.put(_code(program))
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        try:
            with self._stdin:
                for data in iter(self._outgoing.get, None):
                    while data:
                        data = data[self._stdin.write(data) :]
        except OSError:
            pass  # The reading side sees the connection end, and says why.
        self._process.reap()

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
                raise self._failure()
            self._incoming += data
            return
        raise ConnectionBroken("it does not answer")

    def _failure(self) -> ConnectionBroken:
        self.hang_up()
        status = self._wait()
        if not self._stderr.closed:
            os.set_blocking(self._stderr.fileno(), False)
            self._stderr_tail += self._stderr.read(frames.CHUNK) or b""
        said = self._stderr_tail.decode(errors="replace")
        return ConnectionBroken(*ssh_failures.judge(said, status))

    def await_greeting(self, seconds: int) -> None:
        while (at := self._incoming.find(frames.GREETING)) < 0:
            del self._incoming[: -len(frames.GREETING)]
            self._fill(seconds)
        del self._incoming[: at + len(frames.GREETING)]
        self._stderr_tail, self.is_greeted = b"", True

    def receive(self, seconds: int) -> tuple[int, bytes, int]:
        while not (taken := frames.take_frame(self._incoming)):
            self._fill(seconds)
        return taken

    def hang_up(self) -> None:
        """Tell the wrapper to end its jobs, and to leave."""
        self._outgoing.put(None)

    def _wait(self) -> int:
        if not self._process.has_ended.wait(_CLOSING_SECONDS):
            self._process.signal(signal.SIGKILL)
            self._process.has_ended.wait(_CLOSING_SECONDS)
        return self._process.status

    def close(self, *, has_job: bool = False) -> None:
        """An ssh that has logged in is left to end by itself: others may share its connection."""
        self.hang_up()
        self._stdout.close()
        if not self.is_greeted:
            self._process.signal(signal.SIGTERM)
        if has_job or not self.is_greeted:
            self._wait()
        self._stderr.close()


class Errands:
    """A login on a host. Close it."""

    def __init__(self, ssh: list[str], host: str, address: str | None, here: str) -> None:
        self._host = host
        route = route_to(host, address, here)
        login = ssh_argv(ssh, parse_address(route, "host"), share=True) if route else None
        self._connection = WrapperConnection(login, _ERRANDS)

    def ask(self, kind: int, body: bytes) -> bytes:
        connection = self._connection
        connection.send(frames.frame(kind, body))
        try:
            if not connection.is_greeted:
                connection.await_greeting(_ERRAND_SECONDS)
            kind, answer, _ = connection.receive(_ERRAND_SECONDS)
        except ConnectionBroken as broken:
            message = f"cannot reach {self._host}: {broken}"
            raise RefusedError(message, cause="login_failed", why=str(broken)) from None
        if kind != frames.DONE:
            why = printable(os.fsdecode(answer))
            raise RefusedError(f"on {self._host}: {why}", cause="errand_failed", why=why)
        return answer

    def close(self) -> None:
        self._connection.close()
