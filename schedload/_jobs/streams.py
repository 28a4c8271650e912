"""Where a job's input comes from, and where its output goes."""

from __future__ import annotations

import errno
import os
import select
import threading
from time import sleep

from schedload._jobs.wrapper.frames import CHUNK
from schedload._system.program import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    # Gives the next bytes; b"" at the end; None if there are none yet.
    Source = Callable[[], bytes | None]
    Sink = Callable[[bytes], object]

# A source blocks for at most this long, so that it stops consuming input when its job ends.
_POLL_SECONDS = 0.05


class Streams:
    """`open_file` is given the name and mode of each file in the job's output directory."""

    __slots__ = ("stdin", "stdout", "stderr", "open_file", "warn")

    def __init__(
        self,
        stdin: Source | None,
        stdout: Sink,
        stderr: Sink,
        open_file: Callable[[str, int], Sink] | None = None,
        warn: Callable[[str], None] = lambda text: complain("rschedule", text),
    ) -> None:
        self.stdin = stdin
        self.stdout = stdout
        self.stderr = stderr
        self.open_file = open_file
        self.warn = warn


def reader(descriptor: int) -> Source:
    def read() -> bytes | None:
        try:
            if not select.select([descriptor], [], [], _POLL_SECONDS)[0]:
                return None
            return os.read(descriptor, CHUNK)
        except BlockingIOError:
            return None
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(descriptor):
                return b""
            sleep(_POLL_SECONDS)  # A background process cannot read its terminal.
            return None

    return read


def writer(descriptor: int) -> Sink:
    def write(data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:  # Another program has made the pipe non-blocking.
                select.select([], [descriptor], [])

    return write


class WholeLines:
    """A sink for one of several copies that share an output, so that their lines do not mix."""

    _turn = threading.Lock()

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._unfinished = b""
        self._is_in_a_line = False

    def __call__(self, data: bytes) -> None:
        data = self._unfinished + data
        self._is_in_a_line = not data.endswith(b"\n")
        end = data.rfind(b"\n") + 1
        if len(data) - end > CHUNK:
            end = len(data)
        self._unfinished = data[end:]
        with self._turn:
            self._sink(data[:end])

    def flush(self) -> None:
        """End its last line, or the next copy's would run on from it."""
        if self._is_in_a_line:
            self(b"\n")
