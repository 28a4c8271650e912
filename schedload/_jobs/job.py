"""What is to be run, and where."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from schedload._client.api import ChooserApi
from schedload._jobs.environment import check_variables, current_umask, soft_limits
from schedload._jobs.wrapper.processes import own_environment
from schedload._model.errors import RefusedError, UsageError
from schedload._model.text import MAX_TEXT
from schedload._model.units import brief
from schedload._system.ids import new_id
from schedload._system.program import complain

if TYPE_CHECKING:
    from schedload._client.keyword_types import PathOrText
    from schedload._model.messages import CopyStart, JobStart


class StartError(RefusedError):
    """The job did not begin, so it is safe to try elsewhere."""

    def __init__(self, message: str, *, is_hosts_fault: bool, cause: str = "") -> None:
        super().__init__(message, cause=cause)
        self.is_hosts_fault = is_hosts_fault


class HoldLapsed(RefusedError):
    """The hold ended before the job could start under it."""


class ConnectionLostError(RefusedError):
    """The connection broke after the job was started, so its result is unknown."""


class Context:
    """How jobs reach their hosts, and what they all take there from this process as it is now."""

    __slots__ = ("ssh", "env", "cwd", "umask", "limits", "inherited")

    def __init__(self, ssh: list[str], env: Mapping[str, str], cwd: str) -> None:
        check_variables(env)
        _check_words([cwd])
        self.ssh = list(ssh)
        self.env = env
        self.cwd = cwd
        self.umask = current_umask()
        self.limits = soft_limits()
        # For a job on this machine.
        self.inherited = b"\0".join(map(b"=".join, own_environment().items()))

    def __eq__(self, other: object) -> bool:
        return self is other or all(
            getattr(self, name) == getattr(other, name, None) for name in self.__slots__
        )


def _check_words(words: Iterable[str]) -> None:
    for word in words:
        if "\0" in word:
            raise UsageError(f"{brief(word)} holds a NUL, which no program can be given")


class Job:
    __slots__ = (
        "id", "command", "argv", "context", "timeout", "window", "receipt", "has_output_dir", "log",
        "has_input", "is_interactive",
    )  # fmt: skip

    def __init__(
        self,
        argv: Sequence[str],
        context: Context,
        *,
        timeout: float | None,
        command: str | None = None,
        job_id: str | None = None,
    ) -> None:
        if not argv or not argv[0]:
            raise UsageError("the command to run is empty")
        _check_words(argv)
        self.id = job_id or new_id()
        # As listings show it.
        self.command = (command or shlex.join(argv))[:MAX_TEXT]
        self.argv = argv
        self.context = context
        self.timeout = timeout
        self.has_input = True
        # Whether it is a login shell, whose status says nothing of its host or its PATH.
        self.is_interactive = False
        # The size of its terminal, if it is to have one.
        self.window: os.terminal_size | None = None
        # A file to which the wrapper writes the job's ending, in case this process has died.
        self.receipt: str | None = None
        self.has_output_dir = False
        # Where its output goes, if it is detached.
        self.log: str | None = None

    @property
    def labels(self) -> dict[str, object]:
        """The keywords that tie a request to this job."""
        return {"job_id": self.id, "command": self.command, "time_limit": self.timeout}

    def start(self, copies: list[CopyStart]) -> JobStart:
        return {
            "id": self.id,
            "command": self.command,
            "serial": 0,
            "detached": self.log is not None,
            "copies": copies,
        }


def ssh_command(api: ChooserApi, given: PathOrText | None) -> list[str]:
    """Text is split as a shell would split it. A path object names one program."""
    if isinstance(given, os.PathLike):
        return [os.fsdecode(given)]
    text = os.fsdecode(given or "") or os.environ.get("SCHEDLOAD_SSH") or api.config.get("ssh", "")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UsageError(f"cannot read the ssh command {brief(text)}: {error}") from None
    return words or ["ssh"]


def current_directory() -> str:
    """Prefer $PWD: the path behind a symlink or an automount may not exist on other hosts."""
    try:
        real = os.getcwd()
    except FileNotFoundError:
        raise UsageError("the current directory no longer exists") from None
    named = os.environ.get("PWD", "")
    return named if os.path.isabs(named) and os.path.realpath(named) == real else real


def directory_to_enter(given: str | None) -> str:
    """The value of `--cwd`. An absolute path may exist only on the hosts."""
    if given is None:
        return current_directory()
    if not given:
        raise UsageError("--cwd must name a directory")
    given = os.path.expanduser(given)
    path = given if os.path.isabs(given) else os.path.join(current_directory(), given)
    path = os.path.normpath(path)
    if not os.path.isdir(path) and not os.path.isabs(given):
        raise UsageError(f"--cwd {given}: there is no directory {path}")
    if not os.path.isdir(path):
        complain("rschedule", f"--cwd {given}: there is no such directory here")
    return path
