"""`Hold.popen`: a job that runs while its caller goes on."""

from __future__ import annotations

import io
import os
import signal
import subprocess
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from functools import partial
from subprocess import PIPE
from typing import IO, TYPE_CHECKING, Any, Self

from schedload._client.owned_hold import OwnedHold
from schedload._jobs.attempt import Attempt
from schedload._jobs.connection import own_pipes
from schedload._jobs.streams import reader, writer
from schedload._jobs.wrapper import frames
from schedload._library.jobs.calls import follow, made, slot_to_run_in
from schedload._library.jobs.command import Command
from schedload._library.jobs.submitted import Submission, Submitted
from schedload._model.errors import UsageError
from schedload._model.units import as_seconds
from schedload._system.threads import in_thread

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv

_ONLY_FOR_RUN = ("input", "capture_output", "timeout", "signal", "check")


class Piped(Submission):
    """A job with pipes to its caller. As a local process would, it ends though they are unread."""

    def __init__(self, command: Command, options: dict[str, Any]) -> None:
        command.job = command.job._replace(is_awaited=True)
        super().__init__(command, {})
        self.bufsize: int = options.get("bufsize", -1)
        # Its command's PID, once that has started.
        self.pid: futures.Future[int] = futures.Future()
        self.future.add_done_callback(self._note_no_start)
        # The caller's ends of the pipes, and ours.
        self.pipes: dict[str, io.FileIO] = {}
        self._ours: list[io.FileIO] = []
        streams = command.streams
        if options.get("stdin") == PIPE:
            streams.stdin = reader(self._pipe("stdin"))
        for name, kind in (("stdout", frames.STDOUT), ("stderr", frames.STDERR)):
            if options.get(name) == PIPE:
                streams.sinks[kind], streams.may_block = writer(self._pipe(name)), True
        if options.get("stderr") == subprocess.STDOUT:
            streams.sinks[frames.STDERR] = streams.sinks[frames.STDOUT]

    def _pipe(self, name: str) -> io.FileIO:
        readable, writable = os.pipe()
        ends = io.FileIO(readable), io.FileIO(writable, "w")
        ours, self.pipes[name] = ends if name == "stdin" else ends[::-1]
        own_pipes.add(ours)
        self._ours.append(ours)
        return ours

    def _note_no_start(self, _: object) -> None:
        if not self.future.cancelled() and not self.pid.done():
            self.pid.set_exception(self.future.exception())

    def started(self, attempt: Attempt) -> None:
        self.pid.set_result(attempt.copies[0].pid)

    def done(self, attempt: Attempt) -> None:
        if self.pipes.keys() - {"stdin"}:
            self.settle(attempt)
        else:
            super().done(attempt)

    def close(self) -> None:
        files: Sequence[io.FileIO | Command] = [*self._ours, self.command]
        self.command.streams.close(lambda: [file.close() for file in files])


async def start(jobs: Submitted, hold: OwnedHold, argv: Argv, **options: Any) -> Piped:
    for name in options.keys() & _ONLY_FOR_RUN:
        raise UsageError(f"{name} is for run; with popen, use communicate or wait")
    slot = await slot_to_run_in(jobs.api, hold, options.get("rank"))
    own = {name: value for name, value in options.items() if name not in ("rank", "bufsize")}
    task = Piped(await made(partial(Command, jobs.api, argv, **own), own), options)
    task.given_hold = slot
    await follow(jobs, task, task.pid)
    return task


class BaseProcess:
    """What `Process` and `AsyncProcess` share: all that does not wait."""

    def __init__(self, task: Piped) -> None:
        self._task = task
        self.args = task.command.argv
        self.hostname, self.job_id = task.future.hostname or "", task.future.job_id
        # On its host.
        self.pid = task.pid.result()

    @property
    def returncode(self) -> int | None:
        """None while it runs. RefusedError means that the link to its host was lost."""
        return self._task.future.result().returncode if self._task.future.done() else None

    def poll(self) -> int | None:
        return self.returncode

    def send_signal(self, number: int) -> None:
        """To the job's process group."""
        dispatcher = self._task.dispatcher
        dispatcher.loop.post(partial(dispatcher.signal, self._task, signal.Signals(number)))

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def _stop(self) -> None:
        self._task.dispatcher.stop_and_wait(self._task)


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

    def __init__(self, task: Piped) -> None:
        super().__init__(task)
        self.stdin, self.stdout, self.stderr = map(self._open, ("stdin", "stdout", "stderr"))
        self._transfers: list[futures.Future[Any]] = []

    def _open(self, name: str) -> IO[Any] | None:
        command, bufsize = self._task.command, self._task.bufsize
        if (raw := self._task.pipes.get(name)) is None:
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
            self._stop()
        if not self._transfers:  # Those close their own pipes.
            for pipe in filter(None, (self.stdout, self.stderr, self.stdin)):
                with suppress(BrokenPipeError):
                    pipe.close()
        if not raised:
            self.wait()

    def _await(self, what: list[futures.Future[Any]], timeout: float | timedelta | None) -> None:
        seconds = as_seconds(timeout)
        if futures.wait(what, seconds).not_done:
            raise subprocess.TimeoutExpired(self.args, seconds or 0)

    def wait(self, timeout: float | timedelta | None = None) -> int:
        """Its status. If `timeout` passes first, raise TimeoutExpired and leave it running."""
        self._await([self._task.future], timeout)
        return self._task.future.result().returncode

    def communicate(
        self, input: str | bytes | None = None, timeout: float | timedelta | None = None
    ) -> tuple[Any, Any]:
        """Send `input`, and return stdout and stderr once the job has ended. Like `wait`."""
        if not self._transfers:
            command = self._task.command
            self._transfers = [
                in_thread(_write_all, self.stdin, command.encode(input or b"")),
                in_thread(_read_all, self.stdout),
                in_thread(_read_all, self.stderr),
            ]
        self._await([*self._transfers, self._task.future], timeout)
        _, stdout, stderr = (transfer.result() for transfer in self._transfers)
        self.wait()
        return stdout, stderr
