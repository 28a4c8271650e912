"""Getting a host ready for a job: logging in, sending the settings, and reading the answer."""

from __future__ import annotations

import os
import shutil
import threading
from collections.abc import Callable, Mapping
from time import sleep
from typing import TYPE_CHECKING

from schedload._client.owned_hold import OwnedHold
from schedload._jobs.environment import slot_variables
from schedload._jobs.job import StartError
from schedload._jobs.ssh_options import ssh_argv
from schedload._jobs.ssh_transport import RUNNER, ConnectionBroken, WrapperConnection
from schedload._jobs.wrapper import frames
from schedload._model.errors import UsageError
from schedload._model.text import printable

if TYPE_CHECKING:
    from schedload._jobs.job import Context, Job
    from schedload._model.messages import CopyStart


# Long enough to type a password, and for a host that is swapping to answer.
READY_SECONDS = 60
SILENCE_SECONDS = 120
# By default sshd starts to drop connections when ten are logging in at once.
_LOGINS_AT_ONCE = 8
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 4
_PATH_HINT = (
    "status 127 means that a program was not found, and your PATH did not follow the job;"
    " pass it with --env PATH, or all of your environment with --env-all"
)

_logins: dict[str, threading.Semaphore] = {}


def _frames(settings: Mapping[int, str | bytes | None], number: int) -> bytes:
    return b"".join(
        frames.frame(kind, os.fsencode(body), number)
        for kind, body in settings.items()
        if body is not None
    )


def _joined(variables: Mapping[str, str]) -> str:
    return "\0".join(f"{name}={value}" for name, value in variables.items())


def window_size(window: os.terminal_size) -> bytes:
    return b"%d %d" % (window.columns, window.lines)


def log_path(job: Job, rank: int) -> bytes | None:
    return os.fsencode(f"{job.log}.{rank}" if rank else job.log) if job.log else None


def login_settings(context: Context, *, is_local: bool) -> bytes:
    """The frames that apply to each job that a wrapper prepares after them."""
    settings: dict[int, str | bytes | None] = {
        frames.DIRECTORY: context.cwd,
        frames.INHERITED: context.inherited if is_local else None,
        frames.VARIABLES: _joined({**context.env, "PWD": context.cwd}),
        frames.UMASK: str(context.umask),
        frames.LIMITS: context.limits,
    }
    return _frames(settings, frames.LOGIN)


def job_settings(job: Job, hold: OwnedHold, rank: int, number: int, *, is_local: bool) -> bytes:
    """The frames that have a wrapper prepare this as its job `number`."""
    variables = slot_variables(hold, rank) | {"SCHEDLOAD_JOB_ID": job.id}
    has_path = is_local or job.is_interactive or "PATH" in job.context.env
    settings = {
        frames.ARGUMENTS: "\0".join(job.argv),
        frames.VARIABLES: _joined(variables),
        frames.CPU_SET: variables["SCHEDLOAD_CPU_SET"] or None,
        frames.TIMEOUT: None if job.timeout is None else str(job.timeout),
        frames.RECEIPT: job.receipt,
        frames.OUTPUT_DIR: "" if job.has_output_dir else None,
        frames.WINDOW: window_size(job.window) if job.window else None,
        frames.LOG: log_path(job, rank),
        frames.NO_INPUT: None if job.has_input else "",
        frames.PATH_HINT: None if has_path else _PATH_HINT,
        frames.PREPARE: "",
    }
    return _frames(settings, number)


def overridden(job: Job, hold: OwnedHold, rank: int) -> list[str]:
    """A warning for each variable that the user passed, and that the slot gives another value."""
    passed = job.context.env
    return [
        f"{name} is {value!r} on {hold.slots[rank]['host']}, not the {passed[name]!r} that you"
        " passed: it describes what the job holds" + "; ask with --gpus" * name.startswith("CUDA")
        for name, value in slot_variables(hold, rank).items()
        if passed.get(name, value) != value
    ]


def go_body(reporter: tuple[str, int, str] | None) -> bytes:
    return " ".join(map(str, reporter or ())).encode()


def cannot_start(host: str, broken: ConnectionBroken) -> StartError:
    message = f"cannot start a job on {host}: {broken}"
    return StartError(message, is_hosts_fault=broken.is_hosts_fault)


def log_in(
    context: Context, host: str, address: str | None, opened: Callable[[WrapperConnection], bool]
) -> WrapperConnection:
    """Return once the wrapper has answered. Raises StartError.

    `opened` is given each connection that is tried, and says whether it is still wanted.
    """
    if address and not shutil.which(context.ssh[0]):
        raise UsageError(f"there is no program {context.ssh[0]}; name your ssh with --ssh")

    def greeted(login: list[str] | None) -> WrapperConnection:
        connection = WrapperConnection(login, RUNNER)
        connection.send(login_settings(context, is_local=not address))
        try:
            if not opened(connection):
                raise ConnectionBroken("the job was called off", False)
            connection.await_greeting(READY_SECONDS)
        except ConnectionBroken:
            connection.close()
            raise
        return connection

    pause, tries = _FIRST_PAUSE_SECONDS, 1
    while True:
        try:
            with _logins.setdefault(host, threading.Semaphore(_LOGINS_AT_ONCE)):
                return greeted(ssh_argv(context.ssh, address, share=True) if address else None)
        except ConnectionBroken as broken:
            if tries >= broken.tries:
                raise cannot_start(host, broken) from None
        # At random, so that those that sshd dropped together do not return together.
        seconds = pause * (1 + os.urandom(1)[0]) / 256
        sleep(seconds)
        pause, tries = min(2 * pause, _LONGEST_PAUSE_SECONDS), tries + 1


def read_answer(kind: int, body: bytes, host: str, job: Job, rank: int) -> CopyStart:
    """Raises StartError if the host is not ready."""
    if kind != frames.READY:
        # One user's missing directory must not count against the host.
        cause = "no_directory" if kind == frames.NO_DIRECTORY else ""
        raise StartError(
            f"{host} {printable(os.fsdecode(body))}", is_hosts_fault=False, cause=cause
        )
    namespace, *words = body.decode().split()
    uid, pid, born, session, session_born = map(int, words[:5])
    start: CopyStart = {
        "rank": rank,
        "namespace": namespace,
        "uid": uid,
        "pid": pid,
        "born": born,
        "session": session,
        "session_born": session_born,
    }
    if path := log_path(job, rank):
        start["log"] = {"path": path, "inode": words[5], "offset": int(words[6])}
    return start
