"""A batch's starts, ends and picks, many in one call."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from schedload._client.failover import Choosers
from schedload._client.heartbeat import Heartbeat
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.starting import end_frame, start_frame, take_answer

if TYPE_CHECKING:
    from schedload._client.requests import Keywords
    from schedload._model.messages import CopyEnding, JobResult, Started
    from schedload._wire import Message


class End(NamedTuple):
    """A hold to release, and its job of one copy if the chooser may have heard of that."""

    hold: OwnedHold
    job: OwnedJob | None
    endings: Mapping[int, CopyEnding]
    result: JobResult | None


class Round(NamedTuple):
    starts: list[tuple[OwnedHold, OwnedJob]]
    ends: list[End]
    picks: list[Mapping[str, Any]]
    # Whether to leave the ends and the picks undone if anyone else is waiting.
    unless_others_wait: bool


class RoundAnswer(NamedTuple):
    # None for a job that must be asked about singly.
    started: list[Started | None]
    # For the first picks.
    holds: list[OwnedHold]
    others_wait: bool


def _end_entry(end: End) -> Message:
    entry = end_frame(end.hold, end.job, end.endings) if end.job else {}
    return {**entry, **(end.result or {}), "key": end.hold.key}


def batch_round(
    choosers: Choosers, heartbeat: Heartbeat, asked: Round, picks: list[tuple[Message, Keywords]]
) -> RoundAnswer:
    for hold, job in asked.starts:
        heartbeat.add_job(hold, job)
    request = {
        "op": "batch_round",
        "session": heartbeat.session,
        "starts": [start_frame(hold, job.start) for hold, job in asked.starts],
        "ends": list(map(_end_entry, asked.ends)),
        "picks": [frame for frame, _ in picks],
        "unless_others_wait": asked.unless_others_wait,
    }
    asked_at, holds = monotonic(), []
    try:
        answer = choosers.call(request, retry=False)
        for (_, options), grant in zip(picks, answer["grants"], strict=False):
            grant["welcome"] = answer["welcome"]
            holds.append(heartbeat.keep(options["serial"], options, grant))
    finally:
        for _, options in picks[len(holds) :]:
            heartbeat.abandon(options["serial"])
    for end in () if asked.unless_others_wait and answer["others_wait"] else asked.ends:
        end.hold.is_released, end.hold.jobs = True, ()
        heartbeat.forget(end.hold)
    started = [
        one if one and take_answer(hold, job, one, asked_at) else None
        for (hold, job), one in zip(asked.starts, answer["started"], strict=True)
    ]
    return RoundAnswer(started, holds, answer["others_wait"])
