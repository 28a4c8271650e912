"""A batch's starts, ends and picks, many in one call."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

from schedload._client import requests
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.starting import end_frame, start_frame, take_answer
from schedload._model.messages import CopyEnding, JobResult, Started
from schedload._wire import Message


class End(NamedTuple):
    """A hold to release. `job` is None if the chooser was never told of one."""

    hold: OwnedHold
    job: OwnedJob | None
    endings: Mapping[int, CopyEnding]
    result: JobResult | None


class Pick(NamedTuple):
    """With a `job`, that is started too if the hold is on `host`."""

    request: Mapping[str, Any]
    host: str
    job: OwnedJob | None


class Round(NamedTuple):
    starts: list[tuple[OwnedHold, OwnedJob]]
    ends: list[End]
    picks: list[Pick]
    # Whether to leave the ends and the picks undone if anyone else is waiting.
    unless_others_wait: bool


class RoundAnswer(NamedTuple):
    # None for a job that must be asked about singly.
    started: list[Started | None]
    # One for each pick, up to the first that was refused. `hold.jobs` has a job that was started.
    granted: list[tuple[OwnedHold, Started | None]]
    others_wait: bool


def _end_entry(end: End) -> Message:
    entry = end_frame(end.hold, end.job, end.endings) if end.job else {}
    return {**entry, **(end.result or {}), "key": end.hold.key}


async def batch_round(api: ChooserApi, asked: Round) -> RoundAnswer:
    """If this raises, each start, end and pick can be done singly."""
    heartbeat, picks = api.heartbeat, []
    split = (requests.split(pick.request) for pick in asked.picks)
    # Every request is checked before the heartbeat is told of any.
    for frame, options in [(api.owned_frame([part], options), options) for part, options in split]:
        options = await heartbeat.begin(options)
        picks.append((frame | options, options))
    for hold, job in asked.starts:
        heartbeat.add_job(hold, job)
    for (frame, options), pick in zip(picks, asked.picks, strict=True):
        if pick.job:
            heartbeat.expect_job(options["serial"], pick.job)
            frame |= {"start_on": pick.host, "start": pick.job.start}
    request = {
        "op": "batch_round",
        "session": heartbeat.session,
        "starts": [start_frame(hold, job.start) for hold, job in asked.starts],
        "ends": list(map(_end_entry, asked.ends)),
        "picks": [frame for frame, _ in picks],
        "unless_others_wait": asked.unless_others_wait,
    }
    asked_at, granted = monotonic(), []

    def usable(hold: OwnedHold, job: OwnedJob, started: Started | None) -> Started | None:
        return started if started and take_answer(hold, job, started, asked_at) else None

    try:
        answer = await api.choosers.call(request, retry=False)
        for (_, options), grant in zip(picks, answer["grants"], strict=False):
            grant["welcome"], started = answer["welcome"], grant.get("started")
            hold = heartbeat.keep(options["serial"], options, grant, has_job=bool(started))
            granted.append((hold, started and usable(hold, hold.jobs[0], started)))
    finally:
        for _, options in picks[len(granted) :]:
            heartbeat.abandon(options["serial"])
    for end in () if asked.unless_others_wait and answer["others_wait"] else asked.ends:
        end.hold.is_released, end.hold.jobs = True, ()
        heartbeat.forget(end.hold)
    starts = zip(asked.starts, answer["started"], strict=True)
    return RoundAnswer(
        [usable(*start, one) for start, one in starts], granted, answer["others_wait"]
    )
