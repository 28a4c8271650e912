"""Running commands on many hosts by ssh, a bounded number at a time."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import BinaryIO, Literal, NamedTuple

import trio

from schedload._model.errors import Error, UsageError, first_in

SSH_FAILED = 255
# Output with no line ends is passed on in pieces of about this size, not kept.
_LONGEST_LINE = 1024**2
_CHUNK = 64 * 1024


@dataclass
class Result:
    # The status of the last command that failed.
    status: int = 0
    progress: Literal["not started", "interrupted", "finished"] = "not started"
    # Kept only for a summary.
    output: bytearray = field(default_factory=bytearray)

    @property
    def failure(self) -> str:
        """Empty for a success."""
        if self.progress != "finished":
            return self.progress
        if self.status == SSH_FAILED:
            return "ssh failed"
        if self.status < 0:
            return f"signal {-self.status}"
        return f"exit {self.status}" if self.status else ""


class Target(NamedTuple):
    hostname: str
    # Each is a whole ssh command line. They run in order.
    commands: Iterable[list[str]]
    result: Result


class Spool:
    """Gives all of our stdin to each command. It reads only as far as some command has asked.

    If its file fills, the commands that have joined get the rest in step, and no more may join.
    """

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            raise Error(f"cannot keep the input: {error.strerror}") from None
        self.problem = ""
        self._lock = trio.Lock()
        self._has_ended = False
        # The bytes that have been read, and how many of them are in the file.
        self._size = self._kept = 0
        self._last_chunk = b""
        # By command, how much it has taken.
        self._offsets: dict[object, int] = {}
        self._moved = trio.Event()

    def close(self) -> None:
        self._file.close()

    def _keep(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            self._kept = self._size
        except OSError as error:
            self.problem = f"cannot keep the input in {tempfile.gettempdir()}: {error.strerror}"

    async def _read_more(self) -> None:
        while self.problem and min(self._offsets.values()) < self._size:
            self._moved = trio.Event()
            await self._moved.wait()
        with suppress(PermissionError):  # epoll refuses a regular file, which is always ready.
            await trio.lowlevel.wait_readable(0)
        self._last_chunk = data = os.read(0, _CHUNK)
        self._size += len(data)
        self._has_ended = not data
        if not self.problem:
            self._keep(data)

    async def _read(self, offset: int) -> bytes:
        if offset == self._size:
            async with self._lock:
                if offset == self._size and not self._has_ended:
                    await self._read_more()
        if offset < self._kept:
            return os.pread(self._file.fileno(), min(_CHUNK, self._kept - offset), offset)
        return self._last_chunk

    def join(self) -> Callable[[trio.abc.SendStream], Awaitable[None]]:
        """Call it before a command starts, and then run the result on that command's stdin."""

        async def feed(pipe: trio.abc.SendStream) -> None:
            try:
                async with pipe:
                    while data := await self._read(self._offsets[feed]):
                        self._offsets[feed] += len(data)
                        self._moved.set()
                        await pipe.send_all(data)
            except trio.BrokenResourceError:
                pass
            finally:
                del self._offsets[feed]
                self._moved.set()

        self._offsets[feed] = 0
        return feed


async def _pass_on(stream: trio.abc.ReceiveStream, sink: BinaryIO, prefix: bytes) -> None:
    """Only whole lines are written, so that those of different hosts never mix."""

    def write(lines: list[bytes]) -> None:
        sink.write(b"".join(prefix + line + b"\n" for line in lines))
        sink.flush()

    rest = b""
    async with stream:
        async for chunk in stream:
            *lines, rest = (rest + chunk).split(b"\n")
            if len(rest) > _LONGEST_LINE:
                lines, rest = [*lines, rest], b""
            write(lines)
    if rest:
        write([rest])


async def _keep(stream: trio.abc.ReceiveStream, output: bytearray) -> None:
    async with stream:
        async for chunk in stream:
            output += chunk


@dataclass
class FanOut:
    at_once: int
    prefix: bool
    collect: bool
    # A spool, or what `subprocess` takes: DEVNULL, or None for our own.
    stdin: Spool | int | None
    _stopped_by: signal.Signals | None = None

    @property
    def problem(self) -> str:
        """Why no more commands can start, if that is so."""
        return self.stdin.problem if isinstance(self.stdin, Spool) else ""

    def run(self, targets: list[Target]) -> signal.Signals | None:
        """Fill in the results. Returns the signal that cut the run short, if one did."""
        sys.stdout.flush()
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            # Without a summary, a signal must also interrupt a write to a full stdout.
            trio.run(
                self._run_all, targets, restrict_keyboard_interrupt_to_checkpoints=self.collect
            )
        except (BaseExceptionGroup, KeyboardInterrupt) as group:
            error = first_in(group)
            if isinstance(error, KeyboardInterrupt):
                return signal.SIGINT
            raise error from None
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
            if isinstance(self.stdin, Spool):
                self.stdin.close()
        return self._stopped_by

    async def _run_all(self, targets: list[Target]) -> None:
        waiting, token = iter(targets), trio.lowlevel.current_trio_token()

        async def work() -> None:
            for hostname, commands, result in waiting:
                for argv in commands:
                    if self.problem:
                        return
                    result.progress = "interrupted"
                    result.status = await self._run_one(hostname, argv, result) or result.status
                result.progress = "finished"

        def terminate(*_: object) -> None:
            self._stopped_by = signal.SIGTERM
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(nursery.cancel_scope.cancel)

        async with trio.open_nursery() as nursery:
            if self.collect:
                signal.signal(signal.SIGTERM, terminate)
            for _ in range(min(self.at_once, len(targets))):
                nursery.start_soon(work)

    async def _run_one(self, hostname: str, argv: list[str], result: Result) -> int:
        is_piped = self.prefix or self.collect or self.at_once > 1
        output = subprocess.PIPE if is_piped else None
        feed = self.stdin.join() if isinstance(self.stdin, Spool) else None
        start = partial(
            trio.run_process,
            argv,
            check=False,
            stdin=subprocess.PIPE if isinstance(self.stdin, Spool) else self.stdin,
            stdout=output,
            stderr=subprocess.STDOUT if self.collect else output,
        )
        prefix = f"{hostname}: ".encode() if self.prefix else b""
        async with trio.open_nursery() as feeding:
            async with trio.open_nursery() as nursery:
                try:
                    process: trio.Process = await nursery.start(start)
                except OSError as error:
                    raise UsageError(f"cannot run {argv[0]}: {error.strerror}; see --ssh") from None
                if process.stdin and feed:
                    feeding.start_soon(feed, process.stdin)
                for stream, sink in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
                    if stream and self.collect:
                        nursery.start_soon(_keep, stream, result.output)
                    elif stream:
                        nursery.start_soon(_pass_on, stream, sink.buffer, prefix)
            # The command has ended, but our stdin may stay open.
            feeding.cancel_scope.cancel()
        return await process.wait()


def print_summary(targets: list[Target]) -> None:
    """Each distinct output once, the commonest first, so that the odd ones end up in view."""
    groups: dict[tuple[bool, bytes, str], list[str]] = defaultdict(list)
    for hostname, _, result in targets:
        output = bytes(result.output).removesuffix(b"\n") + b"\n" if result.output else b""
        groups[result.progress != "finished", output, result.failure].append(hostname)
    # Unfinished hosts come last.
    ordered = sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1])))
    for (_, output, failure), hostnames in ordered:
        reason = f" ({failure})" if failure else ""
        sys.stdout.buffer.write(f"== {','.join(hostnames)}{reason}\n".encode() + output)
    sys.stdout.buffer.flush()
