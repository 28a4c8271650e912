"""Starting a job's command, in a process group of its own."""

import errno
import os
import resource
import signal

from schedload._jobs.wrapper.context import HostContext

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class CannotRun(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def _set_limits(limits: "dict[int, tuple[int, int]]") -> None:
    for which, pair in limits.items():
        try:
            resource.setrlimit(which, pair)
        except (OSError, ValueError):
            pass  # macOS refuses some that are within the hard limit.


def find(name: bytes, path: bytes) -> "list[bytes]":
    """The files that this name may stand for."""
    if b"/" in name:
        return [name]
    files = (os.path.join(folder or b".", name) for folder in path.split(b":"))
    return list(filter(os.path.isfile, files))


def _first_line(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256).rstrip(b"\n")
    except OSError:
        return b"\0"


def _missing_interpreter(line: bytes) -> str:
    if not line.startswith(b"#!"):
        return "this host lacks the loader that it was built for"
    name = os.fsdecode(line[2:].replace(b"\t", b" ").lstrip(b" ").partition(b" ")[0])
    hint = "; the script has Windows line ends" if name.endswith("\r") else ""
    return f"its interpreter {name!r} does not exist{hint}"


class Starter:
    """`streams` are the job's three descriptors. With a terminal, it also gets its own session."""

    def __init__(
        self,
        context: HostContext,
        environment: "dict[bytes, bytes]",
        streams: "list[int]",
        has_terminal: bool,
    ) -> None:
        self._limits, self._environment = context.limits, environment
        self._streams, self._has_terminal = streams, has_terminal

    def spawn(self, path: bytes, argv: "list[bytes]") -> int:
        """Return its PID. Raises OSError."""
        # posix_spawn cannot set limits, so we take them on for a moment. One on CPU time could
        # end us meanwhile.
        limits_cpu_time = resource.RLIMIT_CPU in self._limits
        if self._has_terminal or limits_cpu_time or not hasattr(os, "posix_spawn"):
            return self._fork(path, argv)
        ours = {which: resource.getrlimit(which) for which in self._limits}
        copies = [(os.POSIX_SPAWN_DUP2, one, to) for to, one in enumerate(self._streams)]
        _set_limits(self._limits)
        try:
            return os.posix_spawn(
                path,
                argv,
                self._environment,
                file_actions=copies,
                setpgroup=0,
                setsigdef=_IGNORED_BY_PYTHON,
            )
        finally:
            _set_limits(ours)

    def _fork(self, path: bytes, argv: "list[bytes]") -> int:
        import fcntl
        import subprocess
        import termios

        def set_up() -> None:
            if self._has_terminal:
                os.setsid()
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            else:
                os.setpgrp()
            _set_limits(self._limits)

        stdin, stdout, stderr = self._streams
        process = subprocess.Popen(
            argv, 0, path, stdin, stdout, stderr, set_up, close_fds=False, env=self._environment
        )
        process.returncode = 0  # The runner reaps it, so `subprocess` must not.
        return process.pid

    def execute(self, argv: "list[bytes]") -> int:
        """As execvp(3). Return its PID. Raises CannotRun, or OSError if the host is full."""
        failure = None
        for path in find(argv[0], self._environment[b"PATH"]):
            try:
                return self.spawn(path, argv)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ENOMEM):
                    raise
                if error.errno == errno.ENOEXEC and b"\0" not in _first_line(path):
                    return self.execute([b"/bin/sh", os.path.join(b".", path), *argv[1:]])
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    failure = failure or CannotRun(126, os.strerror(error.errno or 0))
                elif os.path.isfile(path):
                    failure = failure or CannotRun(127, _missing_interpreter(_first_line(path)))
        raise failure or CannotRun(127, os.strerror(errno.ENOENT))
