"""Reaching one's own running job: a shell beside it, which needs no hold, and its ports."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.owned_hold import OwnedHold
from schedload._jobs import following
from schedload._jobs.attempt import Attempt
from schedload._jobs.dispatch import Dispatcher
from schedload._jobs.forwarding import Forwards, Say
from schedload._jobs.single import most_at_once
from schedload._model.errors import AuthError, RefusedError

if TYPE_CHECKING:
    from schedload._model.messages import JobState, Runner

_FOLLOW_SECONDS = 1


def _own_runner(api: ChooserApi, name: str, state: JobState) -> Runner | None:
    """None if it has yet to start."""
    runner = state.get("runner")
    if runner and runner["user"] != block(api.welcome())["user"]:
        raise AuthError(f"{name} is {runner['user']}'s; you can reach only your own jobs")
    if state["state"] == "running" and not runner:
        raise RefusedError(f"{name} is a batch; name one of its jobs, as `rschedule ps` lists them")
    return runner


def running_job(api: ChooserApi, name: str) -> Runner:
    state = block(following.find(api, name))
    if not (runner := _own_runner(api, name, state)):
        how = "has ended" if state["state"] == "ended" else "is not running"
        raise RefusedError(f"{name} {how}; `rschedule show {name}` says more")
    return runner


def slot_of(runner: Runner) -> tuple[OwnedHold, int]:
    """It stands for the job's own hold, which stays its submitter's."""
    slot = {"host": runner["host"], "load": 0}
    slot |= {"address": runner["address"]} if runner["address"] else {}
    grant: Any = {"key": "", "slots": [slot], "welcome": {}, "exclusive": False}
    return OwnedHold({}, grant), 0


class Unheld(Dispatcher):
    """For tasks that have a `slot_of` a job. The chooser is told nothing of them."""

    def __init__(self, api: ChooserApi) -> None:
        super().__init__(api, most_at_once())

    def confirm(self, attempt: Attempt) -> None:
        attempt.confirmed({"state": "started", "reporters": [None]})

    def release(self, attempt: Attempt) -> None:
        self.logins.let_go(attempt)
        attempt.released(is_heard=True)


def forward(
    api: ChooserApi, name: str, ports: list[tuple[int, int]], ssh: list[str], say: Say
) -> None:
    """From the job's start to its end, through all its tries. This blocks."""
    runners: list[Runner] = []
    has_warned = False

    def look(state: JobState) -> None:
        nonlocal has_warned
        if (runner := _own_runner(api, name, state)) and runner not in runners:
            runners.append(runner)
            forwards.lead_to(runner["host"], runner["address"], runner, say)
        elif state["state"] == "waiting" and not (runners or has_warned):
            has_warned = True
            forwards.reserve()  # Only to refuse a port now. A job on this machine may need it.
            forwards.close()
            api.warn(f"{name} has not started yet; waiting")

    with closing(Forwards(ports, ssh, api.here)) as forwards:
        block(following.follow(api, name, _FOLLOW_SECONDS, look))
    if not runners:
        raise RefusedError(f"{name} has ended; `rschedule show {name}` says more")
