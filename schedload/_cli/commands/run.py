"""`rschedule run` and `rschedule shell`."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from schedload._cli.call import Call, WaitLine
from schedload._cli.detaching import Background
from schedload._cli.parse import flag
from schedload._client import starting
from schedload._client.blocking import block
from schedload._jobs.job import Job
from schedload._jobs.launch import Launcher, job_request, warn
from schedload._jobs.signals import Forwarding, raw_terminal, window_size
from schedload._jobs.ssh_options import is_ssh
from schedload._jobs.streams import Streams, reader, writer
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.text import MAX_TEXT
from schedload._model.units import brief

if TYPE_CHECKING:
    from schedload._model.messages import EndedSubmission, Waiting

# The job reads SHELL on its host, where sshd has set it.
_LOGIN_SHELL = ["/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}" -l']


def _check_options(values: dict[str, Any]) -> None:
    several = values.get("count", 1) > 1
    if values.get("t") and (several or "quorum" in values):
        raise UsageError("-t gives a terminal to one job, so it cannot go with --count or --quorum")
    if "quorum" in values and several:
        raise UsageError("give only one of --count and --quorum")
    for name in ("compare", "compare_with", "max_replicas"):
        if name in values and "quorum" not in values:
            raise UsageError(f"{flag(name)} needs --quorum")
    if "compare" in values and "compare_with" in values:
        raise UsageError("give only one of --compare and --compare-with")
    if values.get("detach") and (values.get("t") or "quorum" in values):
        raise UsageError(
            "-t and --quorum need this command to stay, so they cannot go with --detach"
        )
    if "log" in values and not values.get("detach"):
        raise UsageError("--log needs --detach")
    if values.get("log") == "":
        raise UsageError("--log must name a file")


def _job(call: Call, argv: list[str], *, has_terminal: bool) -> Job:
    job = Job(argv, call.job_context(), timeout=call.values.get("timeout"))
    if has_terminal:
        job.window = window_size()
        if "TERM" in os.environ:
            job.context.env = {"TERM": os.environ["TERM"], **job.context.env}
    return job


def _run_copies(call: Call, job: Job, request: dict[str, Any]) -> int:
    launcher = Launcher(call.api, job, request, WaitLine())
    with block(launcher.ready()) as copies:
        with ExitStack() as stack:
            signals = stack.enter_context(Forwarding(copies.signal))
            copies.go()
            if job.window and os.isatty(0):
                stack.enter_context(raw_terminal(copies.processes[0].resize))
            endings = copies.relay_merged(Streams(reader(0), writer(1), writer(2)))
        # A signal, a cancellation or a shell's status says nothing about the host.
        if not (signals.ended_by or copies.was_cancelled or job.is_interactive):
            block(launcher.record(copies, endings))
    if copies.was_cancelled:
        by = block(call.api.ending_of(job.id)).get("cancelled_by")
        warn(f"job {job.id} was cancelled" + (f" by {by}" if by else ""))
    statuses = []
    for process, ending in zip(copies.processes, endings, strict=True):
        if isinstance(ending, Error) and signals.ended_by:  # The signal reached ssh too.
            return 128 + signals.ended_by
        if isinstance(ending, Error):
            raise ending
        if ending.timed_out:
            warn(f"the job on {process.host} was ended at its time limit of {job.timeout:g} s")
        statuses.append(ending.status)
    return next(filter(None, statuses), 0)


def _run_detached(call: Call, job: Job, request: dict[str, Any]) -> int:
    name = call.values.get("log") or f"schedload-{job.id}.log"
    log = job.log = os.path.join(job.context.cwd, name)
    background = Background(call, job.id)

    def leave_once_in_line(progress: Waiting) -> None:
        if "place" in progress and not background.has_left:
            # Warn now, since the job may wait hours before a host tries to open its log.
            if os.path.isdir(log) or not os.access(os.path.dirname(log), os.W_OK):
                warn(f"the log {log} cannot be written here; if not on its host, it will not start")
            background.leave(log)

    launcher = Launcher(call.api, job, request | {"detach": True}, nullcontext(leave_once_in_line))
    try:
        with block(launcher.ready()) as copies:
            copies.go()
            copies.leave_running()
    except Error as error:
        if background.has_left:
            why = "; ".join(str(one.args[0]) for one in (error, launcher.last_problem) if one)
            ended: EndedSubmission = {"id": job.id, "command": job.command}
            ended["message"] = why[:MAX_TEXT]
            block(starting.end_submission(call.api, ended, is_detached=True))
        raise
    background.leave(log)
    return 0


def _comparer(call: Call) -> list[str]:
    if (given := call.values.get("compare_with")) is None:
        return []
    try:
        words = [given] if shutil.which(given) else shlex.split(given)
    except ValueError as error:
        raise UsageError(f"cannot read --compare-with {brief(given)}: {error}") from None
    if not words or not shutil.which(words[0]):
        raise UsageError(f"--compare-with {brief(given)}: there is no such program here")
    return words


def _run_replicas(call: Call, job: Job, request: dict[str, Any]) -> int:
    from schedload._jobs.quorum import Quorum, replica_request, run_quorum

    size, get = call.values["quorum"], call.values.get
    quorum = Quorum(size, get("max_replicas", 2 * size), get("compare", []), _comparer(call))
    if quorum.max_replicas < size:
        raise UsageError("--max-replicas is below --quorum")
    job.has_output_dir = True
    return run_quorum(Launcher(call.api, job, replica_request(request), WaitLine()), quorum)


def run(call: Call) -> int:
    _check_options(call.values)
    job = _job(call, call.argument, has_terminal=bool(call.values.get("t")))
    if "quorum" in call.values:
        return _run(call, job, _run_replicas)
    return _run(call, job, _run_detached if call.values.get("detach") else _run_copies)


def shell(call: Call) -> int:
    job = _job(call, _LOGIN_SHELL, has_terminal=os.isatty(0))
    job.command, job.is_interactive = "(shell)", True
    if call.values.get("X"):
        if not is_ssh(job.context.ssh[0]):
            raise UsageError(f"-X is for ssh itself; have {job.context.ssh[0]} forward X11")
        job.context.ssh.append("-X")
    return _run(call, job, _run_copies)


def _run(call: Call, job: Job, how: Callable[[Call, Job, dict[str, Any]], int]) -> int:
    program = "shell" if job.is_interactive else job.argv[0]
    try:
        return how(call, job, job_request(call.request(), job.command, program))
    except BrokenPipeError:
        raise
    except OSError as error:  # As an Error it exits 125. Status 1 could be the job's own.
        raise RefusedError(f"cannot go on with the job: {error}") from None
