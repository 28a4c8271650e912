"""`Client.run`, `Client.submit` and `Hold.run`. Each makes a `Submission`."""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from schedload._client import steps
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold
from schedload._client.requests import check_names
from schedload._jobs.backlog import kind_of
from schedload._jobs.job import job_request
from schedload._library.jobs.command import Command, CompletedJob, refuse_function
from schedload._library.jobs.submitted import JobFuture, Submission, Submitted
from schedload._model import keywords
from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import without_nil
from schedload._model.job_options import parse_job_name
from schedload._model.text import MAX_TEXT
from schedload._model.units import parse_count, parse_wait

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv

T = TypeVar("T")

_COMMAND_KEYWORDS = frozenset(Command.__init__.__kwdefaults__ or ())
_JOB_KEYWORDS = _COMMAND_KEYWORDS.union(keywords.PUBLIC, ("name", "fail_fast"))
_ONLY_DETACHED = ("via", "log", "after", "after_any", "on_end", "retries", "retry_on")
_NOT_FOR_SUBMIT = {"max_jobs", *(row.name for row in keywords.TABLE if not row.batch)}


def check_keywords(given: Mapping[str, Any]) -> None:
    """Of `submit`."""
    check_names(given, {*_JOB_KEYWORDS, "detach", *_ONLY_DETACHED})
    for name in () if given.get("detach") else without_nil(dict(given)):
        if name in _NOT_FOR_SUBMIT:
            raise UsageError(f"{name} is not for a submitted job; Client.run takes it")
        if name in _ONLY_DETACHED:
            raise UsageError(f"{name} needs detach=True")


def one_command(argv: Argv, more: Sequence[object]) -> Argv:
    """Refuse a call in the manner of an executor's: `submit(function, 1, 2)`."""
    refuse_function(argv)
    if more:
        raise UsageError('give the command and its arguments as one list, as in ["make", "all"]')
    return argv


def command_and_request(
    api: ChooserApi, argv: Argv, given: Mapping[str, Any]
) -> tuple[Command, dict[str, Any]]:
    """Sort keywords into a command and the request for its room."""
    asked = without_nil({name: given[name] for name in given if name in keywords.PUBLIC})
    for name, value in asked.items():  # The caller may change a list while the job waits.
        asked[name] = value.copy() if isinstance(value, list | set | dict) else value
    if "wait" in asked:
        asked["wait"] = parse_wait(asked["wait"], "wait")
    own = {name: given[name] for name in _COMMAND_KEYWORDS & given.keys()}
    return Command(api, argv, **own), asked


def _submission(api: ChooserApi, argv: Argv, given: Mapping[str, Any]) -> Submission:
    name = given.get("name") and parse_job_name(given["name"], "name")
    command, asked = command_and_request(api, argv, given)
    if name:
        asked["job_name"] = name
        command.job = command.job._replace(command=f"{name}: {command.job.command}"[:MAX_TEXT])
    if given.get("fail_fast"):
        command.job = command.job._replace(fails_fast=True)
    return Submission(command, job_request(asked, command.program))


def submit(jobs: Submitted, argv: Argv, given: Mapping[str, Any]) -> JobFuture:
    check_keywords(given)
    has_input = given.get("stdin") is not None or given.get("input") is not None
    task = _submission(
        jobs.api, argv, given if has_input else {**given, "stdin": subprocess.DEVNULL}
    )
    request = task.request
    task.kind = kind_of(task)
    if "wait" in request:
        task.deadline = monotonic() + request["wait"]
    jobs.add(task, is_numbered=True)
    return task.future


async def made(make: Callable[[], T], given: Mapping[str, Any]) -> T:
    """Copying a directory must not hold up the caller's event loop."""
    return await steps.off_loop(make) if given.get("sync") else make()


async def follow(jobs: Submitted, task: Submission, until: futures.Future[T]) -> T:
    """Start a task, and wait for `until`. If that is interrupted, first end the job."""
    jobs.add(task)
    try:
        return await steps.result_of(until)
    except BaseException:
        if task.future.cancel():  # Otherwise it has ended, and this is its own error.
            await steps.off_loop(partial(task.dispatcher.stop_and_wait, task))
        raise


async def run(jobs: Submitted, argv: Argv, given: Mapping[str, Any]) -> CompletedJob:
    check_names(given, _JOB_KEYWORDS)
    task = await made(partial(_submission, jobs.api, argv, given), given)
    return await follow(jobs, task, task.future)


async def slot_to_run_in(
    api: ChooserApi, hold: OwnedHold, rank: int | None
) -> tuple[OwnedHold, int]:
    if hold.is_released or await api.is_lost(hold):
        raise RefusedError(f"the hold {hold.key} has ended; take another")
    ranks: Sequence[int] = range(len(hold.slots))
    if rank is not None:
        ranks = [parse_count(rank, "rank", maximum=ranks[-1])]
    for one in ranks:
        if not hold.slots[one].get("fake"):
            return hold, one
    names = ", ".join(hold.hostnames[one] for one in ranks)
    raise RefusedError(f"nothing can run on a fake host ({names}); hold a real one too")


async def run_on_hold(
    jobs: Submitted, hold: OwnedHold, argv: Argv, *, rank: int | None = None, **options: Any
) -> CompletedJob:
    slot = await slot_to_run_in(jobs.api, hold, rank)
    task = Submission(await made(partial(Command, jobs.api, argv, **options), options), {})
    task.given_hold = slot
    return await follow(jobs, task, task.future)
