"""A job's standard streams: pipes or a terminal, which lead to its submitter or to its log."""

import binascii
import os

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, Channel

_LARGEST_PIPE = 16 * CHUNK
_SUMMED_BYTES = 4096
# For a log that has lost its name. A CRC is always smaller.
_NO_FILES_SUM = 1 << 32


def log_sum(path: bytes, start: int, end: int) -> int:
    """Of the last bytes of a job's part of a log, to tell that file from a later one; or -1."""
    start = max(start, end - _SUMMED_BYTES)
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return binascii.crc32(os.pread(file.fileno(), max(0, end - start), start))
    except OSError:
        return -1


class Log:
    """A detached job's log. The job writes to a pipe, or opening /dev/stderr would empty this."""

    def __init__(self, path: bytes) -> None:
        # Without O_NONBLOCK, opening a named pipe would wait for its reader.
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK
        self.path, self._descriptor = path, os.open(path, flags, 0o666)
        os.set_blocking(self._descriptor, True)
        os.write(self._descriptor, b"")
        status = os.fstat(self._descriptor)
        self.inode, self.start = status.st_ino, status.st_size
        # Why it is not whole, if it is not.
        self.failure = ""
        self._is_in_a_line = False

    def write(self, data: bytes) -> None:
        """A full disk does not end the job, whose other work may still be saved."""
        self._is_in_a_line = not data.endswith(b"\n")
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self.failure = error.strerror or "?"

    def note(self, text: bytes) -> None:
        self.write(b"%srschedule: %s\n" % (b"\n" if self._is_in_a_line else b"", text))

    def flush(self) -> None:
        try:
            os.close(os.dup(self._descriptor))  # NFS may report a failed write only at a close.
        except OSError as error:
            self.failure = error.strerror or "?"

    def close(self) -> None:
        os.close(self._descriptor)

    def end(self) -> "tuple[int, int]":
        """Return where the job's part ends, and its sum."""
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            self.failure = error.strerror or "?"
            return self.start, -1
        if not os.path.exists(self.path) or os.stat(self.path).st_ino != self.inode:
            return status.st_size, _NO_FILES_SUM
        return status.st_size, log_sum(self.path, self.start, status.st_size)


class JobIO:
    """Call one `open_` method, which returns the job's own three descriptors. Then `finish`."""

    def __init__(self, submitter: Channel) -> None:
        self._submitter = submitter
        # One for both streams, or one for each.
        self.logs: list[Log] = []
        self._stdin = self.terminal = -1
        self._unfed: list[bytes] = []
        # By descriptor, the kind of its frames.
        self.outputs: dict[int, int] = {}
        self.sizes = {frames.STDOUT: 0, frames.STDERR: 0}
        self.untaken, self._window = 0, frames.OUTPUT_WINDOW
        self._is_finished = False

    def _keep(self, stdin: int, outputs: "dict[int, int]") -> None:
        self._stdin, self.outputs = stdin, outputs
        for descriptor in {stdin, *outputs} - {-1}:
            os.set_blocking(descriptor, False)

    def open_pipes(self, has_input: bool) -> "list[int]":
        stdin = os.pipe() if has_input else (os.open(os.devnull, os.O_RDONLY), -1)
        stdout = os.pipe()
        if len(self.logs) == 1:  # One pipe keeps the order of writing.
            self._keep(stdin[1], {stdout[0]: frames.STDOUT})
            return [stdin[0], stdout[1], stdout[1]]
        stderr = os.pipe()
        self._keep(stdin[1], {stdout[0]: frames.STDOUT, stderr[0]: frames.STDERR})
        return [stdin[0], stdout[1], stderr[1]]

    def open_terminal(self, size: bytes) -> "list[int]":
        self.terminal, far = os.openpty()
        self.resize(size)
        self._keep(os.dup(self.terminal), {os.dup(self.terminal): frames.STDOUT})
        return [far, far, far]

    def resize(self, size: bytes) -> None:
        import fcntl
        import struct
        import termios

        columns, lines = map(int, size.split())
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    # Input

    def take_input(self, data: bytes) -> None:
        if self._stdin >= 0:
            self._unfed.append(data)

    def _feed(self) -> None:
        data = self._unfed[0]
        try:
            if data:
                self._unfed[0] = data[os.write(self._stdin, data) :]
                if not self._unfed[0]:
                    del self._unfed[0]
                    self._submitter.send(frames.INPUT_TAKEN)
                return
            if self.terminal >= 0:
                os.write(self._stdin, b"\4\4")  # The first may only end an unfinished line.
        except BlockingIOError:
            return
        except OSError:
            pass  # The job has closed its stdin.
        os.close(self._stdin)
        self._stdin, self._unfed = -1, []

    # Output

    @property
    def has_room(self) -> bool:
        return self.untaken < self._window or not self._submitter.is_open

    def widen(self) -> None:
        """Let a job that is saving its work print, though its submitter is stopped or slow."""
        self._window = 4 * frames.OUTPUT_WINDOW

    def send(self, kind: int, data: bytes) -> None:
        """With no submitter it is dropped, so that a job that is saving its work can go on."""
        self.sizes[kind] = self.sizes.get(kind, 0) + len(data)
        if self.logs:
            self.logs[0 if kind == frames.STDOUT else -1].write(data)
        elif not self._is_finished:
            self._submitter.send(kind, data)
            self.untaken += len(data)

    def warn(self, text: bytes) -> None:
        if self.logs:
            self.logs[-1].note(text)
        else:
            self._submitter.send(frames.WARNING, text)

    def close_stream(self, kind: int) -> None:
        for descriptor in [one for one in self.outputs if self.outputs[one] == kind]:
            os.close(descriptor)
            del self.outputs[descriptor]

    def _relay(self, descriptor: int) -> bool:
        try:
            data = os.read(descriptor, CHUNK)
        except BlockingIOError:
            return False
        except OSError:  # A terminal gives EIO instead of an end of file.
            data = b""
        if data:
            self.send(self.outputs[descriptor], data)
        else:
            self.close_stream(self.outputs[descriptor])
        return bool(data)

    @property
    def descriptors(self) -> "tuple[list[int], list[int]]":
        """Those to wait for: to read, and to write."""
        return list(self.outputs) if self.has_room else [], [self._stdin] if self._unfed else []

    def transfer(self, readable: "list[int]") -> None:
        for descriptor in self.outputs.keys() & readable:
            self._relay(descriptor)
        if self._unfed:
            self._feed()

    def finish(self) -> None:
        """Send what is in the pipes. One that a daemon keeps open stays among the `outputs`.

        What comes through it later goes to the log or is dropped, so the daemon gets no SIGPIPE.
        """
        limit = sum(self.sizes.values()) + 2 * _LARGEST_PIPE
        for descriptor in list(self.outputs):
            while self._relay(descriptor) and sum(self.sizes.values()) < limit:
                pass
        if self.terminal >= 0:
            self.close_stream(frames.STDOUT)
        for descriptor in {self._stdin, self.terminal} - {-1}:
            os.close(descriptor)
        self._stdin, self.terminal, self._unfed = -1, -1, []
        self._is_finished, self.untaken = True, 0
