"""`rschedule run`."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext, suppress

from schedload._cli.call import Call, WaitLine
from schedload._jobs.copies import Copies
from schedload._jobs.job import Job, current_directory, passed_variables, ssh_command
from schedload._jobs.launch import Launcher, job_request, result_of, warn
from schedload._jobs.signals import Forwarding, raw_terminal, window_size
from schedload._jobs.streams import Streams, WholeLines, reader, writer
from schedload._model.endings import Ending
from schedload._model.errors import Error, RefusedError, UsageError
from schedload._model.text import MAX_TEXT, encodable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from schedload._model.messages import Waiting


def _check_options(values: dict[str, Any]) -> None:
    several = values.get("count", 1) > 1
    if values.get("t") and (several or "quorum" in values):
        raise UsageError("-t gives a terminal to one job, so it cannot go with --count or --quorum")
    if "quorum" in values and several:
        raise UsageError("give only one of --count and --quorum")
    for name in ("compare", "max_replicas"):
        if name in values and "quorum" not in values:
            raise UsageError(f"--{name.replace('_', '-')} needs --quorum")
    if values.get("detach") and (values.get("t") or "quorum" in values):
        raise UsageError(
            "-t and --quorum need this command to stay, so they cannot go with --detach"
        )
    if "log" in values and not values.get("detach"):
        raise UsageError("--log needs --detach")
    if values.get("log") == "":
        raise UsageError("--log must name a file")


def _job(call: Call) -> Job:
    get = call.values.get
    env = passed_variables(get("env", ()))
    if get("t") and "TERM" in os.environ:
        env.setdefault("TERM", os.environ["TERM"])
    ssh = ssh_command(call.api, get("ssh"))
    job = Job(call.argument, ssh, env=env, cwd=current_directory(), timeout=get("timeout"))
    job.window = window_size() if get("t") else None
    return job


def _relay(copies: Copies) -> list[Ending | Error]:
    if len(copies.processes) == 1:
        return copies.relay([Streams(reader(0), writer(1), writer(2))])
    outputs = [(WholeLines(writer(1)), WholeLines(writer(2))) for _ in copies.processes]
    endings = copies.relay(
        [Streams(None if rank else reader(0), *pair) for rank, pair in enumerate(outputs)]
    )
    for stdout, stderr in outputs:
        with suppress(BrokenPipeError):
            stderr.flush()
            stdout.flush()
    return endings


def _record(launcher: Launcher, copies: Copies, endings: list[Ending | Error]) -> None:
    results = [
        result_of(process.host, end) for process, end in zip(copies.processes, endings, strict=True)
    ]
    if len(results) == 1:
        copies.release(results[0])
        return
    copies.release()
    # The chooser keeps only the last result for each host, so put failures last.
    launcher.results += sorted(results, key=lambda result: result["outcome"] != "ok")
    launcher.report()


def _run_copies(call: Call, job: Job, request: dict[str, Any]) -> int:
    launcher = Launcher(call.api, job, request, WaitLine())
    with launcher.ready() as copies:
        with ExitStack() as stack:
            signals = stack.enter_context(Forwarding(copies.signal))
            copies.go()
            if job.window and os.isatty(0):
                stack.enter_context(raw_terminal(copies.processes[0].resize))
            endings = _relay(copies)
        if not signals.ended_by and not copies.was_cancelled:  # Neither is the host's failure.
            _record(launcher, copies, endings)
    if copies.was_cancelled:
        by = call.api.ending_of(job.id).get("cancelled_by")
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
    from schedload._cli.detaching import Background

    log = job.log = os.path.join(job.cwd, call.values.get("log") or f"schedload-{job.id}.log")
    background = Background(call, job.id)

    def leave_once_in_line(progress: Waiting) -> None:
        if "place" in progress and not background.has_left:
            # Only its host can tell, and it may be hours until one is asked.
            if os.path.isdir(log) or not os.access(os.path.dirname(log), os.W_OK):
                warn(f"the log {log} cannot be written here; if not on its host, it will not start")
            background.leave(log)

    launcher = Launcher(call.api, job, request | {"detach": True}, nullcontext(leave_once_in_line))
    try:
        with launcher.ready() as copies:
            copies.go()
            copies.leave_running()
    except Error as error:
        if background.has_left:
            why = "; ".join(str(one.args[0]) for one in (error, launcher.last_problem) if one)
            message = encodable(why[:MAX_TEXT])
            call.api.end_submission(
                {"id": job.id, "command": job.command, "message": message}, is_detached=True
            )
        raise
    background.leave(log)
    return 0


def _run_replicas(call: Call, job: Job, request: dict[str, Any]) -> int:
    from schedload._jobs.quorum import Quorum, replica_request, run_quorum

    size, get = call.values["quorum"], call.values.get
    quorum = Quorum(size, get("max_replicas", 2 * size), get("compare", []))
    if quorum.max_replicas < size:
        raise UsageError("--max-replicas is below --quorum")
    job.has_output_dir = True
    return run_quorum(Launcher(call.api, job, replica_request(request), WaitLine()), quorum)


def run(call: Call) -> int:
    _check_options(call.values)
    job = _job(call)
    request = job_request(call.request(), job.command)
    try:
        if "quorum" in call.values:
            return _run_replicas(call, job, request)
        return (_run_detached if call.values.get("detach") else _run_copies)(call, job, request)
    except BrokenPipeError:
        raise
    except OSError as error:  # Left alone it would exit 1, which could be the job's own status.
        raise RefusedError(f"cannot go on with the job: {error}") from None
