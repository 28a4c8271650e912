"""`rschedule batch`."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from schedload._cli.call import Call
from schedload._cli.detaching import Background
from schedload._cli.options import NOT_FOR_BATCH
from schedload._cli.parse import flag
from schedload._client import starting
from schedload._client.blocking import block
from schedload._client.requests import memory_warning
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.file_batch import Failure, FileBatch, Limits, Tally
from schedload._jobs.batch.job_file import Line, read_job_file, shown_as
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.batch.precheck import check_possible
from schedload._jobs.job import Job, current_directory
from schedload._jobs.launch import job_request, warn
from schedload._model.errors import UsageError
from schedload._model.messages import EndedSubmission, Log
from schedload._model.text import MAX_TEXT, counted
from schedload._model.units import FOREVER
from schedload._system.ids import new_id
from schedload._system.program import status_of

_MESSAGES = "batch.log"
_FAILURES_LISTED = 50
# A job costs two files, at times a connection, and on a host of its own three pipes.
_DESCRIPTORS_A_JOB = 8
_MOST_DESCRIPTORS = 65536


def _task(line: Line, shared: dict[str, Any], filename: str) -> Task:
    if line.options.get("gpus") == 0:
        shared = {name: value for name, value in shared.items() if not name.startswith("gpu_")}
    request = shared | line.options
    for name in ("timeout", "name", "shell"):
        request.pop(name, None)
    if "cpus" in line.options:
        request.pop("hold_load", None)
    request = job_request(request, line.name or line.command, filename)
    return Task(line.number, request, line.options.get("timeout"))


def _warn_of_memory(call: Call, tasks: dict[Task, Line], filename: str) -> None:
    """Warn once of a `mem` with no unit, before any job starts."""
    call.api.warns_of_memory = False
    for task, line in tasks.items():
        if warning := memory_warning(task.request):
            is_own = "mem" in line.options
            warn(f"{filename}, line {line.number}: {warning}" if is_own else warning)
            return


def _most_at_once(call: Call) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    most = call.values.get("max_jobs", FOREVER)
    if most < 0:
        most *= -block(call.api.cpus(**call.selection()))
    elif most < 1:
        raise UsageError("--max-jobs must be at least 1, or a negative fraction of the CPUs")
    return max(1, int(min(most, soft // _DESCRIPTORS_A_JOB)))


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
    summary = {"jobs": tally.total, **counts, "log": str(log.path), "failures": failures}
    if call.values.get("detach") or not call.print_json(summary):
        _list_failures(failures, log)
        parts = ", ".join(f"{number} {name}" for name, number in counts.items() if number)
        rest = "; --resume runs the rest" if tally.unfinished else ""
        warn(f"{counted(tally.total, 'job')}: {parts or 'none'}; outputs in {log.folder}{rest}")


def _run_detached(
    dispatcher: FileBatch,
    background: Background,
    tasks: Iterable[Task],
    folder: Path,
    ended: EndedSubmission,
) -> int | None:
    os.setsid()  # Leave the terminal before any ssh starts, so that closing it ends none.
    path = folder / _MESSAGES
    with open(path, "ab") as messages:
        status = os.fstat(messages.fileno())
        place: Log = {"path": bytes(path), "inode": str(status.st_ino), "offset": status.st_size}
        ended["batch_log"] = place
        for task in tasks:
            task.request["batch_log"] = place

        def leave_once_in_line(tally: Tally) -> None:
            if dispatcher.is_in_line:
                background.leave(str(path), messages.fileno())

        stopped_by = dispatcher.run(leave_once_in_line)
        if not dispatcher.error:  # A batch with nothing to run never joined the queue.
            background.leave(str(path), messages.fileno())
    return stopped_by


def batch(call: Call) -> int:
    get = call.values.get
    for name, option in NOT_FOR_BATCH.items():  # In a chain, the parser lets these through.
        if option.keyword in call.values:
            raise UsageError(f"{flag(name)} means nothing to batch")
    filename = shown_as(call.argument)
    context, lines = call.job_context(), read_job_file(call.argument)

    def job_for(line: Line, job_id: str) -> Job:
        own = line.options.get
        # The shell gets the file's own bytes, whatever the locale.
        command = os.fsdecode(line.command.encode(errors="surrogateescape"))
        shell = own("shell", get("shell", "")).split() or ["/bin/sh"]
        argv = [*shell, "-c", command]
        shown = f"{line.name}: {line.command}" if line.name else line.command
        job = Job(
            argv, context, timeout=own("timeout", get("timeout")), command=shown, job_id=job_id
        )
        job.has_input = False
        return job

    ended: EndedSubmission = {"id": new_id(), "command": filename[:MAX_TEXT]}
    background = Background(call, ended["id"]) if get("detach") else None
    if background:
        block(call.api.ping())  # Print no id unless a chooser answers.
    shared = call.request() | {"batch": ended["id"]}
    shared.pop("max_jobs", None)  # The dispatcher enforces it; only it knows how many run now.
    tasks = {_task(line, shared, filename): line for line in lines}
    _warn_of_memory(call, tasks, filename)
    limits = Limits(get("retries", 0), get("max_failures", FOREVER), _most_at_once(call))
    check_possible(call.api, list(tasks), filename)
    folder = Path(get("output_dir") or f"{filename}.out")
    with closing(JobLog(folder, resume=bool(get("resume")))) as log:
        dispatcher = FileBatch(call.api, log, job_for, limits, tasks)
        if background:
            folder = Path(current_directory(), folder)
            stopped_by = _run_detached(dispatcher, background, tasks, folder, ended)
        else:
            with _progress_bar() as show:
                stopped_by = dispatcher.run(show)
    tally, error = dispatcher.tally, dispatcher.error
    _summarise(call, tally, log)
    ended["status"] = 128 + stopped_by if stopped_by else int(tally.ok < tally.total)
    if error:
        ended["status"] = status_of(error)
    is_detached = bool(background and background.has_left)
    block(starting.end_submission(call.api, ended, is_detached=is_detached))
    if error:
        raise error
    return ended["status"]
