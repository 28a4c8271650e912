"""A job's first process. It leads a new session, and runs nothing until a byte opens its gate."""

import errno
import os
import resource

from schedload._jobs.wrapper.links import CANCEL_SIGNAL, ENDING_SIGNALS
from schedload._jobs.wrapper.processes import signal

SHELL = b"/bin/sh"
# bash's `read` would give up after TMOUT seconds.
_GATE = b"TMOUT= read _ || exit; "
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Limits:
    """The submitter's soft resource limits, within our hard ones."""

    def __init__(self, text: bytes) -> None:
        self._changes = []
        for name, _, value in (word.partition("=") for word in text.decode().split()):
            if hasattr(resource, name):
                ours, hard = resource.getrlimit(getattr(resource, name))
                theirs = resource.RLIM_INFINITY if value == "none" else int(value)
                if hard != resource.RLIM_INFINITY and not 0 <= theirs <= hard:
                    theirs = hard
                if theirs != ours:
                    self._changes.append((getattr(resource, name), (ours, theirs), hard))

    @property
    def limit_cpu_time(self) -> bool:
        return any(change[0] == resource.RLIMIT_CPU for change in self._changes)

    def apply(self, *, undo: bool = False) -> None:
        for which, (ours, theirs), hard in self._changes:
            try:
                resource.setrlimit(which, (ours if undo else theirs, hard))
            except (OSError, ValueError):
                pass  # macOS refuses some that are within the hard limit.


def spawn_shell(
    line: bytes, environment: "dict[bytes, bytes]", limits: Limits, streams: "list[int]"
) -> int:
    """Let the shell itself wait, on its stdin: forking Python takes longer than a short job.

    Return its PID, or 0 if this host or this line needs `fork`.
    """
    if limits.limit_cpu_time:  # This process may have used more, and would be ended.
        return 0
    limits.apply()
    try:
        return os.posix_spawn(
            SHELL,
            [SHELL, b"-c", _GATE + line],
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, one, to) for to, one in enumerate(streams)],
            setsid=True,
            setsigdef=_IGNORED_BY_PYTHON,
        )
    except (AttributeError, NotImplementedError, OSError):
        return 0
    finally:
        limits.apply(undo=True)


def fork(
    argv: "list[bytes]",
    environment: "dict[bytes, bytes]",
    limits: Limits,
    streams: "list[int]",
    has_terminal: bool,
) -> "tuple[int, int, int]":
    """Return its PID, its gate, and a pipe that closes at its exec.

    A byte comes through that pipe if the exec failed, and PATH was not the cause.
    """
    until_go, gate = os.pipe()
    exec_seen, until_exec = os.pipe()
    pid = os.fork()
    if pid:
        os.close(until_go)
        os.close(until_exec)
        return pid, gate, exec_seen
    status = 126
    try:
        for number in (*ENDING_SIGNALS, CANCEL_SIGNAL, *_IGNORED_BY_PYTHON):
            signal.signal(number, signal.SIG_DFL)
        os.setsid()
        for target, descriptor in enumerate([*streams, until_go, until_exec]):
            os.dup2(descriptor, target, inheritable=target < 3)
        os.closerange(5, 1024)  # Other jobs' pipes would stay open while this one waits.
        if has_terminal:
            import fcntl
            import termios

            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        if os.read(3, 1):
            limits.apply()
            failure = _execute(argv, environment)
            status, reason = failure or (127, os.strerror(errno.ENOENT))
            os.write(4, b"!" * bool(failure or b"/" in argv[0]))
            os.write(2, os.fsencode(f"rschedule: cannot run {os.fsdecode(argv[0])!r}: {reason}\n"))
    finally:
        os._exit(status)


def _first_line(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(256).rstrip(b"\n")
    except OSError:
        return b"\0"


def _execute(argv: "list[bytes]", environment: "dict[bytes, bytes]") -> "tuple[int, str] | None":
    """As execvp(3). Return an exit status and a reason, or None if there is no such file."""
    name, failure = argv[0], None
    for folder in [b""] if b"/" in name else environment.get(b"PATH", b"/bin:/usr/bin").split(b":"):
        path = os.path.join(folder, name)
        try:
            os.execve(path, argv, environment)
        except OSError as error:
            if error.errno == errno.ENOEXEC and b"\0" not in _first_line(path):
                return _execute([SHELL, os.path.join(b".", path), *argv[1:]], environment)
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = failure or (126, os.strerror(error.errno or 0))
            elif os.path.isfile(path):
                failure = failure or (127, _missing_interpreter(_first_line(path)))
    return failure


def _missing_interpreter(line: bytes) -> str:
    if not line.startswith(b"#!"):
        return "this host lacks the loader that it was built for"
    name = os.fsdecode(line[2:].replace(b"\t", b" ").lstrip(b" ").partition(b" ")[0])
    hint = "; the script has Windows line ends" if name.endswith("\r") else ""
    return f"its interpreter {name!r} does not exist{hint}"
