"""`Client.run` and `Hold.run`. These are functions of the protocol layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

from schedload._client import starting, steps
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold
from schedload._client.requests import check_names
from schedload._jobs.command import Command, CompletedJob
from schedload._jobs.copies import Copies
from schedload._jobs.launch import Launcher, job_request
from schedload._model import keywords
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError
from schedload._model.fields import without_nil
from schedload._model.units import parse_count, parse_wait

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv
    from schedload._jobs.job import Job


_COMMAND_KEYWORDS = frozenset(Command.__init__.__kwdefaults__ or ())
JOB_KEYWORDS = _COMMAND_KEYWORDS.union(keywords.PUBLIC)


def read_job(
    api: ChooserApi, argv: Argv, given: Mapping[str, Any]
) -> tuple[Command, dict[str, Any]]:
    """Sort keywords into a command, which the caller closes, and the request for its room."""
    asked = without_nil({name: given[name] for name in given if name in keywords.PUBLIC})
    for name, value in asked.items():  # The caller may change a list while the job waits.
        asked[name] = value.copy() if isinstance(value, list | set | dict) else value
    if "wait" in asked:
        asked["wait"] = parse_wait(asked["wait"], "wait")
    command = Command(api, argv, **{name: given[name] for name in _COMMAND_KEYWORDS & given.keys()})
    return command, job_request(asked, command.job.command, command.program)


async def run(api: ChooserApi, argv: Argv, given: Mapping[str, Any]) -> CompletedJob:
    check_names(given, JOB_KEYWORDS)
    command, request = read_job(api, argv, given)
    with closing(command):
        launcher = Launcher(api, command.job, request, nullcontext())
        copies = await launcher.ready()
        try:
            copies.go()
            endings = await steps.off_loop(lambda: copies.relay_merged(command.streams))
            if not any(isinstance(one, Ending) and one.was_stopped for one in endings):
                await launcher.record(copies, endings)
        finally:
            await steps.off_loop(copies.close)
    failed = (rank for rank, one in enumerate(endings) if not isinstance(one, Ending) or one.status)
    rank = next(failed, 0)
    return command.result(endings[rank], copies.processes[rank].host)


async def _rank_to_run_in(api: ChooserApi, hold: OwnedHold, rank: int | None) -> int:
    if hold.is_released or await api.is_lost(hold):
        raise RefusedError(f"the hold {hold.key} has ended; take another")
    ranks: Sequence[int] = range(len(hold.slots))
    if rank is not None:
        ranks = [parse_count(rank, "rank", maximum=ranks[-1])]
    for one in ranks:
        if not hold.slots[one].get("fake"):
            return one
    names = ", ".join(hold.hostnames[one] for one in ranks)
    raise RefusedError(f"nothing can run on a fake host ({names}); hold a real one too")


async def ready_on_hold(api: ChooserApi, hold: OwnedHold, job: Job, rank: int | None) -> Copies:
    """The job's one copy, waiting for its go. The caller closes it."""
    rank = await _rank_to_run_in(api, hold, rank)
    copies = Copies(api, job, hold, rank=rank)
    try:
        for problem in (await copies.get_ready()).values():
            if problem.is_hosts_fault:
                await starting.start_failed(api, hold, rank)
            raise problem
    except BaseException:
        await steps.off_loop(copies.close)
        raise
    return copies


async def run_on_hold(
    api: ChooserApi, hold: OwnedHold, argv: Argv, *, rank: int | None = None, **options: Any
) -> CompletedJob:
    with closing(Command(api, argv, **options)) as command:
        copies = await ready_on_hold(api, hold, command.job, rank)
        try:
            copies.go()
            (ending,) = await steps.off_loop(lambda: copies.relay([command.streams]))
        finally:
            await steps.off_loop(copies.close)
    return command.result(ending, copies.processes[0].host)
