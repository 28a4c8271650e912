"""A job's standard streams: pipes or a terminal that lead to its submitter, or a log."""

import os

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK
from schedload._jobs.wrapper.links import Submitter

_LARGEST_PIPE = 16 * CHUNK


class JobIO:
    """Call one `open_` method, which returns the job's own three descriptors. Then `close`."""

    def __init__(self, submitter: Submitter, number: int) -> None:
        self._submitter, self._number = submitter, number
        self.stdin = self.terminal = self.log = -1
        self.unfed: list[bytes] = []
        self.outputs: dict[int, int] = {}

    def _keep(self, stdin: int, outputs: "dict[int, int]") -> None:
        self.stdin, self.outputs = stdin, outputs
        for descriptor in (stdin, *outputs):
            os.set_blocking(descriptor, False)

    def open_pipes(self) -> "list[int]":
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        self._keep(stdin[1], {stdout[0]: frames.STDOUT, stderr[0]: frames.STDERR})
        return [stdin[0], stdout[1], stderr[1]]

    def open_terminal(self, size: bytes) -> "list[int]":
        self.terminal, far = os.openpty()
        self.resize(size)
        self._keep(os.dup(self.terminal), {os.dup(self.terminal): frames.STDOUT})
        return [far, os.dup(far), os.dup(far)]

    def open_log(self, path: bytes) -> "list[int]":
        # Without O_NONBLOCK, opening a named pipe would wait for its reader.
        self.log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o666)
        os.set_blocking(self.log, True)
        os.write(self.log, b"")
        return [os.open(os.devnull, os.O_RDONLY), os.dup(self.log), os.dup(self.log)]

    def resize(self, size: bytes) -> None:
        import fcntl
        import struct
        import termios

        columns, lines = map(int, size.split())
        fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def take_stdin(self) -> int:
        """Give up the pipe to the job's stdin. The caller closes it."""
        descriptor, self.stdin = self.stdin, -1
        return descriptor

    def take_input(self, data: bytes) -> None:
        if self.stdin >= 0:
            self.unfed.append(data)

    def _feed(self) -> None:
        data = self.unfed[0]
        try:
            if data:
                self.unfed[0] = data[os.write(self.stdin, data) :]
                if not self.unfed[0]:
                    del self.unfed[0]
                    self._submitter.send(frames.INPUT_TAKEN, b"", self._number)
                return
            if self.terminal >= 0:
                os.write(self.stdin, b"\4\4")  # The first may only end an unfinished line.
        except BlockingIOError:
            return
        except OSError:
            pass  # The job has closed its stdin.
        os.close(self.stdin)
        self.stdin, self.unfed = -1, []

    def close_stream(self, stream: int) -> None:
        for descriptor, its_stream in list(self.outputs.items()):
            if its_stream == stream:
                os.close(descriptor)
                del self.outputs[descriptor]

    def _relay(self, descriptor: int, size: int) -> bool:
        try:
            data = os.read(descriptor, size)
        except BlockingIOError:
            return False
        except OSError:  # A terminal gives EIO instead of an end of file.
            data = b""
        if data:
            self._submitter.send(self.outputs[descriptor], data, self._number)
        else:
            self.close_stream(self.outputs[descriptor])
        return bool(data)

    def transfer(self, ready: "set[int]") -> None:
        for descriptor in self.outputs.keys() & ready:
            self._relay(descriptor, CHUNK)
        if self.stdin in ready:
            self._feed()

    def drain(self) -> None:
        submitter = self._submitter
        for descriptor in list(self.outputs) if submitter.is_connected else ():
            # Bounded, since a process that has left the session could write for ever.
            limit = len(submitter.outgoing) + 2 * _LARGEST_PIPE
            while self._relay(descriptor, _LARGEST_PIPE) and len(submitter.outgoing) < limit:
                pass

    def warn(self, text: bytes) -> None:
        self._submitter.send(frames.WARNING, text, self._number)
        try:
            if self.log >= 0:
                os.write(self.log, b"rschedule: %s\n" % text)
        except OSError:
            pass  # The log's disk is full.

    def close(self) -> None:
        for descriptor in {self.stdin, self.terminal, self.log, *self.outputs} - {-1}:
            os.close(descriptor)
