"""A child process with three pipes. Importing `subprocess` would add a tenth to a short `run`."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Sequence
from io import FileIO
from weakref import WeakSet

from schedload._jobs.wrapper.processes import own_environment

# Closing these tells another process that we have gone, so a forked child must not keep them.
own_pipes: WeakSet[FileIO] = WeakSet()


def _close_in_child() -> None:
    for pipe in list(own_pipes):
        pipe.close()


os.register_at_fork(after_in_child=_close_in_child)


class Child:
    """Close the pipes, and have one thread call `reap`."""

    def __init__(self, argv: Sequence[str], *, new_session: bool = False) -> None:
        (its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr) = (os.pipe() for _ in "012")
        self.stdin = open(stdin, "wb", 0)  # noqa: SIM115
        self.stdout, self.stderr = (open(one, "rb", 0) for one in (stdout, stderr))  # noqa: SIM115
        own_pipes.update((self.stdin, self.stdout))
        theirs = its_stdin, its_stdout, its_stderr
        try:
            self._pid = os.posix_spawnp(
                argv[0],
                list(argv),
                own_environment(),
                file_actions=[(os.POSIX_SPAWN_DUP2, one, to) for to, one in enumerate(theirs)],
                setsid=new_session,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        self.has_ended = threading.Event()
        self.status = 0

    def reap(self) -> None:
        try:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        except ChildProcessError:
            pass  # The calling program ignores SIGCHLD.
        self.has_ended.set()

    def signal(self, number: int) -> None:
        try:
            if not self.has_ended.is_set():
                os.kill(self._pid, number)
        except ProcessLookupError:
            pass
