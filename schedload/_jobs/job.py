"""What is to be run, and the errors that keep it from running to its end."""

from __future__ import annotations

import marshal
import os
import shlex
import signal
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold
from schedload._client.requests import enclosing_job
from schedload._jobs import environment
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.context import matching, platform
from schedload._model.command_lines import program_of_process, words_without_env_values
from schedload._model.errors import RefusedError, UsageError
from schedload._model.text import MAX_TEXT
from schedload._model.units import (
    brief,
    format_duration,
    is_endless,
    parse_duration,
    parse_time_limit,
)
from schedload._system.program import complain

if TYPE_CHECKING:
    from schedload._client.keyword_types import PathOrText
    from schedload._model.messages import Runner, Slot

DEFAULT_GRACE = 30
USE_SYNC = "With --sync, a job runs in a copy of this directory"
_AN_INSTANT = 1e-6
_PROGRAM_LENGTH = 60


class StartError(RefusedError):
    """The job did not begin, so it is safe to try elsewhere."""

    def __init__(self, message: str, *, is_hosts_fault: bool, cause: str = "") -> None:
        super().__init__(message, cause=cause)
        self.is_hosts_fault = is_hosts_fault


class HoldLapsed(RefusedError):
    """The hold ended before the job could start under it."""


class RunnerLeft(HoldLapsed):
    """A runner or a login that had worked was found to have ended. The job did not begin."""


class ConnectionLostError(RefusedError):
    """The job began, and its result is unknown. Unless it `has_gone`, it may still run."""

    def __init__(self, message: str, *, is_hosts_fault: bool, has_gone: bool) -> None:
        super().__init__(message)
        self.is_hosts_fault, self.has_gone = is_hosts_fault, has_gone


def warn(message: object) -> None:
    complain("rschedule", message)


def packed(value: Any) -> bytes:
    """The body of a frame for a host."""
    return marshal.dumps(value, frames.MARSHAL_VERSION)


class Sync(TypedDict):
    """What `--sync` has made of a directory at a submission."""

    tree: str
    top: str
    # Names the marks of the files that are not in the tree, and that a fetch might replace.
    others: str
    # What is to be fetched, from `top`. That is done at the job's end only if `top` is here.
    patterns: list[str]
    fetches_here: bool


class Context(NamedTuple):
    """How jobs reach their hosts, and what they all take there from this process."""

    ssh: tuple[str, ...]
    # Jobs share a login only if this is the same. It is the environment of one on this machine.
    login: tuple[tuple[bytes, bytes], ...]
    cwd: str
    variables: environment.Variables
    # Whether `variables` has a name that a slot may set too.
    may_clash: bool
    umask: int
    frame: bytes
    sync: Sync | None = None
    # It keeps the tree of `sync` from being removed.
    keeper: object = None


def current_context(
    api: ChooserApi,
    ssh: Sequence[str],
    cwd: str,
    *,
    env_all: bool | None,
    words: Sequence[str] = (),
    settings: Mapping[bytes, bytes] | None = None,
) -> Context:
    """`words` are those of `--env`. `env_all` is None if the user has not said."""
    defaults = tuple(api.config.get("env", ()))
    if env_all is None:
        env_all = api.config.get("env_all", True)
    return _context(
        (*ssh,),
        cwd,
        ("*", *defaults) if env_all else defaults,
        (*words,),
        (*(settings or {}).items(),),
        environment.OF_A_LOGIN if env_all else b"*",
        (*os.environb.items(),),
        environment.current_umask(),
        environment.soft_limits(),
    )


@lru_cache(maxsize=8)  # Thousands of submitted jobs mostly have one context.
def _context(
    ssh: tuple[str, ...],
    cwd: str,
    defaults: tuple[str, ...],
    words: tuple[str, ...],
    settings: tuple[tuple[bytes, bytes], ...],
    from_login: bytes,
    here: tuple[tuple[bytes, bytes], ...],
    umask: int,
    limits: tuple[tuple[str, int | None], ...],
) -> Context:
    variables, search_paths = environment.passed_variables(dict(here), defaults, words)
    variables |= environment.without_defaults(dict(settings))
    environment.check_variables(search_paths | variables)
    check_words([cwd])
    sent = {
        "directory": os.fsencode(cwd),
        "variables": variables | {b"PWD": os.fsencode(cwd)},
        "from_login": from_login,
        "search_paths": search_paths,
        "search_path_names": environment.SEARCH_PATHS,
        "platform": platform(),
        "umask": umask,
        "limits": dict(limits),
    }
    return context_of(ssh, environment.local_login(dict(here)), sent)


def context_of(ssh: Sequence[str], login: environment.Variables, sent: dict[str, Any]) -> Context:
    """`sent` is what its frame holds."""
    cwd, variables = os.fsdecode(sent["directory"]), sent["variables"]
    may_clash = bool(matching(variables, environment.ONLY_BY_NAME + b"CUDA_*"))
    umask, sync = sent["umask"], sent.get("sync")
    return Context((*ssh,), (*login.items(),), cwd, variables, may_clash, umask, packed(sent), sync)


def with_sync(context: Context, sync: Sync, cwd: str) -> Context:
    sent = marshal.loads(context.frame) | {"sync": sync, "directory": os.fsencode(cwd)}
    return context._replace(cwd=cwd, frame=packed(sent), sync=sync)


def check_words(words: Iterable[str]) -> None:
    for word in words:
        if "\0" in word:
            raise UsageError(f"{brief(word)} holds a NUL, which no program can be given")


def parse_signal(value: object, what: str) -> str:
    """A name such as USR1, or a number. The result is a name such as SIGUSR1."""
    text = str(int(value) if isinstance(value, int) else value).strip().upper()
    by_number = {str(int(one)): one.name for one in signal.Signals}
    name = by_number.get(text, "SIG" + text.removeprefix("SIG"))
    if name not in signal.Signals.__members__:
        raise UsageError(f"{what} must name a signal, such as USR1 or TERM, not {brief(value)}")
    return name


def parse_warning(value: object, what: str) -> tuple[str, float]:
    """A signal, and how long before the time limit it is sent."""
    name, at, time = str(value).partition("@")
    if not at:
        raise UsageError(f"{what} must be a signal and a time, as in USR1@2m, not {brief(value)}")
    return parse_signal(name, what), parse_time_limit(time, what)


class Timing(NamedTuple):
    timeout: float | None = None
    # From TERM to KILL.
    grace: float = DEFAULT_GRACE
    warning: tuple[str, float] | None = None
    # Whether its user asked for no limit, so that the farm's default does not apply.
    is_unlimited: bool = False

    @property
    def time_limit(self) -> float | None:
        """As a chooser takes it: None if none was given, and 0 for no limit."""
        if self.timeout is None:
            return 0 if self.is_unlimited else None
        return self.timeout or _AN_INSTANT


def read_timing(timeout: object, grace: object, warning: object) -> Timing:
    """From what the user gave, each of which may be None."""
    timing = Timing(
        None if timeout is None or is_endless(timeout) else parse_duration(timeout, "timeout"),
        DEFAULT_GRACE if grace is None else parse_duration(grace, "grace"),
        None if warning is None else parse_warning(warning, "signal"),
        is_endless(timeout),
    )
    if timing.warning and timing.timeout is None:
        raise UsageError(f"signal {warning} warns a job of its time limit, so it needs a timeout")
    if timing.warning and timing.timeout is not None and timing.warning[1] >= timing.timeout:
        limit = format_duration(timing.timeout)
        raise UsageError(f"signal {warning} needs a time that is shorter than the timeout, {limit}")
    return timing


class Job(NamedTuple):
    id: str
    # As listings show it.
    command: str
    argv: Sequence[bytes]
    context: Context
    timing: Timing
    # A line for bash. If there is an `argv` too, that is the same command with no shell.
    line: bytes = b""
    has_input: bool = False
    # The size of its terminal, if it is to have one.
    window: os.terminal_size | None = None
    # Whether it is a login shell, whose status says nothing of its host.
    is_interactive: bool = False
    has_output_dir: bool = False
    # Whether it outlives its submitter; and then, unless it is a batch's, where its output goes.
    is_detached: bool = False
    log: str | None = None
    # Whether its other copies are ended when one fails.
    fails_fast: bool = False
    # Its number in an array.
    array_index: int | None = None
    # Whether its output goes to files, so that Python's should not wait in a buffer.
    is_logged: bool = False
    # Whether the submitter must hear that it has started.
    is_awaited: bool = False
    # Whether its user is told of results that nobody has asked for.
    names_results: bool = False
    # The runner of a job whose directory and environment it takes, and with which it ends.
    beside: Runner | None = None

    @property
    def has_results_to_fetch(self) -> bool:
        sync = self.context.sync
        return bool(sync and sync["fetches_here"] and (sync["patterns"] or self.log))

    def log_path(self, rank: int) -> bytes | None:
        return os.fsencode(f"{self.log}.{rank}" if rank else self.log) if self.log else None

    def settings(self, own: dict[str, str], slot: Slot, rank: int = 0) -> dict[str, Any]:
        """What a runner is told of one copy, apart from its hold. `own` are its variables."""
        if self.array_index is not None:
            own["SCHEDLOAD_INDEX"] = str(self.array_index)
        return {
            "id": own["SCHEDLOAD_JOB_ID"].encode(),
            "rank": rank,
            "argv": list(self.argv),
            "line": self.line,
            "variables": {name.encode(): value.encode() for name, value in own.items()},
            "defaults": environment.defaults_for(slot, is_logged=self.is_logged),
            "cpus": slot.get("cpu_set"),
            "mem": slot.get("mem", 0),
            "gpus": slot.get("gpus", []),
            "parent": b"-",
            "warning": self.timing.warning,
            "daemons": frames.KEEP,
            "is_interactive": self.is_interactive,
            "is_detached": self.is_detached,
            "has_input": self.has_input,
            "window": self.window and window_frame(self.window),
            "has_output_dir": self.has_output_dir,
            "log": self.log_path(rank),
            "names_results": self.names_results,
            "beside": self.beside,
            "says_started": self.is_awaited or self.has_input,
        }

    def held_settings(self, job_id: str, tries: int, hold: OwnedHold, rank: int) -> dict[str, Any]:
        """`tries` have begun before this one."""
        slot, own = hold.slots[rank], environment.slot_variables(hold, rank)
        own |= {"SCHEDLOAD_JOB_ID": job_id, "SCHEDLOAD_TRY": str(tries + 1)}
        settings = self.settings(own, slot, rank)
        settings["parent"] = (hold.options.get("parent") or "-").encode()
        # A counter may be held by another slot of the hold, on a host where nothing runs.
        if slot.keys() & {"gpus", "cpu_set"} or any("use" in one for one in hold.slots):
            settings["daemons"] = frames.AWAIT if self.is_interactive else frames.END
        return settings

    def overridden(self, hold: OwnedHold, rank: int) -> Iterable[str]:
        """A warning for each variable that the user passed, and the slot gives another value."""
        for name, value in environment.slot_variables(hold, rank).items():
            passed = os.fsdecode(self.context.variables.get(name.encode(), value))
            if passed != value:
                hint = "; ask with --gpus" if name.startswith("CUDA") else ""
                yield (
                    f"{name} is {value!r} on {hold.slots[rank]['host']}, not the {passed!r} that"
                    f" you passed: it describes what the job holds{hint}"
                )


def command_and_argv(words: Sequence[str]) -> tuple[str, list[bytes]]:
    if not words or not words[0]:
        raise UsageError("the command to run is empty")
    check_words(words)
    return shlex.join(words_without_env_values(words))[:MAX_TEXT], list(map(os.fsencode, words))


def window_frame(window: os.terminal_size) -> bytes:
    return b"%d %d" % (window.columns, window.lines)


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
        warn(f"--cwd {given}: there is no such directory here")
    return path


def job_request(given: dict[str, Any], program: str) -> dict[str, Any]:
    """The keywords for every try at a job. Work that is detached must have a `parent` of None."""
    # Everybody can read the name, and by mistake `program` may be a whole command.
    if (first := program_of_process(program)) != program and not os.path.isfile(program):
        program = first
    defaults = {"allow_none": True, "program": os.path.basename(program)[:_PROGRAM_LENGTH] or None}
    return defaults | enclosing_job() | given | {"real": True, "job": os.urandom(8).hex()}
