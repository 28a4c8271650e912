"""A program of `wrapper` at the other end of two pipes: through ssh, or on this machine."""

from __future__ import annotations

import marshal
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from binascii import b2a_base64
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from time import sleep
from typing import Any
from weakref import WeakSet

from schedload._jobs.job import packed
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.context import matching
from schedload._jobs.wrapper.processes import BOOT_START
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import parse_destination
from schedload._model.text import printable
from schedload._system.ssh.failures import Failure, judge
from schedload._system.ssh.options import has_terminal, route_to, ssh_argv

# Long enough to type a password, and for a host that is swapping to answer.
READY_SECONDS = 60
_CLOSING_SECONDS = 4
_TAIL_BYTES = 4096
# By default sshd starts to drop connections when ten are logging in at once.
_LOGINS_AT_ONCE = 8
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4
# On a terminal ssh stays in the foreground, to ask for a password, but Ctrl-C is meant for the job.
# It would set its own handlers for a shared connection, so the signals are blocked as well.
_IGNORING = ("/bin/sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh")
_BLOCKED = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
# The modules of each program, each after those that it imports.
_COMMON = ("frames", "processes", "waiting", "reporter_link", "job_io", "kept")
LOGIN = (
    *_COMMON,
    "context",
    "programs",
    "defaults",
    "memory",
    "logout",
    "output_dir",
    "store",
    "workplace",
    "job",
    "runner",
    "login",
)
# For a job in a copy, or beside another.
FULL_LOGIN = (*LOGIN[:-1], "trees", "copies", "other_runner", "login")
_ERRANDS = (*_COMMON, "other_runner", "log_files", "answering", "errands")
SYNC_ERRANDS = (*_COMMON[:3], "kept", "store", "trees", "copies", "answering", "sync_errands")
RELAY = ("frames", "relay")
_ANSWERS = frames.DONE, frames.UNFIT
_LOADER = """
import sys
for name, source in {}:
    module = sys.modules[name] = type(sys)(name)
    exec(compile(source, name, "exec"), vars(module))
module.main()
"""

Take = Callable[[int, bytes], object]

_logins: dict[str, threading.Semaphore] = {}
# Closing these tells another process that we have gone, so a forked child must not keep them.
own_pipes: WeakSet[Any] = WeakSet()


def _close_in_child() -> None:
    _logins.clear()
    for pipe in list(own_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_close_in_child)


class ConnectionBroken(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.failure = failure


@cache
def program_text(program: tuple[str, ...]) -> bytes:
    modules = [(str(frames.__package__), b"")]
    for name in program:
        with open(os.path.join(os.path.dirname(frames.__file__), name + ".py"), "rb") as file:
            modules.append((f"{frames.__package__}.{name}", file.read()))
    text = _LOADER.format(modules).encode()
    if "trees" not in program:  # A plain job does not need its host's Python to have zlib.
        return text
    # It would be most of what `--sync` sends.
    return b"import binascii,zlib;exec(zlib.decompress(binascii.a2b_base64(%r)))" % b2a_base64(
        zlib.compress(text)
    )


def ssh_environment(login: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """This process's, with a job's agents. A spool's jobs may each have their own."""
    return {**os.environb, **matching(dict(login), b"SSH_AUTH_SOCK KRB5CCNAME")}


class Connection:
    """`open` blocks, and so do the methods that say so. `address` is None for this machine."""

    channel: frames.Channel

    def __init__(
        self, ssh: Sequence[str], address: str | None, program: tuple[str, ...], *, share: bool
    ) -> None:
        self._ssh, self._address, self._code, self._share = (
            ssh,
            address,
            program_text(program),
            share,
        )
        self._process: subprocess.Popen[bytes] | None = None
        self.stderr = -1
        self._said = b""
        self._is_called_off = False

    def open(self, local_environment: Mapping[bytes, bytes] | None = None) -> None:
        """Return once the program has answered. Raises ConnectionBroken, and is then closed."""
        if self._address and not shutil.which(self._ssh[0]):
            raise UsageError(
                f"there is no program {self._ssh[0]}; name your ssh with --ssh", cause="ssh_missing"
            )
        turn = _logins.setdefault(self._address or "", threading.Semaphore(_LOGINS_AT_ONCE))
        pause, tries = _FIRST_PAUSE_SECONDS, 0
        while True:
            try:
                with turn:
                    self._start(local_environment)
                    return self._await_greeting()
            except ConnectionBroken as broken:
                tries += 1
                if tries >= broken.failure.tries or self._is_called_off:
                    raise
            # At random, so that those that sshd dropped together do not return together.
            sleep(pause * (1 + os.urandom(1)[0]) / 256)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _start(self, environment: Mapping[bytes, bytes] | None) -> None:
        # One line with no ! or \ in single quotes means the same to sh, csh and fish.
        # With a buffer of one byte, it reads nothing past the code.
        stdin = "io.BufferedReader(io.FileIO(0,closefd=False),1)"
        boot = f"{BOOT_START.decode()}{stdin}.read({len(self._code)}))"
        argv, is_in_front = [sys.executable, "-ISc", boot], False
        if self._address:
            argv = ssh_argv(self._ssh, self._address, share=self._share)
            argv.append(f"exec python3 -ISc '{boot}'")
            environment, is_in_front = ssh_environment(environment or {}), has_terminal()
        pipe = subprocess.PIPE
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED if is_in_front else ())
        try:
            self._process = process = subprocess.Popen(
                [*_IGNORING, *argv] if is_in_front else argv,
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env=environment,
                start_new_session=not is_in_front,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert process.stdin and process.stdout and process.stderr
        own_pipes.update((process.stdin, process.stdout))
        self.stderr, self._said = process.stderr.fileno(), b""
        os.set_blocking(self.stderr, False)
        self.channel = frames.Channel(process.stdout.fileno(), process.stdin.fileno())
        self.channel.outgoing += self._code
        if self._is_called_off:
            process.terminate()

    def _await_greeting(self) -> None:
        incoming = self.channel.incoming
        while (at := incoming.find(frames.GREETING)) < 0:
            del incoming[:-_TAIL_BYTES]
            self.exchange(READY_SECONDS, bytes(incoming))
        del incoming[: at + len(frames.GREETING)]
        self._said = b""

    def read_stderr(self) -> bool:
        """Say whether it is still open."""
        try:
            said = os.read(self.stderr, frames.CHUNK)
        except BlockingIOError:
            return True
        self._said = (self._said + said)[-_TAIL_BYTES:]
        return bool(said)

    def exchange(self, seconds: float, printed: bytes = b"") -> None:
        """Block until more has been read. `printed` may say why a login failed."""
        channel, size, has_stderr = self.channel, len(self.channel.incoming), True
        # Count polls instead of reading a clock, so that time spent stopped causes no time-out.
        while seconds > 0 and channel.is_open and len(channel.incoming) == size:
            channel.write()
            poll = select.poll()
            poll.register(channel.source, select.POLLIN)
            if has_stderr:
                poll.register(self.stderr, select.POLLIN)
            if channel.outgoing:
                poll.register(channel.sink, select.POLLOUT)
            if not poll.poll(1000):
                seconds -= 1
            has_stderr = has_stderr and self.read_stderr()
            channel.read()
        if len(channel.incoming) == size:
            raise ConnectionBroken(self.why_broken(printed))

    def why_broken(self, printed: bytes = b"") -> Failure:
        """Close a connection that has ended or gone silent. This blocks."""
        assert self._process
        is_silent = self.channel.is_open
        if is_silent:
            self._process.terminate()
        self.close()
        if is_silent:
            return Failure("it does not answer", True, 1)
        status = self._process.returncode
        if status < 0:
            return Failure(f"ssh was ended by signal {-status}", False, 1)
        return judge((printed + b"\n" + self._said).decode(errors="replace"), status)

    def call_off(self) -> None:
        """From another thread: make `open` give up."""
        self._is_called_off = True
        if process := self._process:
            process.terminate()

    def hang_up(self) -> None:
        """Have the program end its jobs and leave."""
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.close()
        self._process.stdout.close()

    def close(self) -> None:
        """Hang up, and block until ssh has ended."""
        if (process := self._process) and process.stderr and not process.stderr.closed:
            self.hang_up()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_CLOSING_SECONDS)
            process.kill()
            process.wait()
            self.read_stderr()
            process.stderr.close()


class Errands:
    """A login on a host, for things other than running a job. It blocks. Close it."""

    def __init__(
        self,
        ssh: Sequence[str],
        host: str,
        address: str | None,
        here: str,
        *,
        share: bool = True,
        environment: Mapping[bytes, bytes] | None = None,
        program: tuple[str, ...] = _ERRANDS,
    ) -> None:
        self._environment = environment
        route = route_to(host, address, here)
        route = route and parse_destination(route, "host")
        self._host, self._is_open = host, False
        self._connection = Connection(ssh, route, program, share=share)

    def call(self, kind: int, *asked: object, seconds: float = 0, take: Take | None = None) -> Any:
        """For an errand whose answer is marshalled."""
        return marshal.loads(self.ask(kind, asked, seconds, take))

    def ask(self, kind: int, asked: object, seconds: float = 0, take: Take | None = None) -> bytes:
        """`seconds` is how long the errand itself may take. `take` gets the frames before DONE."""
        connection = self._connection
        try:
            if not self._is_open:
                connection.open(self._environment)
                self._is_open = True
            connection.channel.send(kind, packed(asked))
            while not (answer := connection.channel.take()) or answer[0] not in _ANSWERS:
                if answer and take:
                    take(*answer[:2])
                else:
                    connection.exchange(READY_SECONDS + seconds)
        except (ConnectionBroken, UsageError) as broken:
            message = f"cannot reach {self._host}: {broken}"
            cause = broken.cause if isinstance(broken, UsageError) else "login_failed"
            raise RefusedError(message, cause=cause, why=str(broken)) from None
        if answer[0] != frames.DONE:
            why = printable(os.fsdecode(answer[1]))
            raise RefusedError(f"on {self._host}: {why}", cause="errand_failed", why=why)
        return answer[1]

    def close(self) -> None:
        self._connection.close()
