"""A submitter's starts, ends and picks, many in one call. Each of their holds has one slot."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import requests
from schedload._client.api import ChooserApi
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._client.starting import End, end_frame, start_frame, take_answer
from schedload._wire import Message

if TYPE_CHECKING:
    from schedload._model.messages import Started


def _end_entry(end: End) -> Message:
    entry = end_frame(end.hold, end.job, end.endings) if end.job else {}
    return (
        entry if end.keeps_hold else {**entry, **next(iter(end.results), {}), "key": end.hold.key}
    )


async def batch_round(
    api: ChooserApi,
    starts: list[tuple[OwnedHold, OwnedJob]],
    ends: list[End],
    picks: list[dict[str, Any]],
) -> tuple[list[Started | None], list[OwnedHold | None]]:
    """Return an answer for each start, or None if it must be asked singly; and each pick's hold.

    If this raises, each start, end and pick can be done singly.
    """
    heartbeat, split = api.heartbeat, map(requests.split, picks)
    # Every request is checked before the heartbeat is told of any.
    checked = [(api.owned_frame([part], options), options) for part, options in split]
    begun = [(frame, await heartbeat.begin(options)) for frame, options in checked]
    for hold, job in starts:
        heartbeat.add_job(hold, job)
    request = {
        "op": "batch_round",
        "session": heartbeat.session,
        "starts": [start_frame(hold, job.start) for hold, job in starts],
        "ends": list(map(_end_entry, ends)),
        "picks": [frame | options for frame, options in begun],
    }
    asked_at, holds = monotonic(), []
    answer: Message = {"grants": [None] * len(picks)}
    try:
        answer = await api.choosers.call(request, retry=False)
    finally:
        for (_, options), grant in zip(begun, answer["grants"], strict=True):
            if grant:
                grant["welcome"] = answer["welcome"]
            else:
                heartbeat.abandon(options["serial"])
            holds.append(grant and heartbeat.keep(options["serial"], options, grant))
    for end in ends:
        if end.job:
            heartbeat.remove_job(end.hold, end.job)
        if not end.keeps_hold:
            end.hold.is_released = True
            heartbeat.forget(end.hold)
    answers = zip(starts, answer["started"], strict=True)
    return [
        one if one and take_answer(*start, one, asked_at) else None for start, one in answers
    ], holds
