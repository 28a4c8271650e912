"""Reading a detached job's output: from its file if that is visible here, else over ssh."""

from __future__ import annotations

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.connection import Errands
from schedload._jobs.job import warn
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.errands import ErrandFailed, read_log
from schedload._model.errors import RefusedError

if TYPE_CHECKING:
    from schedload._jobs.streams import Sink
    from schedload._model.messages import JobState, LogPlace


_FOLLOW_SECONDS = 0.25


class _LogReader:
    """A file here may have the log's path and be another one. Then the log is read over ssh."""

    def __init__(self, log: LogPlace, ssh: list[str], here: str) -> None:
        self._offset, self._is_here = log["offset"], True
        self._errands = Errands(ssh, log["host"], log["address"], here)

    def _read(self, log: LogPlace) -> bytes:
        try:
            if self._is_here:
                return read_log(dict(log), self._offset)
        except (ErrandFailed, ValueError):
            self._is_here = False
        return self._errands.ask(frames.READ, (log, self._offset))

    def copy_to(self, sink: Sink, log: LogPlace) -> None:
        while data := self._read(log):
            self._offset += len(data)
            sink(data)

    def close(self) -> None:
        self._errands.close()


def print_logs(api: ChooserApi, name: str, ssh: list[str], sink: Sink, *, follow: bool) -> None:
    readers: list[_LogReader] = []

    def print_more(state: JobState) -> bool:
        for log in state["logs"][len(readers) :]:
            readers.append(stack.enter_context(closing(_LogReader(log, ssh, api.here))))
        for reader, log in zip(readers, state["logs"], strict=False):
            reader.copy_to(sink, log)
        if readers or state["state"] not in ("running", "ended"):
            return not follow
        if state["state"] == "ended" and state["status"] is None:
            raise RefusedError(following.why_no_status(name, state))
        raise RefusedError(f"{name} was not started with --detach, so it has no log")

    with ExitStack() as stack:
        block(following.follow(api, name, _FOLLOW_SECONDS, print_more))
    if not readers:
        warn(f"{name} has not started yet; --follow waits for it")
