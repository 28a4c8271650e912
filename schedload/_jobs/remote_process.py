"""One copy of a job, from getting its host ready to hearing how it ended."""

from __future__ import annotations

import os
import signal
import threading

from schedload._jobs.job import ConnectionLostError, StartError, slot_variables
from schedload._jobs.ssh_transport import (
    RUNNER,
    ConnectionBroken,
    IdleConnections,
    WrapperConnection,
    route_to,
)
from schedload._jobs.wrapper import frames
from schedload._model.endings import Ending
from schedload._model.errors import UsageError
from schedload._model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from schedload._client.owned_hold import OwnedHold
    from schedload._jobs.job import Job
    from schedload._jobs.streams import Sink, Source, Streams
    from schedload._model.messages import CopyStart

# Long enough to type a password, and for a host that is swapping to answer.
READY_SECONDS = 60
SILENCE_SECONDS = 120
# By default sshd starts to drop connections when ten are logging in at once.
_LOGINS_AT_ONCE = 8
# The wrapper reads every frame at once, so that signals get through. This bounds its buffer.
_CHUNKS_IN_FLIGHT = 8

_logins: dict[str, threading.Semaphore] = {}


def _window_size(window: os.terminal_size) -> bytes:
    return b"%d %d" % (window.columns, window.lines)


class RemoteProcess:
    """Call `prepare`, `go` and `relay` in turn, and always `close`. Any thread may signal."""

    # Known once it is prepared.
    start: CopyStart

    def __init__(
        self, job: Job, hold: OwnedHold, rank: int, here: str, idle: IdleConnections | None = None
    ) -> None:
        self._here = here
        self._job = job
        self._hold = hold
        self._rank = rank
        self._slot = hold.slots[rank]
        self.host = self._slot["host"]
        self._room_for_input = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._idle = idle
        self._connection: WrapperConnection | None = None
        self._has_job = self._is_over = False
        self._go = b""
        self.ending: Ending | None = None
        self._log = job.log and os.fsencode(f"{job.log}.{rank}" if rank else job.log)

    def _settings(self) -> Iterator[tuple[int, str | bytes]]:
        job = self._job
        variables = {**job.env, "PWD": job.cwd, **slot_variables(self._hold, self._rank)}
        variables["SCHEDLOAD_JOB_ID"] = job.id
        yield from ((frames.ARGUMENT, word) for word in job.argv)
        yield from ((frames.VARIABLE, f"{name}={value}") for name, value in variables.items())
        yield frames.DIRECTORY, job.cwd
        if cpu_set := variables["SCHEDLOAD_CPU_SET"]:
            yield frames.CPU_SET, cpu_set
        if job.timeout is not None:
            yield frames.TIMEOUT, str(job.timeout)
        if job.receipt:
            yield frames.RECEIPT, job.receipt
        if job.has_output_dir:
            yield frames.OUTPUT_DIR, ""
        if job.window:
            yield frames.WINDOW, _window_size(job.window)
        if self._log:
            yield frames.LOG, self._log
        if self._idle:
            yield frames.REUSE, ""
        yield frames.PREPARE, ""

    def _send(self, kind: int, body: bytes = b"") -> None:
        if connection := self._connection:
            connection.send(frames.frame(kind, body))

    def _send_settings(self, connection: WrapperConnection) -> None:
        self._connection = connection
        settings = (frames.frame(kind, os.fsencode(body)) for kind, body in self._settings())
        connection.send(b"".join(settings))

    def _ask_to_prepare(self) -> tuple[int, bytes]:
        if reused := self._idle and self._idle.take(self.host):
            try:
                self._send_settings(reused)
                return reused.receive(READY_SECONDS)
            except ConnectionBroken:  # It may have closed while idle, so try a new one.
                reused.close()
        address = route_to(self.host, self._slot.get("address"), self._here)
        with _logins.setdefault(self.host, threading.Semaphore(_LOGINS_AT_ONCE)):
            if self._is_over:
                raise StartError("the job was called off", is_hosts_fault=False)
            connection = WrapperConnection(self._job.ssh, address, RUNNER)
            self._send_settings(connection)
            connection.await_greeting(READY_SECONDS)
        return connection.receive(READY_SECONDS)

    def prepare(self) -> None:
        """Return once the host is ready. Raises StartError."""
        try:
            kind, body = self._ask_to_prepare()
        except ConnectionBroken as broken:
            self._check_ssh_exists()
            message = f"cannot start a job on {self.host}: {broken}"
            raise StartError(message, is_hosts_fault=True) from None
        if kind != frames.READY:
            # One user's missing directory must not count against the host.
            raise StartError(f"{self.host} {printable(os.fsdecode(body))}", is_hosts_fault=False)
        namespace, *words = body.decode().split()
        uid, pid, born, session, session_born = map(int, words[:5])
        self.start = {
            "rank": self._rank,
            "namespace": namespace,
            "uid": uid,
            "pid": pid,
            "born": born,
            "session": session,
            "session_born": session_born,
        }
        if self._log:
            self.start["log"] = {"path": self._log, "inode": words[5], "offset": int(words[6])}

    def _check_ssh_exists(self) -> None:
        import shutil

        if not shutil.which(program := self._job.ssh[0]):
            raise UsageError(f"there is no program {program}; name your ssh with --ssh")

    def report_to(self, reporter: tuple[str, int, str] | None) -> None:
        self._go = " ".join(map(str, reporter or ())).encode()

    def go(self) -> None:
        self._has_job = True
        self._send(frames.GO, self._go)

    def stop(self) -> None:
        self._send(frames.STOP)

    def await_detaching(self) -> None:
        assert self._connection
        try:
            self._connection.receive(SILENCE_SECONDS)
        except ConnectionBroken as broken:
            raise ConnectionLostError(
                f"lost the link to {self.host} as job {self._job.id} was starting: {broken};"
                " `rschedule ps` shows whether it runs"
            ) from None
        self._has_job = False

    def signal(self, number: int) -> None:
        self._send(frames.SIGNAL, signal.Signals(number).name.encode())

    def resize(self, window: os.terminal_size) -> None:
        self._send(frames.WINDOW, _window_size(window))

    def _feed(self, source: Source) -> None:
        # Reading the terminal from the background then fails, instead of stopping the process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        data: bytes | None = None
        while data != b"":
            if data:
                self._room_for_input.acquire()
            if self._is_over:
                return
            if (data := source()) is not None:
                self._send(frames.INPUT, data)

    def relay(self, streams: Streams, on_frame: Callable[[], None] | None = None) -> Ending:
        """Carry input and output until the job ends. `on_frame` is called every few seconds."""
        connection = self._connection
        assert connection
        if streams.stdin:
            threading.Thread(target=self._feed, args=(streams.stdin,), daemon=True).start()
        else:
            self._send(frames.INPUT)
        sinks: dict[int, Sink] = {frames.STDOUT: streams.stdout, frames.STDERR: streams.stderr}
        try:
            while True:
                kind, body = connection.receive(SILENCE_SECONDS)
                if on_frame:
                    on_frame()
                if kind == frames.EXIT:
                    self._has_job, self.ending = False, Ending(body)
                    if self._idle:
                        self._connection = None
                        self._idle.keep(self.host, connection)
                    return self.ending
                if kind == frames.INPUT_TAKEN:
                    self._room_for_input.release()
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
            raise ConnectionLostError(
                f"lost the link to {self.host} while the job ran: {broken}"
            ) from None
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        """Tell the wrapper to end the job, if it still runs."""
        self._is_over = True
        self._room_for_input.release()
        if connection := self._connection:
            connection.hang_up()

    def close(self) -> None:
        self.hang_up()
        if connection := self._connection:
            connection.close(has_job=self._has_job)
