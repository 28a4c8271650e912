"""`rschedule run` and `rschedule shell`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

from schedload._cli.call import Call, WaitLine
from schedload._cli.detaching import Background
from schedload._client import starting
from schedload._client.blocking import block
from schedload._jobs.attempt import job_request
from schedload._jobs.job import Job, command_and_argv, read_timing, warn
from schedload._jobs.signals import window_size
from schedload._jobs.single import Single, own_dispatcher
from schedload._model.endings import CANCELLED, INTERRUPTED, Ending
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.options import flag
from schedload._model.text import MAX_TEXT
from schedload._model.units import brief
from schedload._system.ids import new_id
from schedload._system.ssh.options import is_ssh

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


def _job(call: Call, words: list[str], *, has_terminal: bool) -> Job:
    get = call.values.get
    timing = read_timing(get("timeout"), get("grace"), get("signal"))
    context = call.job_context(*(["TERM"] if has_terminal and "TERM" in os.environ else []))
    window = window_size() if has_terminal else None
    return Job(new_id(), *command_and_argv(words), context, timing, has_input=True, window=window)


def _run_copies(call: Call, job: Job, request: dict[str, Any]) -> int:
    with WaitLine() as show, closing(own_dispatcher(call.api)) as dispatcher:
        task = Single(dispatcher, job, request, show)
        task.run()
    endings = [(copy.host, copy.ending) for copy in task.attempt.copies]
    reasons = {ending.reason for _, ending in endings if isinstance(ending, Ending)}
    if CANCELLED in reasons:
        by = block(call.api.ending_of(job.id)).get("cancelled_by")
        warn(f"job {job.id} was cancelled" + (f" by {by}" if by else ""))
    elif INTERRUPTED in reasons and not task.ended_by:
        warn(f"job {job.id} was interrupted on its host")
    statuses = []
    for host, ending in endings or [("", None)]:
        if not isinstance(ending, Ending):
            if task.ended_by:  # It had not started, or the signal reached ssh too.
                return 128 + task.ended_by
            raise task.attempt.error
        if ending.timed_out:
            limit = task.attempt.job.timing.timeout
            warn(f"the job on {host} was ended at its time limit of {limit:g} s")
        statuses.append(ending.status)
    return next(filter(None, statuses), 0)


def _run_detached(call: Call, job: Job, request: dict[str, Any]) -> int:
    name = call.values.get("log") or "schedload-%j.log"
    name = re.sub("%[j%]", lambda found: job.id if found[0] == "%j" else "%", name)
    log = os.path.join(job.context.cwd, name)
    job = job._replace(log=log, has_input=False, is_logged=True)
    background = Background(call, job.id)

    def leave_once_in_line(progress: Waiting | None) -> None:
        if progress and "place" in progress and not background.has_left:
            # Warn now, since the job may wait hours before a host tries to open its log.
            if os.path.isdir(log) or not os.access(os.path.dirname(log), os.W_OK):
                warn(f"the log {log} cannot be written here; if not on its host, it will not start")
            background.leave(log)

    try:
        with closing(own_dispatcher(call.api)) as dispatcher:
            task = Single(
                dispatcher, job, request | {"detach": True, "parent": None}, leave_once_in_line
            )
            task.run()
        if not task.attempt.has_begun:
            raise RefusedError(f"job {job.id} was interrupted before it started")
    except Error as error:
        if background.has_left:
            why = "; ".join(str(one.args[0]) for one in (error, error.__cause__) if one)
            ended: EndedSubmission = {"id": job.id, "command": job.command}
            ended["message"] = why[:MAX_TEXT]
            block(starting.end_submission(call.api, ended, is_detached=True))
        raise
    for copy in task.attempt.copies:
        if not copy.goes_on:
            why = f"{copy.ending or copy.problem}"
            raise RefusedError(f"{why}; `rschedule ps` shows whether job {job.id} runs")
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
    from schedload._jobs.quorum import Quorum, run_quorum

    size, get = call.values["quorum"], call.values.get
    quorum = Quorum(size, get("max_replicas", 2 * size), get("compare", []), _comparer(call))
    if quorum.max_replicas < size:
        raise UsageError("--max-replicas is below --quorum")
    with WaitLine() as show, closing(own_dispatcher(call.api)) as dispatcher:
        return run_quorum(call.api, dispatcher, job, request, quorum, show)


def run(call: Call) -> int:
    _check_options(call.values)
    job = _job(call, call.argument, has_terminal=bool(call.values.get("t")))
    if "quorum" in call.values:
        return _run(call, job, _run_replicas)
    return _run(call, job, _run_detached if call.values.get("detach") else _run_copies)


def shell(call: Call) -> int:
    job = _job(call, _LOGIN_SHELL, has_terminal=os.isatty(0))
    if call.values.get("X") and not is_ssh(job.context.ssh[0]):
        raise UsageError(f"-X is for ssh itself; have {job.context.ssh[0]} forward X11")
    return _run(call, job._replace(command="(shell)", is_interactive=True), _run_copies)


def _run(call: Call, job: Job, how: Callable[[Call, Job, dict[str, Any]], int]) -> int:
    program = "shell" if job.is_interactive else os.fsdecode(job.argv[0])
    try:
        return how(call, job, job_request(call.request(), program))
    except BrokenPipeError:
        raise
    except OSError as error:  # As an Error it exits 125. Status 1 could be the job's own.
        raise RefusedError(f"cannot go on with the job: {error}") from None
