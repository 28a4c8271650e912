"""`AsyncHold.popen`: a job's pipes and its end, under trio or asyncio."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import Any, Self

import anyio

from schedload._client.awaiting import result_of
from schedload._jobs.wrapper.frames import CHUNK
from schedload._library.jobs.command import Command
from schedload._library.jobs.process import BaseProcess, Piped
from schedload._system.threads import in_thread


class AsyncPipe:
    """Text or bytes, as the job was started. `async for` gives lines. Cancelling loses nothing."""

    def __init__(self, file: io.FileIO, command: Command) -> None:
        os.set_blocking(file.fileno(), False)
        self._file, self._command = file, command
        self._unread = bytearray()

    async def _fill(self) -> bytes:
        """Read some more, and return that: nothing at the end."""
        while not self._file.closed:
            await anyio.wait_readable(self._file)
            if (data := self._file.read(CHUNK)) is not None:
                self._unread += data
                return data
        return b""

    def _take(self, size: int) -> Any:
        data = self._unread[:size]
        del self._unread[:size]
        return self._command.decode(data)

    async def readline(self) -> Any:
        data: bytes | bytearray = self._unread
        while b"\n" not in data and (data := await self._fill()):
            pass
        return self._take(self._unread.find(b"\n") + 1 or len(self._unread))

    async def _read_to_end(self) -> None:
        while await self._fill():
            pass

    async def read(self) -> Any:
        """All that is left."""
        await self._read_to_end()
        return self._take(len(self._unread))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if line := await self.readline():
            return line
        raise StopAsyncIteration

    async def write(self, data: str | bytes) -> None:
        rest = memoryview(self._command.encode(data))
        while rest:
            await anyio.wait_writable(self._file)
            rest = rest[self._file.write(rest) or 0 :]

    def close(self) -> None:
        if not self._file.closed:
            anyio.notify_closing(self._file)
            self._file.close()


class AsyncProcess(BaseProcess):
    """`Hold.popen`'s result for an AsyncHold. For a time-out, use your event loop's own."""

    def __init__(self, task: Piped) -> None:
        super().__init__(task)
        pipes = {name: AsyncPipe(file, task.command) for name, file in task.pipes.items()}
        self.stdin, self.stdout, self.stderr = map(pipes.get, ("stdin", "stdout", "stderr"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, raised: object = None, *details: object) -> None:
        for pipe in filter(None, (self.stdin, self.stdout, self.stderr)):
            pipe.close()
        try:
            if not raised:
                await self.wait()
        finally:
            if not self._task.future.done():
                with anyio.CancelScope(shield=True):
                    await result_of(in_thread(self._stop))

    async def wait(self) -> int:
        """Its status. Cancelling this leaves it running."""
        return (await result_of(self._task.future)).returncode

    async def communicate(self, input: str | bytes | None = None) -> tuple[Any, Any]:
        """Send `input`, and return stdout and stderr once the job has ended."""
        outputs = self.stdout, self.stderr
        data = self._task.command.encode(input or b"")
        async with anyio.create_task_group() as group:
            for pipe in filter(None, outputs):
                group.start_soon(pipe._read_to_end)
            if self.stdin:
                with suppress(BrokenPipeError):
                    await self.stdin.write(data)
                self.stdin.close()
        await self.wait()
        stdout, stderr = [pipe and await pipe.read() for pipe in outputs]
        for pipe in filter(None, outputs):
            pipe.close()
        return stdout, stderr
