"""One copy of a job, from getting its host ready to hearing how it ended."""

from __future__ import annotations

import os
import signal
import threading

from schedload._jobs import wrapper
from schedload._jobs.job import ConnectionLostError, Ending, StartError, slot_variables
from schedload._jobs.ssh_transport import ConnectionBroken, IdleConnections, WrapperConnection
from schedload._model.errors import UsageError
from schedload._model.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from schedload._client.api import ChooserApi
    from schedload._client.owned_hold import OwnedHold
    from schedload._jobs.job import Job
    from schedload._jobs.streams import Sink, Source, Streams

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

    def __init__(
        self,
        api: ChooserApi,
        job: Job,
        hold: OwnedHold,
        rank: int,
        idle: IdleConnections | None = None,
    ) -> None:
        self._api = api
        self._job = job
        self._hold = hold
        self._rank = rank
        self._slot = hold.slots[rank]
        self.host = self._slot["host"]
        self._room_for_input = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        self._idle = idle
        self._connection: WrapperConnection | None = None
        self._has_job = self._is_over = False

    def _settings(self) -> Iterator[tuple[int, str | bytes]]:
        job = self._job
        variables = {**job.env, "PWD": job.cwd, **slot_variables(self._hold, self._rank)}
        yield from ((wrapper.ARGUMENT, word) for word in job.argv)
        yield from ((wrapper.VARIABLE, f"{name}={value}") for name, value in variables.items())
        yield wrapper.DIRECTORY, job.cwd
        if cpu_set := variables["SCHEDLOAD_CPU_SET"]:
            yield wrapper.CPU_SET, cpu_set
        if job.timeout is not None:
            yield wrapper.TIMEOUT, str(job.timeout)
        if job.receipt:
            yield wrapper.RECEIPT, job.receipt
        if job.has_output_dir:
            yield wrapper.OUTPUT_DIR, ""
        if job.window:
            yield wrapper.WINDOW, _window_size(job.window)
        yield wrapper.PREPARE, ""

    def _send(self, kind: int, body: bytes = b"") -> None:
        if connection := self._connection:
            connection.send(wrapper.frame(kind, body))

    def _send_settings(self, connection: WrapperConnection) -> None:
        self._connection = connection
        frames = (wrapper.frame(kind, os.fsencode(body)) for kind, body in self._settings())
        connection.send(b"".join(frames))

    def _ask_to_prepare(self) -> tuple[int, bytes]:
        if reused := self._idle and self._idle.take(self.host):
            try:
                self._send_settings(reused)
                return reused.receive(READY_SECONDS)
            except ConnectionBroken:  # It may have closed while idle, so try a new one.
                reused.close()
        is_here = self.host.lower() == self._api.here.lower()
        address = self._slot.get("address") or (None if is_here else self.host)
        with _logins.setdefault(self.host, threading.Semaphore(_LOGINS_AT_ONCE)):
            if self._is_over:
                raise StartError("the job was called off", is_hosts_fault=False)
            connection = WrapperConnection(self._job.ssh, address)
            self._send_settings(connection)
            connection.await_greeting(READY_SECONDS)
        return connection.receive(READY_SECONDS)

    def prepare(self) -> None:
        """Return once the host is ready, and the job attached to the hold. Raises StartError."""
        try:
            kind, body = self._ask_to_prepare()
        except ConnectionBroken as broken:
            self._check_ssh_exists()
            message = f"cannot start a job on {self.host}: {broken}"
            raise StartError(message, is_hosts_fault=True) from None
        if kind != wrapper.READY:
            # One user's missing directory must not count against the host.
            raise StartError(f"{self.host} {printable(os.fsdecode(body))}", is_hosts_fault=False)
        self._api.attach(self._hold, int(body), self._rank, confirm=False)

    def _check_ssh_exists(self) -> None:
        import shutil

        if not shutil.which(program := self._job.ssh[0]):
            raise UsageError(f"there is no program {program}; name your ssh with --ssh")

    def go(self) -> None:
        self._has_job = True
        self._send(wrapper.GO)

    def signal(self, number: int) -> None:
        self._send(wrapper.SIGNAL, signal.Signals(number).name.encode())

    def resize(self, window: os.terminal_size) -> None:
        self._send(wrapper.WINDOW, _window_size(window))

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
                self._send(wrapper.INPUT, data)

    def relay(self, streams: Streams, on_frame: Callable[[], None] | None = None) -> Ending:
        """Carry input and output until the job ends. `on_frame` is called every few seconds."""
        connection = self._connection
        assert connection
        if streams.stdin:
            threading.Thread(target=self._feed, args=(streams.stdin,), daemon=True).start()
        else:
            self._send(wrapper.INPUT)
        sinks: dict[int, Sink] = {wrapper.STDOUT: streams.stdout, wrapper.STDERR: streams.stderr}
        try:
            while True:
                kind, body = connection.receive(SILENCE_SECONDS)
                if on_frame:
                    on_frame()
                if kind == wrapper.EXIT:
                    self._has_job = False
                    if self._idle:
                        self._connection = None
                        self._idle.keep(self.host, connection)
                    return Ending(body)
                if kind == wrapper.INPUT_TAKEN:
                    self._room_for_input.release()
                elif kind == wrapper.FILE and streams.open_file:
                    mode, _, name = os.fsdecode(body).partition(" ")
                    sinks[wrapper.FILE_DATA] = streams.open_file(name, int(mode, 8))
                elif kind in sinks:
                    try:
                        sinks[kind](body)
                    except BrokenPipeError:  # The job should meet it too, as in a local pipeline.
                        del sinks[kind]
                        self._send(wrapper.CLOSE, bytes([kind]))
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
