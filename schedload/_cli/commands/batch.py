"""`rschedule batch`."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from schedload._cli.call import Call
from schedload._cli.options import NOT_FOR_BATCH
from schedload._cli.parse import flag
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.dispatch import Dispatcher, Limits, Tally
from schedload._jobs.batch.job_file import Line, read_job_file
from schedload._jobs.batch.job_log import JobLog
from schedload._jobs.batch.precheck import check_possible
from schedload._jobs.job import Job, current_directory, passed_variables, ssh_command
from schedload._jobs.launch import job_request, warn
from schedload._model.errors import UsageError
from schedload._model.text import counted
from schedload._model.units import FOREVER

# A job costs three pipes, two files and at times a connection.
_DESCRIPTORS_A_JOB = 8
_MOST_DESCRIPTORS = 65536


def _task(line: Line, shared: dict[str, Any]) -> Task:
    request = shared | line.options
    request.pop("timeout", None)
    if "cpus" in line.options:
        request.pop("hold_load", None)
    return Task(line, job_request(request, line.command))


def _most_at_once(call: Call) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    most = call.values.get("max_jobs", FOREVER)
    if most < 0:
        most *= -call.client.cpus(**call.selection())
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


def _summarise(call: Call, tally: Tally, log: JobLog) -> None:
    counts = {"ok": tally.ok, "failed": tally.failed, "unfinished": tally.unfinished}
    if not call.print_json({"jobs": tally.total, **counts, "log": str(log.path)}):
        parts = ", ".join(f"{number} {name}" for name, number in counts.items() if number)
        rest = "; --resume runs the rest" if tally.unfinished else ""
        warn(f"{counted(tally.total, 'job')}: {parts or 'none'}; outputs in {log.folder}{rest}")


def batch(call: Call) -> int:
    get = call.values.get
    for name, option in NOT_FOR_BATCH.items():  # Another command of the chain may have taken it.
        if option.keyword in call.values:
            raise UsageError(f"{flag(name)} means nothing to batch")
    lines = read_job_file(call.argument)
    env, cwd = passed_variables(get("env", ())), current_directory()
    ssh = ssh_command(call.api, get("ssh"))

    def job_for(line: Line) -> Job:
        timeout = line.options.get("timeout", get("timeout"))
        # The shell gets the file's own bytes, whatever the locale.
        command = os.fsdecode(line.command.encode(errors="surrogateescape"))
        return Job(["/bin/sh", "-c", command], ssh, env=env, cwd=cwd, timeout=timeout)

    shared = call.request()
    shared.pop("max_jobs", None)  # The dispatcher enforces it; only it knows how many run now.
    tasks = [_task(line, shared) for line in lines]
    limits = Limits(get("retries", 0), get("max_failures", FOREVER), _most_at_once(call))
    check_possible(call.api, tasks, call.argument)
    folder = Path(get("output_dir") or f"{call.argument}.out")
    with closing(JobLog(folder, resume=bool(get("resume")))) as log:
        dispatcher = Dispatcher(call.api, log, job_for, limits, tasks)
        with _progress_bar() as show:
            stopped_by = dispatcher.run(show)
    tally = dispatcher.tally
    _summarise(call, tally, log)
    if dispatcher.error:
        raise dispatcher.error
    return 128 + stopped_by if stopped_by else int(tally.ok < tally.total)
