"""What is to be run, and what it is told of its slot."""

from __future__ import annotations

import math
import os
import shlex

from schedload._model.errors import RefusedError, UsageError
from schedload._model.text import MAX_TEXT, encodable
from schedload._model.units import brief

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from schedload._client.api import ChooserApi
    from schedload._client.keyword_types import PathOrText
    from schedload._client.owned_hold import OwnedHold

# Without those that are easily misread.
_ID_LETTERS, _ID_DIGITS = "abcdefghjkmnpqrstuvwxyz", "23456789"
_ID_LENGTH = 10


def new_id() -> str:
    """Random, so that it needs no chooser. It starts with a letter, so it reads as no number."""
    number = int.from_bytes(os.urandom(16))
    characters = []
    for alphabet in [_ID_LETTERS] + [_ID_LETTERS + _ID_DIGITS] * (_ID_LENGTH - 1):
        number, index = divmod(number, len(alphabet))
        characters.append(alphabet[index])
    return "".join(characters)


class StartError(RefusedError):
    """The job did not begin, so it is safe to try elsewhere."""

    def __init__(self, message: str, *, is_hosts_fault: bool) -> None:
        super().__init__(message)
        self.is_hosts_fault = is_hosts_fault


class HoldLapsed(RefusedError):
    """The hold ended before the job could start under it."""


class ConnectionLostError(RefusedError):
    """The connection broke after the job was started, so its result is unknown."""


class Job:
    __slots__ = (
        "id", "command", "argv", "ssh", "env", "cwd", "timeout", "window", "receipt",
        "has_output_dir", "log",
    )  # fmt: skip

    def __init__(
        self,
        argv: Sequence[str],
        ssh: list[str],
        *,
        env: Mapping[str, str],
        cwd: str,
        timeout: float | None,
        command: str | None = None,
    ) -> None:
        if not argv or not argv[0]:
            raise UsageError("the command to run is empty")
        for word in (*argv, *env, *env.values(), cwd):
            if "\0" in word:
                raise UsageError(f"{brief(word)} holds a NUL, which no program can be given")
        for name in env:
            if not name or "=" in name:
                raise UsageError(f"{brief(name)} cannot be the name of an environment variable")
        self.id = new_id()
        # As listings show it.
        self.command = encodable((command or shlex.join(argv))[:MAX_TEXT])
        self.argv = argv
        self.ssh = ssh
        self.env = env
        self.cwd = cwd
        self.timeout = timeout
        # The size of its terminal, if it is to have one.
        self.window: os.terminal_size | None = None
        # A file to which the wrapper writes the job's ending, in case this process has died.
        self.receipt: str | None = None
        self.has_output_dir = False
        # Where its output goes, if it is detached.
        self.log: str | None = None

    @property
    def labels(self) -> dict[str, str]:
        """The keywords that tie a request to this job."""
        return {"job_id": self.id, "command": self.command}


def ssh_command(api: ChooserApi, given: PathOrText | None) -> list[str]:
    """Text is split as a shell would split it. A path object names one program."""
    if isinstance(given, os.PathLike):
        return [os.fsdecode(given)]
    text = (
        os.fsdecode(given or "") or os.environ.get("SCHEDLOAD_SSH") or api.configured_ssh or "ssh"
    )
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


def passed_variables(words: Iterable[str]) -> dict[str, str]:
    """The values of `--env NAME` and `--env NAME=VALUE`."""
    variables = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals and name not in os.environ:
            raise UsageError(f"--env {name}: it is not set here; export it, or write {name}=VALUE")
        variables[name] = value if equals else os.environ[name]
    return variables


def slot_variables(hold: OwnedHold, rank: int) -> dict[str, str]:
    slot = hold.slots[rank]
    variables = {
        "SCHEDLOAD_HOST": slot["host"],
        "SCHEDLOAD_HOLD_KEY": hold.key,
        "SCHEDLOAD_COUNT": str(len(hold.slots)),
        "SCHEDLOAD_RANK": str(rank),
        "SCHEDLOAD_HOST_RANK": str(hold.hostnames[:rank].count(slot["host"])),
        "SCHEDLOAD_CPUS": str(max(1, math.ceil(slot["load"]))),
        "SCHEDLOAD_CPU_SET": ",".join(map(str, slot.get("cpu_set", ()))),
    }
    if "cuda" in slot:
        variables |= {"CUDA_VISIBLE_DEVICES": slot["cuda"], "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return variables
