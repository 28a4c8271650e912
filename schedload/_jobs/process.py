"""`Hold.popen`: a job that runs while its caller goes on."""

from __future__ import annotations

import io
import os
import signal
import subprocess
import threading
from collections import deque
from concurrent import futures
from contextlib import closing, suppress
from subprocess import PIPE
from typing import IO, TYPE_CHECKING, Any, Self

from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold
from schedload._jobs.child import own_pipes
from schedload._jobs.command import Command
from schedload._jobs.library import ready_on_hold
from schedload._jobs.signals import ENDING
from schedload._jobs.streams import reader, writer
from schedload._model.errors import Error, UsageError
from schedload._system.threads import in_thread

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv
    from schedload._jobs.copies import Copies


# A job's status comes behind all its output, of which ssh may have several megabytes on the way.
# So once the job has been told to end, that much is kept for a caller who is no longer reading.
_BUFFER, _BUFFER_WHEN_ENDING = 1 << 16, 1 << 26
_ONLY_FOR_RUN = ("input", "capture_output", "timeout", "check")


class _Outlet:
    """A sink that leads to a pipe, through a buffer and a thread."""

    def __init__(self) -> None:
        readable, writable = os.pipe()
        self.pipe, self._file = io.FileIO(readable), io.FileIO(writable, "w")
        own_pipes.add(self._file)
        self._chunks: deque[bytes] = deque()
        self._size, self._limit = 0, _BUFFER
        self._changed = threading.Condition()
        self._has_ended = False
        threading.Thread(target=self._write, daemon=True).start()

    def __call__(self, data: bytes) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._size < self._limit or self._has_ended)
            if self._has_ended:
                raise BrokenPipeError
            self._chunks.append(data)
            self._size += len(data)
            self._changed.notify_all()

    def widen(self) -> None:
        with self._changed:
            self._limit = _BUFFER_WHEN_ENDING
            self._changed.notify_all()

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _take(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: self._chunks or self._has_ended)
            if not self._chunks:
                return None
            self._size -= len(self._chunks[0])
            self._changed.notify_all()
            return self._chunks.popleft()

    def _write(self) -> None:
        with self._file, suppress(BrokenPipeError):
            for data in iter(self._take, None):
                writer(self._file)(data)
        self.end()


class Started:
    """A running job and the caller's ends of its pipes. A thread relays it to its end."""

    def __init__(self, command: Command, copies: Copies, options: dict[str, Any]) -> None:
        self.command, self.copies, streams = command, copies, command.streams
        self.bufsize: int = options.get("bufsize", -1)
        self.pipes: dict[str, io.FileIO] = {}
        self._outlets: list[_Outlet] = []
        self._input: io.FileIO | None = None
        if options.get("stdin") == PIPE:
            readable, writable = os.pipe()
            self._input, self.pipes["stdin"] = io.FileIO(readable), io.FileIO(writable, "w")
            streams.stdin = reader(self._input)
        for name in ("stdout", "stderr"):
            if options.get(name) == PIPE:
                self._outlets.append(outlet := _Outlet())
                self.pipes[name] = outlet.pipe
                setattr(streams, name, outlet)
        if options.get("stderr") == subprocess.STDOUT:
            streams.stderr = streams.stdout
        copies.on_stop, copies.thread = self.expect_end, None
        copies.go()
        self.returncode = in_thread(self._relay)

    def expect_end(self) -> None:
        for outlet in self._outlets:
            outlet.widen()

    def _relay(self) -> int:
        try:
            with closing(self.command), self.copies:
                (ending,) = self.copies.relay([self.command.streams])
        finally:
            for outlet in self._outlets:
                outlet.end()
            if self._input:
                self._input.close()
        if isinstance(ending, Error):
            raise ending
        return ending.returncode


async def start(api: ChooserApi, hold: OwnedHold, argv: Argv, **options: Any) -> Started:
    for name in options.keys() & _ONLY_FOR_RUN:
        raise UsageError(f"{name} is for run; with popen, use communicate or wait")
    own = {name: value for name, value in options.items() if name not in ("rank", "bufsize")}
    command = Command(api, argv, **own)
    try:
        copies = await ready_on_hold(api, hold, command.job, options.get("rank"))
    except BaseException:
        command.close()
        raise
    return Started(command, copies, options)


class BaseProcess:
    """What `Process` and `AsyncProcess` share: all that does not wait."""

    def __init__(self, started: Started) -> None:
        self._started = started
        self.args = started.command.argv
        self.hostname = started.copies.processes[0].host
        self.job_id = started.command.job.id
        # On its host.
        self.pid = started.copies.processes[0].start["session"]

    @property
    def returncode(self) -> int | None:
        """None while it runs. RefusedError means that the link to its host was lost."""
        returncode = self._started.returncode
        return returncode.result() if returncode.done() else None

    def poll(self) -> int | None:
        return self.returncode

    def send_signal(self, number: int) -> None:
        """To the job's process group."""
        if number in (*ENDING, signal.SIGKILL):
            self._started.expect_end()
        self._started.copies.signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


def _read_all(pipe: IO[Any] | None) -> Any:
    if pipe is None or pipe.closed:
        return None
    with pipe:
        return pipe.read()


def _write_all(pipe: IO[Any] | None, data: bytes) -> None:
    if pipe and not pipe.closed:
        with suppress(BrokenPipeError), pipe:
            pipe.flush()
            writer(pipe)(data)


class Process(BaseProcess):
    """Like `subprocess.Popen`, with `hostname` and `job_id`.

    A `with` block closes the pipes and waits for the job, or ends the job if the block has raised.
    """

    def __init__(self, started: Started) -> None:
        super().__init__(started)
        self.stdin, self.stdout, self.stderr = map(self._open, ("stdin", "stdout", "stderr"))
        self._transfers: list[futures.Future[Any]] = []

    def _open(self, name: str) -> IO[Any] | None:
        command, bufsize = self._started.command, self._started.bufsize
        if (raw := self._started.pipes.get(name)) is None:
            return None
        file: Any = raw
        if bufsize:
            kind = io.BufferedWriter if raw.writable() else io.BufferedReader
            file = kind(raw, bufsize if bufsize > 1 else io.DEFAULT_BUFFER_SIZE)
        if command.is_text:
            file = io.TextIOWrapper(
                file, command.encoding, command.errors, None, bufsize == 1, write_through=True
            )
        return file  # type: ignore[no-any-return]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, raised: object = None, *details: object) -> None:
        if raised:
            self._started.copies.stop()
        if not self._transfers:  # Those close their own pipes.
            for pipe in filter(None, (self.stdout, self.stderr, self.stdin)):
                with suppress(BrokenPipeError):
                    pipe.close()
        if not raised:
            self.wait()

    def _await(self, what: list[futures.Future[Any]], timeout: float | None) -> None:
        if futures.wait(what, timeout).not_done:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)

    def wait(self, timeout: float | None = None) -> int:
        """Its status. If `timeout` passes first, raise TimeoutExpired and leave it running."""
        self._await([self._started.returncode], timeout)
        return self._started.returncode.result()

    def communicate(
        self, input: str | bytes | None = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """Send `input`, and return stdout and stderr once the job has ended. Like `wait`."""
        if not self._transfers:
            command = self._started.command
            self._transfers = [
                in_thread(_write_all, self.stdin, command.encode(input or b"")),
                in_thread(_read_all, self.stdout),
                in_thread(_read_all, self.stderr),
            ]
        self._await([*self._transfers, self._started.returncode], timeout)
        _, stdout, stderr = (transfer.result() for transfer in self._transfers)
        self.wait()
        return stdout, stderr
