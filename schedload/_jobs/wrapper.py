"""Runs a job on its host. This file's source is sent there, and needs only Python 3.6.

It reads frames on stdin and writes frames on stdout: a kind, a 4-byte length and that many bytes.
It starts the job only when told to go, and ends the job's process group when the connection closes.
Once a job has ended it can serve another.
Imports delay the start of every job, so there are few.
"""

import os
import select
import signal
import sys
from time import monotonic, sleep

# Whatever comes before this is output of the login shell, and is skipped.
GREETING = b"\0schedload wrapper\0"

# To the wrapper, before the job starts. The settings may come in any order.
ARGUMENT, VARIABLE, DIRECTORY, CPU_SET, TIMEOUT, RECEIPT, OUTPUT_DIR = range(1, 8)
PREPARE, GO = 8, 9
# To the wrapper. WINDOW before the go asks for a terminal. An empty INPUT ends the input.
WINDOW, INPUT, SIGNAL, CLOSE = range(10, 14)
# From the wrapper. FILE names the file to which the FILE_DATA after it belong.
READY, UNFIT, STDOUT, STDERR, INPUT_TAKEN, ALIVE, FILE, FILE_DATA, EXIT = range(14, 23)

CHUNK = 65536
# Sending ALIVE this often also detects a connection that was dropped without being closed.
ALIVE_SECONDS = 5
# From TERM to KILL; and how long a job's leftover processes may go on writing.
GRACE_SECONDS = 2
_BACKLOG = 4 * CHUNK
_LARGEST_PIPE = 16 * CHUNK
_NEVER = float("inf")
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def frame(kind: int, body: bytes = b"") -> bytes:
    return bytes([kind]) + len(body).to_bytes(4, "big") + body


def take_frame(buffer: bytearray) -> "tuple[int, bytes] | None":
    end = 5 + int.from_bytes(buffer[1:5], "big")
    if len(buffer) < end:
        return None
    taken = buffer[0], bytes(buffer[5:end])
    del buffer[:end]
    return taken


class Disconnected(Exception):
    pass


class Submitter:
    """The process that sent this source, at the other end of stdin and stdout."""

    def __init__(self) -> None:
        self.incoming = bytearray()
        self.outgoing = bytearray(GREETING)
        self._stream = sys.stdin.buffer
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, *_ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)
        self._fill()  # Before stdin, which may be the same socket, stops blocking.
        os.set_blocking(1, False)

    def _fill(self) -> None:
        # Keep to the buffered stream that read this source: it may have read ahead.
        data = self._stream.read1(CHUNK)  # type: ignore[union-attr]
        if not data:
            raise Disconnected
        self.incoming += data

    def receive(self) -> "tuple[int, bytes]":
        while True:
            taken = take_frame(self.incoming)
            if taken:
                return taken
            self.wait([], [], None)

    def send(self, kind: int, body: bytes = b"") -> None:
        self.outgoing += frame(kind, body)

    def _write_some(self) -> None:
        try:
            del self.outgoing[: os.write(1, self.outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            raise Disconnected from None

    def flush(self) -> None:
        while self.outgoing:
            self.wait([], [], None)

    def wait(self, sources: "list[int]", sinks: "list[int]", seconds: "float | None") -> "set[int]":
        """Wait once for I/O, do the submitter's, and return the descriptors that are ready."""
        readable, writable, _ = select.select(
            [0, self._woken, *sources], [1] * bool(self.outgoing) + sinks, [], seconds
        )
        if self._woken in readable and set(os.read(self._woken, CHUNK)) & set(_ENDING_SIGNALS):
            raise Disconnected
        if 0 in readable:
            self._fill()
        if 1 in writable:
            self._write_some()
        return {*readable, *writable}


class JobRunner:
    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._argv: list[bytes] = []
        self._settings: dict[int, bytes] = {}
        self._environment = dict(os.environb)
        self._cpus: set[int] = set()
        self._output_dir = b""
        self._pid = 0
        self._stdin = self._terminal = -1
        self._input: list[bytes] = []
        self._outputs: dict[int, int] = {}
        self._ending = b""
        self._began = 0.0
        self._deadline = self._leave_at = _NEVER
        self._timed_out = self._was_stopped = False

    def read_settings(self) -> None:
        for kind, body in iter(self._submitter.receive, (PREPARE, b"")):
            if kind == ARGUMENT:
                self._argv.append(body)
            elif kind == VARIABLE:
                name, _, value = body.partition(b"=")
                self._environment[name] = value
            else:
                self._settings[kind] = body

    def prepare(self) -> "str | None":
        """Do the steps that may fail on this host only. Return what failed, if any did."""
        settings = self._settings
        step = "enter " + os.fsdecode(settings[DIRECTORY])
        try:
            os.chdir(settings[DIRECTORY])
            if CPU_SET in settings:
                step = "bind to CPUs " + settings[CPU_SET].decode()
                self._cpus = os.sched_getaffinity(0)
                os.sched_setaffinity(0, map(int, settings[CPU_SET].split(b",")))
            if OUTPUT_DIR in settings:
                import tempfile

                step = "make an output directory"
                self._output_dir = tempfile.mkdtemp(prefix=b"schedload-output-")
                self._environment[b"SCHEDLOAD_OUTPUT_DIR"] = self._output_dir
        except OSError as error:
            return f"cannot {step}: {error.strerror}"
        return None

    def _start(self) -> None:
        if WINDOW in self._settings:
            self._terminal, far = os.openpty()
            self._resize(self._settings[WINDOW])
            theirs = [far, os.dup(far), os.dup(far)]
            self._stdin, self._outputs = os.dup(self._terminal), {os.dup(self._terminal): STDOUT}
        else:
            stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
            theirs = [stdin[0], stdout[1], stderr[1]]
            self._stdin, self._outputs = stdin[1], {stdout[0]: STDOUT, stderr[0]: STDERR}
        exec_seen, until_exec = os.pipe()
        self._began = monotonic()
        self._deadline = self._began + float(self._settings.get(TIMEOUT, _NEVER))
        self._pid = os.fork()
        if not self._pid:
            self._become_job(theirs)
        for descriptor in (*theirs, until_exec):
            os.close(descriptor)
        os.read(exec_seen, 1)  # Only now is there a process group to signal.
        os.close(exec_seen)
        for descriptor in (self._stdin, *self._outputs):
            os.set_blocking(descriptor, False)

    def _become_job(self, streams: "list[int]") -> None:
        status = 126
        try:
            for number in (*_ENDING_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            for target, descriptor in enumerate(streams):
                os.dup2(descriptor, target)
            if self._terminal >= 0:
                import fcntl
                import termios

                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.execvpe(self._argv[0], self._argv, self._environment)
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            name = os.fsdecode(self._argv[0])
            os.write(2, os.fsencode(f"rschedule: cannot run {name!r}: {error.strerror}\n"))
        finally:
            os._exit(status)

    def _resize(self, size: bytes) -> None:
        import fcntl
        import struct
        import termios

        columns, lines = map(int, size.split())
        fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._pid, number)
        except OSError:
            return False
        return True

    def _handle_frame(self, kind: int, body: bytes) -> None:
        if kind == INPUT and self._stdin >= 0:
            self._input.append(body)
        elif kind == SIGNAL:
            number = getattr(signal, body.decode())
            self._was_stopped |= number in _ENDING_SIGNALS
            self._signal(number)
        elif kind == WINDOW:
            self._resize(body)
        elif kind == CLOSE and self._terminal >= 0:
            self._signal(signal.SIGHUP)
        elif kind == CLOSE:
            for descriptor, stream in list(self._outputs.items()):
                if stream == body[0]:
                    self._close_output(descriptor)

    def _feed(self) -> None:
        data = self._input[0]
        try:
            if data:
                self._input[0] = data[os.write(self._stdin, data) :]
                if not self._input[0]:
                    del self._input[0]
                    self._submitter.send(INPUT_TAKEN)
                return
            if self._terminal >= 0:
                os.write(self._stdin, b"\4\4")  # The first may only end an unfinished line.
        except BlockingIOError:
            return
        except OSError:
            pass  # The job has closed its stdin.
        os.close(self._stdin)
        self._stdin, self._input = -1, []

    def _close_output(self, descriptor: int) -> None:
        os.close(descriptor)
        del self._outputs[descriptor]

    def _relay(self, descriptor: int, size: int) -> bool:
        try:
            data = os.read(descriptor, size)
        except BlockingIOError:
            return False
        except OSError:  # A terminal gives EIO instead of an end of file.
            data = b""
        if data:
            self._submitter.send(self._outputs[descriptor], data)
        else:
            self._close_output(descriptor)
        return bool(data)

    def _reap(self) -> None:
        if self._ending:
            return
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if not pid:
            return
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        how = "timeout" if self._timed_out else "stopped" if self._was_stopped else "itself"
        self._ending = f"{code} {monotonic() - self._began:.6f} {how}\n".encode()
        self._deadline = _NEVER
        self._leave_at = monotonic() + (0 if self._was_stopped else GRACE_SECONDS)
        if RECEIPT in self._settings and not self._was_stopped:
            try:
                with open(self._settings[RECEIPT], "wb") as receipt:
                    receipt.write(self._ending)
            except OSError:
                pass  # This host does not share the folder; EXIT still has the status.

    def _supervise(self) -> None:
        submitter = self._submitter
        alive_at = monotonic() + ALIVE_SECONDS
        while True:
            self._reap()
            for kind, body in iter(lambda: take_frame(submitter.incoming), None):
                self._handle_frame(kind, body)
            now = monotonic()
            if now >= self._leave_at or (self._ending and not self._outputs):
                return
            if now >= self._deadline:
                self._signal(signal.SIGKILL if self._timed_out else signal.SIGTERM)
                self._timed_out, self._deadline = True, now + GRACE_SECONDS
            if now >= alive_at:
                submitter.send(ALIVE)
                alive_at = now + ALIVE_SECONDS
            ready = submitter.wait(
                list(self._outputs) if len(submitter.outgoing) < _BACKLOG else [],
                [self._stdin] if self._input else [],
                min(alive_at, self._deadline, self._leave_at) - now,
            )
            for descriptor in self._outputs.keys() & ready:
                self._relay(descriptor, CHUNK)
            if self._stdin in ready:
                self._feed()

    def _end_group(self) -> None:
        self._reap()
        self._was_stopped = True
        give_up_at = monotonic() + GRACE_SECONDS
        self._signal(signal.SIGTERM)
        while self._signal(signal.SIGCONT) and monotonic() < give_up_at:
            sleep(0.01)
            self._reap()
        self._signal(signal.SIGKILL)

    def _report(self) -> None:
        submitter = self._submitter
        for descriptor in list(self._outputs):
            # Bounded, since a process that has left the group could write for ever.
            limit = len(submitter.outgoing) + 2 * _LARGEST_PIPE
            while self._relay(descriptor, _LARGEST_PIPE) and len(submitter.outgoing) < limit:
                pass
        for folder, _, names in os.walk(self._output_dir) if self._output_dir else ():
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                self._send_file(path)
        submitter.send(EXIT, self._ending)

    def _send_file(self, path: bytes) -> None:
        with open(path, "rb") as file:
            mode = os.fstat(file.fileno()).st_mode & 0o777
            self._submitter.send(FILE, b"%o %s" % (mode, os.path.relpath(path, self._output_dir)))
            for data in iter(lambda: file.read(CHUNK), b""):
                self._submitter.send(FILE_DATA, data)
                self._submitter.flush()

    def run(self) -> None:
        self._start()
        try:
            self._supervise()
        finally:
            self._end_group()
        self._report()

    def clean_up(self) -> None:
        """Leave this process as the next job should find it."""
        if self._cpus:
            os.sched_setaffinity(0, self._cpus)
        if self._output_dir:
            import shutil

            shutil.rmtree(self._output_dir, ignore_errors=True)
        for descriptor in {self._stdin, self._terminal, *self._outputs} - {-1}:
            os.close(descriptor)


def serve_one(submitter: Submitter) -> None:
    job = JobRunner(submitter)
    try:
        job.read_settings()
        problem = job.prepare()
        submitter.send(UNFIT if problem else READY, os.fsencode(problem or str(os.getpid())))
        submitter.flush()
        if problem or submitter.receive()[0] != GO:
            raise Disconnected
        job.run()
    finally:
        job.clean_up()
    submitter.flush()


def main() -> None:
    try:
        submitter = Submitter()
        while True:
            serve_one(submitter)
    except Disconnected:
        pass


if __name__ == "__main__":
    main()
