"""Telling the chooser of the jobs that run under this process's holds."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import TYPE_CHECKING

from schedload._client import steps
from schedload._model.errors import ChooserTooOld, RefusedError, UnavailableError

if TYPE_CHECKING:
    from schedload._client.failover import Choosers
    from schedload._client.heartbeat import Heartbeat
    from schedload._client.owned_hold import OwnedHold, OwnedJob
    from schedload._model.messages import CopyEnding, JobStart, Started
    from schedload._wire import Message

# A confirmation that is older than this, as after Ctrl-Z, is asked for again.
_FRESH_SECONDS = 2
_RETRY_SECONDS = 0.05


async def start_job(
    choosers: Choosers, heartbeat: Heartbeat, hold: OwnedHold, job: OwnedJob
) -> Started:
    heartbeat.add_job(hold, job)
    # After a restart, the heartbeat or the host's reporter may not be back yet.
    for _ in range(1 + int(choosers.timeout / _RETRY_SECONDS)):
        asked_at = monotonic()
        started = await _ask_to_start(choosers, hold, job.start)
        if hold.is_released or (hold.is_lost and started["state"] == "later"):
            break
        if take_answer(hold, job, started, asked_at):
            return started
        await steps.sleep(_RETRY_SECONDS)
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


async def _ask_to_start(choosers: Choosers, hold: OwnedHold, start: JobStart) -> Started:
    try:
        if "operations" in hold.confirmed_by or start["detached"]:
            started: Started = await choosers.call(start_frame(hold, start))
            return started
    except ChooserTooOld:
        if start["detached"]:
            raise
    try:  # A chooser of release 1.0.0 refuses this if the hold has ended.
        for copy in start["copies"]:
            process = {"pid": copy["session"], "rank": copy["rank"]}
            await choosers.call({"op": "attach", "key": hold.key, "confirm": False, **process})
    except RefusedError:
        return {"state": "later"}
    return {"state": "started", "reporters": [None] * len(start["copies"])}


async def end_job(
    choosers: Choosers,
    heartbeat: Heartbeat,
    hold: OwnedHold,
    job: OwnedJob,
    endings: Mapping[int, CopyEnding],
) -> None:
    try:
        if "operations" in hold.confirmed_by:
            await choosers.call(end_frame(hold, job, endings), retry=False)
    except (UnavailableError, ChooserTooOld):
        pass  # Its reporter will say, or the heartbeat that it runs no more.
    finally:
        heartbeat.remove_job(hold, job)
