"""Telling the chooser of the jobs that run under this process's holds."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from schedload._client import steps
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._model.errors import Error, UnavailableError
from schedload._wire import Message

if TYPE_CHECKING:
    from schedload._model.messages import CopyEnding, JobResult, JobStart, Started

# A confirmation that is older than this, as after Ctrl-Z, is asked for again.
_FRESH_SECONDS = 2
_RETRY_SECONDS = 0.05


class End(NamedTuple):
    """The end of a try. `job` is None if the chooser was never told of one."""

    hold: OwnedHold
    job: OwnedJob | None
    # Those that are known, by rank.
    endings: Mapping[int, CopyEnding]
    results: list[JobResult]
    # Whether the hold is the caller's, or is left to another job.
    keeps_hold: bool


async def start_job(api: ChooserApi, hold: OwnedHold, job: OwnedJob) -> Started:
    """Have the chooser confirm the hold, and charge it to the job. Then call `end_job`."""
    api.heartbeat.add_job(hold, job)
    # After a restart, the heartbeat or the host's reporter may not be back yet.
    for _ in range(1 + int(api.choosers.timeout / _RETRY_SECONDS)):
        asked_at = monotonic()
        started: Started = await api.choosers.call(start_frame(hold, job.start))
        if hold.is_released or (hold.is_lost and started["state"] == "later"):
            break
        if take_answer(hold, job, started, asked_at):
            return started
        await steps.sleep(_RETRY_SECONDS)
    if "why" in started and not (hold.is_released or hold.is_lost):
        return {"state": "lapsed", "why": started["why"]}
    return {"state": "lapsed"}


def take_answer(hold: OwnedHold, job: OwnedJob, started: Started, asked_at: float) -> bool:
    """Say whether the chooser's answer can be acted on."""
    if started["state"] == "started":
        job.started_at = job.started_at or asked_at
        for copy in job.start["copies"]:
            hold.slots[copy["rank"]].update({"pid": copy["session"], "born": None})
    return started["state"] != "later" and monotonic() < asked_at + _FRESH_SECONDS


def start_frame(hold: OwnedHold, start: JobStart) -> Message:
    origin = {name: hold.options[name] for name in ("session", "serial")}
    epoch = hold.confirmed_by["epoch"]
    return {"op": "start_job", "key": hold.key, "epoch": epoch, **origin, "job": start}


def end_frame(hold: OwnedHold, job: OwnedJob, endings: Mapping[int, CopyEnding]) -> Message:
    return {
        "op": "end_job",
        "id": job.start["id"],
        "session": hold.options["session"],
        "endings": [{**ending, "rank": rank} for rank, ending in endings.items()],
    }


async def _tell(api: ChooserApi, request: Message) -> None:
    """No chooser need be answering. It learns of an end from the reporter or the heartbeat too."""
    with suppress(Error):
        await api.choosers.call(request, retry=False)


async def end_job(api: ChooserApi, end: End) -> None:
    hold, job, endings, results, keeps_hold = end
    if job:
        await _tell(api, end_frame(hold, job, endings))
        api.heartbeat.remove_job(hold, job)
    if keeps_hold:
        if any(result["outcome"] == "unstarted" for result in results):
            await _tell(api, {"op": "start_failed", "key": hold.key, "rank": min(endings)})
    elif len(hold.slots) == 1 and results:
        await api.release(hold, results[0]["outcome"], results[0].get("elapsed"))
    else:
        await api.release(hold)
        # The chooser keeps only the last result for each host, so put failures last.
        results = sorted(results, key=lambda result: result["outcome"] != "ok")
        if results:
            await _tell(api, {"op": "job_results", "job": hold.options["job"], "results": results})


async def await_chooser(api: ChooserApi, seconds: float) -> None:
    """Wait this long for one that is restarting."""
    give_up_at = monotonic() + seconds
    while True:
        try:
            await api.ping()
            return
        except UnavailableError:
            if monotonic() >= give_up_at:
                raise
        await steps.sleep(4 * _RETRY_SECONDS)
