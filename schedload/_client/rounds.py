"""A submitter's starts, ends and picks, many in one call."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from schedload._client import requests
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.starting import End, end_frame, start_frame, take_answer
from schedload._wire import Message

if TYPE_CHECKING:
    from schedload._model.messages import CopyStart, Started


class Round(NamedTuple):
    """Each of its holds has one slot."""

    starts: list[tuple[OwnedHold, OwnedJob]]
    ends: list[End]
    # With a job, that is started too if there is a runner for it on the host that is picked.
    picks: list[tuple[Mapping[str, Any], OwnedJob | None]]
    # By their hosts.
    runners: dict[str, list[CopyStart]]


class Granted(NamedTuple):
    hold: OwnedHold
    # If its job has been started: the index of its runner, and an answer if that is still fresh.
    runner: int | None
    started: Started | None


class RoundAnswer(NamedTuple):
    # None for a job that must be asked about singly.
    started: list[Started | None]
    granted: list[Granted | None]


def _end_entry(end: End) -> Message:
    entry = end_frame(end.hold, end.job, end.endings) if end.job else {}
    return {**entry, **next(iter(end.results), {}), "key": end.hold.key}


async def batch_round(api: ChooserApi, asked: Round) -> RoundAnswer:
    """If this raises, each start, end and pick can be done singly."""
    heartbeat, picks = api.heartbeat, []
    split = (requests.split(request) for request, _ in asked.picks)
    # Every request is checked before the heartbeat is told of any.
    checked = [(api.owned_frame([part], options), options) for part, options in split]
    for (frame, options), (_, job) in zip(checked, asked.picks, strict=True):
        options = await heartbeat.begin(options)
        if job:
            heartbeat.expect_job(options["serial"], job)
            frame["start"] = job.start
        picks.append((frame | options, options))
    for hold, job in asked.starts:
        heartbeat.add_job(hold, job)
    request = {
        "op": "batch_round",
        "session": heartbeat.session,
        "starts": [start_frame(hold, job.start) for hold, job in asked.starts],
        "ends": list(map(_end_entry, asked.ends)),
        "picks": [frame for frame, _ in picks],
        "runners": asked.runners,
    }
    asked_at = monotonic()

    def usable(hold: OwnedHold, job: OwnedJob, started: Started | None) -> Started | None:
        return started if started and take_answer(hold, job, started, asked_at) else None

    def keep(options: requests.Keywords, grant: Any) -> Granted | None:
        if not grant:
            heartbeat.abandon(options["serial"])
            return None
        grant["welcome"], runner = answer["welcome"], grant.get("runner")
        hold = heartbeat.keep(options["serial"], options, grant, has_job=runner is not None)
        if runner is None:
            return Granted(hold, None, None)
        hold.jobs[0].start["copies"] = [asked.runners[hold.hostnames[0]][runner]]
        return Granted(hold, runner, usable(hold, hold.jobs[0], grant["started"]))

    try:
        answer = await api.choosers.call(request, retry=False)
    except BaseException:
        for _, options in picks:
            heartbeat.abandon(options["serial"])
        raise
    for end in asked.ends:
        end.hold.is_released, end.hold.jobs = True, ()
        heartbeat.forget(end.hold)
    return RoundAnswer(
        [usable(*start, one) for start, one in zip(asked.starts, answer["started"], strict=True)],
        [keep(options, one) for (_, options), one in zip(picks, answer["grants"], strict=True)],
    )
