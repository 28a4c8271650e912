"""Finding what became of a detached try whose end the spool did not hear.

The chooser says when it no longer runs, and mostly how it ended. Its host has the rest: whether it
began at all, and output that has yet to be collected.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from schedload._client.blocking import block
from schedload._jobs.attempt import Attempt, Copy
from schedload._jobs.connection import Errands
from schedload._jobs.job import ConnectionLostError, RunnerLeft
from schedload._jobs.plans.updates import Updates
from schedload._jobs.spool.collecting import Collected
from schedload._jobs.wrapper import frames, kept
from schedload._model.endings import LOST, Ending
from schedload._model.errors import Error, JobCancelled, RefusedError

if TYPE_CHECKING:
    from schedload._model.messages import JobState

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 15

Result = Ending | Exception


class _StillThere(Exception):
    """It runs, though the chooser does not know of it."""


class Finding:
    """`collected` is where a batch's job has its output. `found` is called last."""

    def __init__(
        self,
        attempt: Attempt,
        updates: Updates,
        collected: Collected | None,
        found: Callable[[], object],
    ) -> None:
        self._attempt, self._updates, self._collected = attempt, updates, collected
        self._found, self._pause, self._has_warned = found, _FIRST_PAUSE_SECONDS, False
        self._ask()

    def _ask(self) -> None:
        self._updates.await_end(self._attempt.id, self._hear, of_one_try=True)

    def _hear(self, name: str, state: JobState) -> None:
        if (ending := _ending_in(state)) and (not self._collected or self._collected.is_here):
            self._take([ending] * len(self._attempt.copies), None)
        else:
            work = partial(self._ask_hosts, state)
            self._updates.loop.in_thread(work, self._take)

    def _take(self, results: list[Result], error: Exception | None) -> None:
        attempt = self._attempt
        if error:
            if not (self._has_warned or isinstance(error, _StillThere)):
                self._has_warned = True
                attempt.task.warn(
                    f"waiting to learn how {attempt.id} ended: {error}; if that host is gone for"
                    " good, `rschedule forget` it"
                )
            self._updates.loop.later(self._pause, self._ask)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            return
        for copy, result in zip(attempt.copies, results, strict=True):
            has_begun = isinstance(result, Ending | ConnectionLostError)
            copy.ending, copy.problem = (result, None) if has_begun else (None, result)  # type: ignore[assignment]
        self._found()
        if not (self._collected and self._collected.error):
            self._updates.loop.in_thread(self._forget, lambda *_: None)

    # In a thread

    @contextmanager
    def _login(self, copy: Copy) -> Iterator[Errands]:
        context, here = self._attempt.job.context, self._updates.api.here
        login = dict(context.login)
        with closing(Errands(context.ssh, copy.host, copy.address, here, environment=login)) as one:
            yield one

    def _forget(self) -> None:
        for copy in self._attempt.copies:
            with self._login(copy) as errands:
                errands.ask(frames.FORGET, (self._attempt.id.encode(), copy.start))

    def _ask_hosts(self, state: JobState) -> list[Result]:
        results = [self._ask_host(copy, state) for copy in self._attempt.copies]
        if any(isinstance(one, Ending | ConnectionLostError) for one in results):
            pairs = zip(self._attempt.copies, results, strict=True)
            return [_lost(copy) if isinstance(one, RunnerLeft) else one for copy, one in pairs]
        return results

    def _ask_host(self, copy: Copy, state: JobState) -> Result:
        try:
            with self._login(copy) as errands:
                there = errands.call(frames.LOOK, self._attempt.id.encode(), copy.start)
                result = _judge(copy, state, there)
                if self._collected and there["outputs"]:
                    self._collected.fetch(errands, there["outputs"])
                return result
        except Error:
            # A job that is lost for good, on a host that is not up, has been given up by force.
            is_lost = state.get("reason") == LOST
            if block(self._updates.api.find_host(copy.host, with_down=not is_lost)):
                raise
        return _never_began(state) if state["state"] == "unknown" else _lost(copy)


def _ending_in(state: JobState) -> Ending | None:
    if (status := state.get("status")) is None:
        return None
    return Ending.of(status, state["reason"], state["elapsed"] or 0, state["message"] or "")


def _lost(copy: Copy) -> ConnectionLostError:
    why = f"it was lost on {copy.host}: nobody saw how it ended"
    return ConnectionLostError(why, is_hosts_fault=False, has_gone=True)


def _never_began(state: JobState) -> RefusedError:
    if by := state.get("cancelled_by"):
        return JobCancelled(f"it was cancelled by {by}")
    return RunnerLeft("it had not begun")


def _judge(copy: Copy, state: JobState, there: dict[str, Any]) -> Result:
    """`there` is what `kept.look` has found."""
    if ending := _ending_in(state):
        return ending
    if there["report"] == kept.NEVER_BEGAN:
        # A crash of the host may have lost the receipt.
        may_have_run = there["has_rebooted"] and state["state"] == "ended"
        return _lost(copy) if may_have_run else _never_began(state)
    if there["report"].endswith(b"\n"):
        try:
            return Ending(there["report"])
        except ValueError:
            return _lost(copy)
    if there["is_there"]:
        raise _StillThere
    return _lost(copy)
