"""`rschedule run` and `rschedule shell`."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from schedload._cli import options
from schedload._cli.call import Call, WaitLine
from schedload._cli.commands.plans import check_with_chooser, detach, new_plan
from schedload._client.blocking import block
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.job import Job, warn
from schedload._jobs.plans.plan import Plan
from schedload._jobs.signals import window_size
from schedload._jobs.single import Single, own_dispatcher
from schedload._model.endings import CANCELLED, INTERRUPTED, Ending
from schedload._model.errors import RUN_FAILED, RefusedError, UsageError
from schedload._model.options import flag
from schedload._model.units import brief
from schedload._system.ssh.options import is_ssh

if TYPE_CHECKING:
    from schedload._model.messages import Runner

_NEED_A_PLAN = {"after", "after_any", "retries", "on_end"}
# Options that mean nothing without another, and those that cannot go with one.
_NEEDS = {
    **dict.fromkeys(("compare", "compare_with", "max_replicas"), "quorum"),
    **dict.fromkeys(("output_dir", "max_failures", "resume", "restart"), "array"),
    "log": "detach",
    "fail_fast": "count",
}
_EXCLUDES = {
    "quorum": (*sorted(_NEED_A_PLAN), "array", "fetch", "forward"),
    "array": ("t", "log", "forward"),
}
# The job reads SHELL on its host, where sshd has set it.
_LOGIN_SHELL = ["/bin/sh", "-c", 'exec "${SHELL:-/bin/sh}" -l']


def _check_options(values: dict[str, Any]) -> None:
    several = values.get("count", 1) > 1
    if values.get("t") and (several or "quorum" in values):
        raise UsageError("-t gives a terminal to one job, so it cannot go with --count or --quorum")
    if "quorum" in values and several:
        raise UsageError("give only one of --count and --quorum")
    given = {name for name, value in values.items() if value is not False}
    for name, needed in _NEEDS.items():
        if name in given and needed not in given:
            raise UsageError(f"{flag(name)} needs {flag(needed)}")
    for name, others in _EXCLUDES.items():
        for other in given.intersection(others) if name in given else ():
            raise UsageError(f"{flag(other)} cannot go with {flag(name)}")
    if "compare" in values and "compare_with" in values:
        raise UsageError("give only one of --compare and --compare-with")
    if values.get("detach") and "forward" in values:
        raise UsageError(
            "--forward needs this command to stay; after --detach, use `rschedule forward ID PORT`"
        )
    if values.get("detach") and (values.get("t") or "quorum" in values):
        raise UsageError(
            "-t and --quorum need this command to stay, so they cannot go with --detach"
        )


def _plan(call: Call, words: list[str], *, has_terminal: bool) -> tuple[Plan, Job, dict[str, Any]]:
    context = call.job_context(*(["TERM"] if has_terminal and "TERM" in os.environ else []))
    plan = new_plan(call, context, words=words)
    job, request = plan.job()
    window, names_results = window_size() if has_terminal else None, "quorum" not in call.values
    return plan, job._replace(has_input=True, window=window, names_results=names_results), request


def _run_as_a_plan(call: Call, plan: Plan, task: Single, dispatcher: Dispatcher) -> None:
    """Others can then see that it waits for other jobs, or is to be tried again."""
    from schedload._jobs.plans.attached import carry_out, follow_with_hook
    from schedload._jobs.plans.plan_run import JobRun, awaited_in_words
    from schedload._jobs.plans.updates import Updates

    run = JobRun(plan, task, dispatcher, Updates(call.api, dispatcher.loop, plan.id))

    def show() -> None:
        if run.unmet:
            task.waits({"next": 0, "reason": awaited_in_words(run.unmet)})

    try:
        task.run(lambda: carry_out(run, show))
    finally:
        task.waits(None)
        if run.ending:
            follow_with_hook(run)
    if run.error and not (task.last or task.ended_by):
        raise run.error


def _run_copies(call: Call, plan: Plan, job: Job, request: dict[str, Any]) -> int:
    with WaitLine() as show, ExitStack() as stack:
        if job.beside:
            from schedload._jobs.beside import Unheld, slot_of

            dispatcher: Dispatcher = stack.enter_context(closing(Unheld(call.api)))
        else:
            dispatcher = stack.enter_context(closing(own_dispatcher(call.api)))
        task = Single(dispatcher, job, request, show)
        task.given_hold = slot_of(job.beside) if job.beside else None
        if ports := call.values.get("forward"):
            from schedload._jobs.forwarding import Forwards

            forwards = Forwards(ports, job.context.ssh, call.api.here)
            task.forwards = stack.enter_context(closing(forwards))
            if not job.beside:
                forwards.reserve()
        if plan.options.keys() & _NEED_A_PLAN:
            _run_as_a_plan(call, check_with_chooser(call, plan), task, dispatcher)
        else:
            task.run()
    attempt = task.last
    copies = attempt.copies if attempt else []
    if attempt and job.fails_fast and attempt.has_begun and (culprit := attempt.culprit):
        copies = [culprit]
        if len(attempt.copies) > 1:
            warn(f"rank {culprit.rank} failed on {culprit.host}, which ends the others")
    endings = [(copy.host, copy.ending) for copy in copies]
    reasons = {ending.reason for _, ending in endings if isinstance(ending, Ending)}
    if CANCELLED in reasons:
        by = block(call.api.ending_of(job.id)).get("cancelled_by")
        warn(f"job {job.id} was cancelled" + (f" by {by}" if by else ""))
    elif INTERRUPTED in reasons and not (task.ended_by or job.beside):
        warn(f"job {job.id} was interrupted on its host")
    statuses = []
    for host, ending in endings or [("", None)]:
        if task.ended_by and not isinstance(ending, Ending):
            return 128 + task.ended_by  # It had not started, or the signal reached ssh too.
        assert attempt
        if not isinstance(ending, Ending):
            raise attempt.error
        if ending.timed_out:
            warn(
                f"the job on {host} was ended at its time limit of {attempt.job.timing.timeout:g} s"
            )
        statuses.append(ending.status)
    return next(filter(None, statuses), RUN_FAILED if task.fetch_error else 0)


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
    plan, job, request = _plan(call, call.argument, has_terminal=bool(call.values.get("t")))
    with _as_our_failure():
        if plan.is_batch:
            from schedload._cli.commands.batch import run_batch

            return run_batch(call, plan, f"schedload-{plan.id}.out")
        if call.values.get("detach"):
            return detach(call, check_with_chooser(call, plan))
        if "quorum" in call.values:
            return _run_replicas(call, job, request)
        return _run_copies(call, plan, job, request)


def _job_to_join(call: Call) -> Runner | None:
    if "job" not in call.values:
        return None
    for name, option in options.SHELL.items():
        if (option.keyword or name) in call.values and name not in options.BESIDE:
            raise UsageError(
                f"{flag(name)} cannot go with --job, whose shell has what that job has"
            )
    from schedload._jobs.beside import running_job

    return running_job(call.api, call.values["job"])


def shell(call: Call) -> int:
    beside = _job_to_join(call)
    plan, job, request = _plan(call, _LOGIN_SHELL, has_terminal=os.isatty(0))
    if call.values.get("X") and not is_ssh(job.context.ssh[0]):
        raise UsageError(f"-X is for ssh itself; have {job.context.ssh[0]} forward X11")
    job = job._replace(command="(shell)", is_interactive=True, beside=beside)
    with _as_our_failure():
        return _run_copies(call, plan, job, request | {"program": "shell"})


@contextmanager
def _as_our_failure() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:  # As an Error it exits 125. Status 1 could be the job's own.
        raise RefusedError(f"cannot go on with the job: {error}") from None
