"""Printing a job's output: from its files if they are visible here, else over ssh."""

from __future__ import annotations

import marshal
from contextlib import ExitStack, closing
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.connection import Errands
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.errands import answer
from schedload._jobs.wrapper.frames import ErrandFailed
from schedload._model.endings import EXITED
from schedload._model.errors import RefusedError
from schedload._model.units import parse_count

if TYPE_CHECKING:
    from schedload._jobs.streams import Sink
    from schedload._model.messages import JobState, LogPlace


_FOLLOW_SECONDS = 0.25
# A batch opens and finishes a job's files a moment after the chooser hears of its start and end.
_BATCH_SECONDS = 2


class _Output:
    """One copy's log, or the two files of a batch's job. Close it.

    A file here may have the log's path and be another one. Then the log is read over ssh. The files
    of a detached batch's job may be on its own host at first, and move when it has ended.
    """

    def __init__(self, name: str, logins: list[Errands], tail: int | None) -> None:
        self._name, self._tail, self._logins = name, tail, logins
        # Where to look, with None for this machine. The first is where they were last found.
        self._sources: list[Errands | None] = [None, *logins]
        self._offsets: dict[int, int] = {}
        # Those of a batch's job.
        self._files: list[Any] = []

    def close(self) -> None:
        for login in self._logins:
            login.close()

    def _ask(self, kind: int, *asked: object) -> bytes:
        errors: list[RefusedError] = []
        for source in self._sources:
            try:
                data = source.ask(kind, asked) if source else answer(kind, asked)
            except (ErrandFailed, ValueError):
                continue
            except RefusedError as error:
                errors.append(error)
                continue
            self._sources.sort(key=lambda one: one is not source)
            return data
        raise errors[-1]

    def _find_files(self, log: LogPlace, *, has_ended: bool) -> None:
        give_up_at = monotonic() + _BATCH_SECONDS
        while True:
            is_late = monotonic() > give_up_at
            try:
                self._files, is_whole = marshal.loads(self._ask(frames.FIND, log, self._name))
                if is_whole or is_late or not has_ended:
                    return
            except RefusedError as error:
                may_be_moving = "kept_on" in log or not has_ended
                if is_late or not may_be_moving or error.cause != "errand_failed":
                    raise
            sleep(_FOLLOW_SECONDS)

    def copy_to(self, sinks: tuple[Sink, ...], log: LogPlace, *, has_ended: bool) -> None:
        if not log["inode"] and (has_ended or not self._files):
            self._find_files(log, has_ended=has_ended)
        try:
            self._copy(sinks, log)
        except RefusedError:
            if "kept_on" not in log:
                raise
            self._find_files(log, has_ended=has_ended)
            self._copy(sinks, log)

    def _copy(self, sinks: tuple[Sink, ...], log: LogPlace) -> None:
        for at, place in enumerate(self._files or [log]):
            if at not in self._offsets and self._tail is not None:
                self._offsets[at] = int(self._ask(frames.TAIL, place, self._tail))
            self._offsets.setdefault(at, place["offset"])
            while data := self._ask(frames.READ, place, self._offsets[at]):
                self._offsets[at] += len(data)
                sinks[at](data)


def print_logs(
    api: ChooserApi,
    name: str,
    ssh: list[str],
    *sinks: Sink,
    follow: bool = False,
    tail: int | None = None,
) -> None:
    """`sinks` are for stdout and stderr. A detached job's log has both, and goes to the first."""
    # By file. A later try may go on in the same one.
    outputs: dict[object, _Output] = {}
    lines = None if tail is None else parse_count(tail, "tail")

    def print_more(state: JobState) -> bool:
        for log in state["logs"]:
            if (key := (log["path"], log["inode"])) not in outputs:
                places = filter(None, (log.get("kept_on"), (log["host"], log["address"])))
                logins = [Errands(ssh, host, address, api.here) for host, address in places]
                outputs[key] = stack.enter_context(closing(_Output(name, logins, lines)))
            outputs[key].copy_to(sinks, log, has_ended=state["state"] == "ended")
        if outputs and (why := state.get("message")) and state["reason"] == EXITED:
            api.warn(f"{name}: {why}")  # The log could not take this.
        if outputs or state["state"] not in ("running", "ended"):
            return not follow
        if state["state"] == "ended" and state["status"] is None:
            raise RefusedError(following.why_no_status(name, state))
        raise RefusedError(
            f"{name} was not started with --detach, so it has no log; `rschedule show {name}` says"
            " what is known of it"
        )

    with ExitStack() as stack:
        block(following.follow(api, name, _FOLLOW_SECONDS, print_more))
    if not outputs:
        api.warn(f"{name} has not started yet; --follow waits for it")
