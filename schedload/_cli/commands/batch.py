"""`rschedule batch`."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from schedload._cli.call import Call
from schedload._cli.detaching import Background
from schedload._cli.options import NOT_FOR_BATCH
from schedload._client import starting
from schedload._client.blocking import block
from schedload._client.requests import memory_warning
from schedload._jobs.attempt import job_request
from schedload._jobs.batch.file_batch import Failure, FileBatch, LineTask, Tally, argv_and_line
from schedload._jobs.batch.job_file import Line, read_job_file, shown_as
from schedload._jobs.batch.job_log import MESSAGES, JobLog
from schedload._jobs.batch.precheck import check_possible
from schedload._jobs.job import Context, Job, current_directory, parse_warning, read_timing, warn
from schedload._jobs.single import own_dispatcher
from schedload._jobs.wrapper.job_io import log_sum
from schedload._model.command_lines import without_env_values
from schedload._model.errors import UsageError
from schedload._model.messages import EndedLog, EndedSubmission, Log
from schedload._model.options import flag
from schedload._model.text import MAX_TEXT, counted
from schedload._model.units import FOREVER
from schedload._system.ids import new_id
from schedload._system.program import status_of

_FAILURES_LISTED = 50
# The options of a line that are not keywords of its request.
_OF_THE_JOB = ("timeout", "grace", "signal", "shell", "name")


def _task(call: Call, line: Line, context: Context, shared: dict[str, Any]) -> LineTask:
    get, filename = (call.given(*_OF_THE_JOB) | line.options).get, shown_as(call.argument)
    try:
        timing = read_timing(get("timeout"), get("grace"), get("signal"))
    except UsageError as error:
        raise UsageError(f"{filename}, line {line.number}: {error}") from None
    # The shell gets the file's own bytes, whatever the locale.
    command = line.command.encode(errors="surrogateescape")
    argv, for_bash = argv_and_line(command, os.fsencode(get("shell", "")).split())
    shown = without_env_values(f"{line.name}: {line.command}" if line.name else line.command)
    job_id = f"{shared['batch']}.{line.number}"
    job = Job(job_id, shown[:MAX_TEXT], argv, context, timing, for_bash, is_logged=True)
    if line.options.get("gpus") == 0:
        shared = {name: value for name, value in shared.items() if not name.startswith("gpu_")}
    request = shared | {key: value for key, value in line.options.items() if key not in _OF_THE_JOB}
    if "cpus" in line.options:
        request.pop("hold_load", None)
    request = job_request(request, filename)
    return LineTask(line, job, request, call.values.get("retries", 0))


def _warn_of_memory(call: Call, tasks: Sequence[LineTask], filename: str) -> None:
    """Warn once of a `mem` with no unit, before any job starts."""
    call.api.warns_of_memory = False
    for task in tasks:
        if warning := memory_warning(task.request):
            is_own = "mem" in task.line.options
            warn(f"{filename}, line {task.number}: {warning}" if is_own else warning)
            return


def _most_at_once(call: Call) -> float:
    most: float = call.values.get("max_jobs", FOREVER)
    if most < 0:
        most *= -block(call.api.cpus(**call.selection()))
    elif most < 1:
        raise UsageError("--max-jobs must be at least 1, or a negative fraction of the CPUs")
    return most


@contextmanager
def _progress_bar() -> Iterator[Callable[[Tally], None]]:
    if not sys.stderr.isatty():
        yield lambda tally: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, emoji=False, highlight=False),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        row = bar.add_task("", visible=False)
        yield lambda tally: bar.update(
            row,
            total=tally.total,
            completed=tally.ok + tally.failed,
            description=f"{tally.running} running, {tally.failed} failed",
            visible=True,
        )


def _list_failures(failures: list[Failure], log: JobLog) -> None:
    for failure in failures[:_FAILURES_LISTED]:
        what = f"line {failure['line']} ({failure['name'] or failure['command'][:60]})"
        how = "no status" if failure["status"] is None else f"status {failure['status']}"
        where = f"{how} on {failure['host']}, {failure['output']}.out and .err"
        warn(f"failed: {what}: {where if failure['host'] else 'it never started'}")
    if len(failures) > _FAILURES_LISTED:
        warn(f"and {len(failures) - _FAILURES_LISTED} more; {log.path} has them all")


def _summarise(call: Call, tally: Tally, log: JobLog) -> None:
    counts = {"ok": tally.ok, "failed": tally.failed, "unfinished": tally.unfinished}
    failures = sorted(tally.failures, key=lambda failure: failure["line"])
    summary = {
        "jobs": tally.total,
        **counts,
        "skipped": tally.skipped,
        "log": str(log.path),
        "failures": failures,
    }
    if call.values.get("detach") or not call.print_json(summary):
        _list_failures(failures, log)
        parts = ", ".join(f"{number:,} {name}" for name, number in counts.items() if number)
        rest = "; --resume runs the rest" if tally.unfinished else ""
        if tally.skipped:
            warn(
                f"skipped {counted(tally.skipped, 'job')} that an earlier run finished;"
                " --restart runs every job afresh"
            )
        warn(f"{counted(tally.total, 'job')}: {parts or 'none'}; outputs in {log.folder}{rest}")


def _run_detached(
    lines: FileBatch, background: Background, tasks: Sequence[LineTask], ended: EndedSubmission
) -> int | None:
    os.setsid()  # Leave the terminal before any ssh starts, so that closing it ends none.
    path = Path(current_directory(), lines.log.folder, MESSAGES)
    with open(path, "ab") as messages:
        status = os.fstat(messages.fileno())
        place: Log = {"path": bytes(path), "inode": str(status.st_ino), "offset": status.st_size}
        ended["batch_log"] = place
        for task in tasks:
            task.request["batch_log"] = place

        def leave_once_in_line(tally: Tally) -> None:
            if lines.is_in_line:
                background.leave(str(path), messages.fileno())

        stopped_by = lines.run(leave_once_in_line)
        if not lines.error:  # A batch with nothing to run never joined the queue.
            background.leave(str(path), messages.fileno())
    return stopped_by


def _with_sum(place: Log) -> Log | EndedLog:
    """By which `logs` tells the file from a later one of its name."""
    with suppress(OSError):
        end = os.path.getsize(place["path"])
        if (checksum := log_sum(place["path"], place["offset"], end)) >= 0:
            ended: EndedLog = {**place, "end": end, "sum": checksum}
            return ended
    return place


def _count_those_left(tasks: list[LineTask], log: JobLog) -> None:
    """The size of a resumed batch leaves out the jobs that have succeeded."""
    left = sum(all(end.outcome != "ok" for end in log.earlier_ends(one.line)) for one in tasks)
    for task in tasks:
        task.request["batch_size"] = left


def batch(call: Call) -> int:
    get = call.values.get
    for name, option in NOT_FOR_BATCH.items():  # In a chain, the parser lets these through.
        if option.keyword in call.values:
            raise UsageError(f"{flag(name)} means nothing to batch")
    gc.set_threshold(20_000)  # The tasks live long, so looking through them frees little.
    filename = shown_as(call.argument)
    context, lines = call.job_context(), read_job_file(call.argument)

    if "signal" in call.values:
        parse_warning(get("signal"), "--signal")  # No line is at fault for this.

    ended: EndedSubmission = {"id": new_id(), "command": filename[:MAX_TEXT]}
    background = Background(call, ended["id"]) if get("detach") else None
    block(starting.await_chooser(call.api, get("wait", call.api.choosers.timeout)))
    shared = call.request() | {"batch": ended["id"], "batch_size": len(lines)}
    shared.pop("max_jobs", None)  # The dispatcher enforces it; only it knows how many run now.
    if background:
        shared["parent"] = None
    tasks = [_task(call, line, context, shared) for line in lines]
    _warn_of_memory(call, tasks, filename)
    at_once = _most_at_once(call)
    check_possible(call.api, tasks, filename)
    folder = Path(get("output_dir") or f"{filename}.out")
    with (
        closing(JobLog(folder, **call.given("resume", "restart"))) as log,
        closing(own_dispatcher(call.api, at_once)) as dispatcher,
    ):
        if log.set_aside:
            warn(f"the earlier run is now in {log.set_aside}")
        if get("resume"):
            _count_those_left(tasks, log)
        running = FileBatch(dispatcher, log, tasks, get("max_failures", FOREVER))
        if background:
            stopped_by = _run_detached(running, background, tasks, ended)
        else:
            with _progress_bar() as show:
                stopped_by = running.run(show)

    tally, error = running.tally, running.error
    _summarise(call, tally, log)
    ended["status"] = 128 + stopped_by if stopped_by else int(tally.ok < tally.total)
    if error:
        ended["status"] = status_of(error)
    is_detached = bool(background and background.has_left)
    if place := ended.get("batch_log"):
        ended["batch_log"] = _with_sum(place)
    block(starting.end_submission(call.api, ended, is_detached=is_detached))
    if error:
        raise error
    return ended["status"]
