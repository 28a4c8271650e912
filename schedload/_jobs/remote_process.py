"""One copy of a job, from getting its host ready to hearing how it ended."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from schedload._client.owned_hold import OwnedHold
from schedload._jobs import preparing
from schedload._jobs.job import ConnectionLostError
from schedload._jobs.preparing import READY_SECONDS, SILENCE_SECONDS
from schedload._jobs.ssh_options import route_to
from schedload._jobs.ssh_transport import ConnectionBroken, WrapperConnection
from schedload._jobs.streams import Feeder
from schedload._jobs.wrapper import frames
from schedload._model.endings import Ending
from schedload._model.text import printable

if TYPE_CHECKING:
    from schedload._jobs.job import Job
    from schedload._jobs.streams import Sink, Streams
    from schedload._model.messages import CopyStart


# The login is this job's alone.
_NUMBER = 1


def lost_link(host: str, broken: ConnectionBroken) -> ConnectionLostError:
    return ConnectionLostError(f"lost the link to {host} while the job ran: {broken}")


class RemoteProcess:
    """Call `prepare`, `go` and `relay` in turn, and always `close`. Any thread may signal."""

    # Known once it is prepared.
    start: CopyStart

    def __init__(self, job: Job, hold: OwnedHold, rank: int, here: str) -> None:
        self._job = job
        self._hold = hold
        self.rank = rank
        self.host = hold.slots[rank]["host"]
        self._address = route_to(self.host, hold.slots[rank].get("address"), here)
        self._feeder = Feeder()
        self._connection: WrapperConnection | None = None
        self._has_job = self._is_over = False
        self._go = b""
        self.ending: Ending | None = None

    def _send(self, kind: int, body: bytes = b"") -> None:
        if connection := self._connection:
            connection.send(frames.frame(kind, body, _NUMBER))

    def _ask_to_prepare(self, connection: WrapperConnection) -> bool:
        self._connection = connection
        job, is_local = self._job, not self._address
        connection.send(
            preparing.job_settings(job, self._hold, self.rank, _NUMBER, is_local=is_local)
        )
        return not self._is_over

    def _receive(self, seconds: int) -> tuple[int, bytes]:
        assert self._connection
        while (taken := self._connection.receive(seconds))[0] == frames.ALIVE:
            pass
        return taken[:2]

    def prepare(self) -> None:
        """Return once the host is ready. Raises StartError."""
        preparing.log_in(self._job.context, self.host, self._address, self._ask_to_prepare)
        try:
            answer = self._receive(READY_SECONDS)
        except ConnectionBroken as broken:
            raise preparing.cannot_start(self.host, broken) from None
        self.start = preparing.read_answer(*answer, self.host, self._job, self.rank)

    def report_to(self, reporter: tuple[str, int, str] | None) -> None:
        self._go = preparing.go_body(reporter)

    def go(self) -> None:
        self._has_job = True
        self._send(frames.GO, self._go)

    def stop(self) -> None:
        self._send(frames.STOP)

    def await_detaching(self) -> None:
        try:
            self._receive(SILENCE_SECONDS)
        except ConnectionBroken as broken:
            raise ConnectionLostError(
                f"lost the link to {self.host} as job {self._job.id} was starting: {broken};"
                " `rschedule ps` shows whether it runs"
            ) from None
        self._has_job = False

    def signal(self, number: int) -> None:
        self._send(frames.SIGNAL, signal.Signals(number).name.encode())

    def resize(self, window: os.terminal_size) -> None:
        self._send(frames.WINDOW, preparing.window_size(window))

    def relay(self, streams: Streams, on_frame: Callable[[], None] | None = None) -> Ending:
        """Carry input and output until the job ends. `on_frame` is called every few seconds."""
        connection = self._connection
        assert connection
        if streams.stdin:
            self._feeder.start(streams.stdin, lambda data: self._send(frames.INPUT, data))
        else:
            self._send(frames.INPUT)
        sinks: dict[int, Sink] = {frames.STDOUT: streams.stdout, frames.STDERR: streams.stderr}
        try:
            while True:
                kind, body, _ = connection.receive(SILENCE_SECONDS)
                if on_frame:
                    on_frame()
                if kind == frames.EXIT:
                    self._has_job, self.ending = False, Ending(body)
                    return self.ending
                if kind == frames.INPUT_TAKEN:
                    self._feeder.note_taken()
                elif kind == frames.WARNING:
                    streams.warn(printable(os.fsdecode(body)))
                elif kind == frames.FILE and streams.open_file:
                    mode, _, name = os.fsdecode(body).partition(" ")
                    sinks[frames.FILE_DATA] = streams.open_file(name, int(mode, 8))
                elif kind in sinks:
                    try:
                        sinks[kind](body)
                    except BrokenPipeError:  # The job should meet it too, as in a local pipeline.
                        del sinks[kind]
                        self._send(frames.CLOSE, bytes([kind]))
        except ConnectionBroken as broken:
            raise lost_link(self.host, broken) from None
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        """Tell the wrapper to end the job, if it still runs."""
        self._is_over = True
        self._feeder.stop()
        if connection := self._connection:
            connection.hang_up()

    def close(self) -> None:
        self.hang_up()
        if connection := self._connection:
            connection.close(has_job=self._has_job)
