"""`rschedule batch`, and `run --array`."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

from schedload._cli.call import Call
from schedload._cli.commands.plans import check_with_chooser, detach, new_plan
from schedload._cli.options import NOT_FOR_BATCH
from schedload._client.blocking import block
from schedload._client.requests import memory_warning
from schedload._jobs.batch.batch_run import BatchRun
from schedload._jobs.batch.directory import open_job_log
from schedload._jobs.batch.job_file import read_job_file, shown_as
from schedload._jobs.batch.line_task import LineTask
from schedload._jobs.batch.precheck import check_possible
from schedload._jobs.batch.tally import Tally
from schedload._jobs.job import current_directory, parse_warning, warn
from schedload._jobs.plans.attached import carry_out, follow_with_hook
from schedload._jobs.plans.plan import Plan
from schedload._jobs.plans.updates import Updates
from schedload._jobs.single import own_dispatcher
from schedload._model.errors import UsageError
from schedload._model.options import flag
from schedload._model.units import FOREVER, MAX_NUMBER


def _warn_of_memory(call: Call, tasks: Sequence[LineTask], filename: str) -> None:
    """Warn once of a `mem` with no unit, before any job starts."""
    call.api.warns_of_memory = False
    for task in tasks:
        if warning := memory_warning(task.request):
            is_own = "mem" in task.line.options
            warn(f"{filename}, line {task.number}: {warning}" if is_own else warning)
            return


def _most_at_once(call: Call) -> dict[str, int]:
    """As an option of a plan."""
    most: float = call.values.get("max_jobs", FOREVER)
    if most < 0:
        most *= -block(call.api.cpus(**call.selection()))
    elif most < 1:
        raise UsageError("--max-jobs must be at least 1, or a negative fraction of the CPUs")
    return {"at_once": max(1, int(most))} if most < MAX_NUMBER else {}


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


def _summarise(call: Call, run: BatchRun) -> None:
    tally = run.tally
    summary = {
        "jobs": tally.total,
        **tally.counts,
        "skipped": tally.skipped,
        "log": str(run.log.path),
        "failures": tally.in_order,
    }
    if not call.print_json(summary):
        for line in run.summary("--resume"):
            warn(line)


def run_batch(call: Call, plan: Plan, usual_folder: str) -> int:
    for name, option in NOT_FOR_BATCH.items():  # In a chain, the parser lets these through.
        if option.keyword in call.values:
            raise UsageError(
                f"{flag(name)} means nothing to {'--array' if plan.words else 'batch'}"
            )
    gc.set_threshold(20_000)  # The tasks live long, so looking through them frees little.
    folder = plan.options.get("output_dir", usual_folder)
    if call.values.get("detach"):
        folder = os.path.join(current_directory(), folder)
    plan.options["output_dir"] = folder
    plan = check_with_chooser(call, plan)
    tasks = [LineTask(*one) for one in plan.line_jobs()]
    _warn_of_memory(call, tasks, plan.file)
    plan.options.update(_most_at_once(call))
    check_possible(call.api, tasks[:1] if plan.words else tasks, plan.file)
    if plan.spool:
        return detach(call, plan)
    with (
        closing(open_job_log(call.api, plan)) as log,
        closing(own_dispatcher(call.api, plan.options.get("at_once", FOREVER))) as dispatcher,
    ):
        run = BatchRun(plan, tasks, log, dispatcher, Updates(call.api, dispatcher.loop, plan.id))
        with _progress_bar() as show:
            carry_out(run, lambda: show(run.tally))
    if run.has_begun:
        _summarise(call, run)
    follow_with_hook(run)
    if run.error:
        raise run.error
    return run.status


def batch(call: Call) -> int:
    filename = shown_as(call.argument)
    lines, context = read_job_file(call.argument), call.job_context()
    if "signal" in call.values:
        parse_warning(call.values["signal"], "--signal")  # No line is at fault for this.
    plan = new_plan(call, context, file=filename, file_lines=lines)
    return run_batch(call, plan, f"{filename}.out")
