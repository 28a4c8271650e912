"""The spool's directory, and waking its process. Each command about jobs imports this."""

from __future__ import annotations

import errno
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress

# An ended entry, with its environment, is kept for `rerun` over this many midnights (UTC).
KEPT_DAYS = 7
_LONGEST_LOG = 1_000_000
# These describe the job that started the process, or are one entry's own.
_NOT_INHERITED = ("SCHEDLOAD_JOB_ID", "SCHEDLOAD_RANK", "SCHEDLOAD_TOKEN")


def _day(days_ago: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(time.time() - days_ago * 86400))


class Folder:
    """An entry is a file: `waiting/TIME.ID` until its plan has ended, and then `ended/DAY/ID`."""

    def __init__(self, path: str | None = None) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        # Machines may share a home.
        own = os.path.join(state, "schedload", "spool", socket.gethostname().lower())
        self.path = os.path.abspath(path or own)
        self.waiting, self._ended = self.file("waiting"), self.file("ended")
        self.pipe, self.log = self.file("wake"), self.file("spool.log")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    @property
    def is_own(self) -> bool:
        """Under sudo the home may be another user's, whose jobs must not run as root."""
        path = self.path
        while not os.path.exists(path):
            path = os.path.dirname(path)
        # Only root can make it in a directory that is closed to others.
        return os.stat(path).st_uid == os.geteuid() or (path != self.path and os.geteuid() != 0)

    def make(self) -> None:
        if not self.is_own:
            raise PermissionError(errno.EPERM, "it is another user's", self.waiting)
        os.makedirs(self.path, 0o700, exist_ok=True)
        if os.stat(self.path).st_mode & 0o077:
            os.chmod(self.path, 0o700)
        os.makedirs(self.waiting, 0o700, exist_ok=True)

    def waiting_path(self, name: str) -> str:
        return os.path.join(self.waiting, name)

    def _names(self) -> Iterator[str]:
        with suppress(OSError), os.scandir(self.waiting) as found:
            yield from (
                one.name for one in found if one.is_file() and not one.name.endswith(".new")
            )

    def names(self) -> list[str]:
        """Of the entries that have not ended, oldest first."""
        return sorted(self._names())

    def has_work(self) -> bool:
        return any(self._names())

    def ended_path(self, plan_id: str) -> str:
        """Where an entry that ends now goes."""
        os.makedirs(today := os.path.join(self._ended, _day(0)), 0o700, exist_ok=True)
        return os.path.join(today, plan_id)

    def find_ended(self, plan_id: str) -> str | None:
        paths = (os.path.join(self._ended, _day(ago), plan_id) for ago in range(KEPT_DAYS))
        return next(filter(os.path.exists, paths), None)

    def find(self, plan_id: str) -> str | None:
        """The path of an entry, whether or not it has ended."""
        waiting = (self.waiting_path(one) for one in self._names() if one.endswith("." + plan_id))
        return next(waiting, None) or self.find_ended(plan_id)

    def retire(self, name: str) -> None:
        try:
            os.rename(self.waiting_path(name), self.ended_path(name.rpartition(".")[2] or name))
        except OSError:  # The disk is full.
            with suppress(OSError):
                os.unlink(self.waiting_path(name))

    def forget_old(self) -> None:
        with suppress(OSError):
            for day in os.listdir(self._ended):
                if day <= _day(KEPT_DAYS):
                    import shutil

                    shutil.rmtree(os.path.join(self._ended, day))

    def wake(self, name: str = "") -> bool:
        """Tell the process of an entry, or else start it. Say whether it was running."""
        try:
            pipe = os.open(self.pipe, os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno not in (errno.ENXIO, errno.ENOENT):
                raise
            self._start()
            return False
        with suppress(OSError):  # It is stopped, or is leaving. Either way it will look again.
            os.write(pipe, name.encode() + b"\n")
        os.close(pipe)
        return True

    def _start(self) -> None:
        import subprocess

        from schedload._jobs.wrapper.processes import SPOOL_MODULE

        environment = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
        argv = [sys.executable, "-Pm", SPOOL_MODULE, self.path]
        is_long = os.path.exists(self.log) and os.path.getsize(self.log) > _LONGEST_LOG
        with open(self.log, "wb" if is_long else "ab") as log:
            nothing = subprocess.DEVNULL
            subprocess.run(
                argv, stdin=nothing, stdout=log, stderr=log, cwd="/", env=environment,
                start_new_session=True, check=False,
            )  # fmt: skip


def revive() -> None:
    """Start this user's spool on this machine, if it has work and no process."""
    if os.name == "posix" and os.path.isdir((folder := Folder()).path) and folder.is_own:
        folder.forget_old()
        with suppress(OSError):
            if folder.has_work():
                folder.wake()
