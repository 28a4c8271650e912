"""Finding a job or a batch by its id, and following it to its end."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING

from schedload._client import steps
from schedload._client.api import ChooserApi, each_chooser
from schedload._client.blocking import block
from schedload._client.history import read_history
from schedload._client.local_times import away_text
from schedload._jobs.spool.folder import revive
from schedload._model.addresses import format_address
from schedload._model.endings import (
    CANCELLED,
    INTERRUPTED,
    LOST,
    MEMORY,
    STOPPED,
    TIMEOUT,
    UNSTARTED,
    signal_of,
)
from schedload._model.errors import Error, RefusedError, UnavailableError, UsageError, recast
from schedload._model.text import parse_name
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._model.messages import JobState


# A submitter that is between two requests, or two choosers, is back well within this.
_AWAY_SECONDS = 10
_RETRY_SECONDS = 0.2
_CERTAIN = 3


class NoStatus(RefusedError):
    """It has ended, and has no exit status."""


def _certainty(state: JobState) -> int:
    """How much a chooser that gives this answer knows."""
    if state["state"] == "ended" and state["status"] is None:
        return 2
    return {"unknown": 0, "away": 1}.get(state["state"], _CERTAIN)


async def locate(
    api: ChooserApi, name: str, stack: ExitStack, seconds: float = 0
) -> tuple[JobState, ChooserApi]:
    """Its state, and the chooser that knows most of it, which stays open as long as `stack`.

    Wait up to `seconds` for it to end.
    """
    best = await api.find_job(parse_name(name, "an id"), seconds), api
    if _certainty(best[0]) == _CERTAIN:
        return best
    unasked = []
    for chooser in stack.enter_context(each_chooser(api)):
        try:
            found = await chooser.find_job(name, seconds), chooser
        except Error:
            unasked.append(format_address(chooser.choosers.connection.addresses[0]))
            continue
        best = max(best, found, key=lambda pair: _certainty(pair[0]))
    best[0]["unasked"] = unasked
    return best


async def state_of(api: ChooserApi, name: str, seconds: float = 0) -> JobState:
    with ExitStack() as stack:
        return (await locate(api, name, stack, seconds))[0]


def unknown(name: str, state: JobState) -> RefusedError:
    hint = "none with that id is waiting, running or in the history"
    if unasked := state.get("unasked"):
        hint = f"the chooser at {unasked[0]} may know it, but did not answer"
    return RefusedError(f"there is no job or batch {name}; {hint}", cause="unknown_job", id=name)


async def find(api: ChooserApi, name: str) -> JobState:
    """Even the first try waits for a chooser that is restarting."""
    give_up_at = monotonic() + api.choosers.timeout
    while True:
        try:
            state = await state_of(api, name)
        except UnavailableError:
            if monotonic() > give_up_at:
                raise
            await steps.sleep(_RETRY_SECONDS)
            continue
        if state["state"] == "unknown":
            raise unknown(name, state)
        return state


def check_known(api: ChooserApi, names: Iterable[str]) -> None:
    """This blocks. It raises UsageError for an id that no chooser knows."""
    for name in names:
        try:
            block(find(api, name))
        except RefusedError as error:
            raise recast(
                error, UsageError if error.cause == "unknown_job" else RefusedError
            ) from None


async def ids_of(api: ChooserApi, user: str | None, name: str | None) -> list[str]:
    """A user's jobs and batches that wait or run, or those with a name. By default the caller's.

    If none of those has the name, the last that had it. A job that this process is in is left out.
    """
    user = user or (await api.welcome())["user"]
    own = os.environ.get("SCHEDLOAD_JOB_ID", "").partition(".")[0]
    found: dict[str, None] = {}
    for row in (await api.ask("ps", user=user))["rows"]:
        whole = row["id"].partition(".")[0]
        if name is None or name == row.get("batch_name"):
            found |= {} if whole == own else {whole: None}
        elif name == row.get("name"):
            found[row["id"] if row["batch"] else whole] = None
    if name is None or found:
        return list(found)
    if not (ended := await read_history(api, {"user": user, "name": parse_name(name, "a name")})):
        raise RefusedError(f"{user} has no job or batch named {name}", cause="unknown_job")
    return [ended[-1]["id"]]


async def follow(
    api: ChooserApi, name: str, period: float, is_enough: Callable[[JobState], object]
) -> JobState:
    """Show its state to `is_enough` every `period`, up to the end, and return the last.

    While no chooser answers, the state stays as it was.
    """
    state, seen_at = await find(api, name), monotonic()
    while not is_enough(state) and state["state"] != "ended":
        asked_at = monotonic()
        if "away" in state:
            api.warn(f"{name}: {away_text(state['away'])}; waiting")
            revive()
        try:
            latest = await state_of(api, name, period)
            # A standby may not know a job of a chooser that is down.
            if not (latest["state"] == "unknown" and latest.get("unasked")):
                state = latest
        except UnavailableError:
            seen_at = monotonic()
        if state["state"] == "unknown" and "." in name and not state.get("unasked"):
            raise unknown(name, state)  # Its batch has ended without it.
        if state["state"] not in ("away", "unknown") or "away" in state:
            seen_at = monotonic()
        elif asked_at > seen_at + _AWAY_SECONDS:
            raise NoStatus(f"{name} has no status: its rschedule has been killed or is stopped")
        if state["state"] != "ended":
            await steps.sleep(max(0, asked_at + period - monotonic()))
    return state


def why_no_status(name: str, state: JobState) -> str:
    if state["reason"] == CANCELLED and not state["cancelled_by"]:
        return f"job {name} was cancelled: {state['message']}"
    if state["reason"] == CANCELLED:
        return f"job {name} was cancelled by {state['cancelled_by']}, and has no status"
    if state["reason"] == UNSTARTED:
        return f"job {name} never started: {state['message']}"
    assert state["reason"] == LOST
    return f"job {name} is lost: {state['message'] or 'nobody saw how it ended'}"


async def final_state(api: ChooserApi, name: str, timeout: float = FOREVER) -> JobState | None:
    """It has a status. None means that the time has run out."""
    give_up_at = monotonic() + timeout
    state = await follow(api, name, min(1, timeout / 4), lambda _: monotonic() >= give_up_at)
    if state["state"] != "ended":
        return None
    if state["status"] is None:
        raise NoStatus(why_no_status(name, state))
    if not state["status"] and state["reason"] in (CANCELLED, INTERRUPTED):
        state["status"] = STOPPED
    return state


def why_cut_short(name: str, state: JobState) -> str | None:
    """Of a job that has a status."""
    status, why = state["status"], state["message"]
    if state["reason"] == CANCELLED:
        return f"job {name} was cancelled by {state['cancelled_by']}"
    if state["reason"] == TIMEOUT:
        return f"job {name} was ended at its time limit"
    if state["reason"] == INTERRUPTED:
        return f"job {name} was interrupted"
    if state["reason"] == MEMORY:
        return f"job {name} was ended for its memory: {why}"
    if signal := signal_of(status):
        why = f"its status {status} stands for the signal {signal}"
    return why and f"job {name}: {why}"
