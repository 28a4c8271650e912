"""Reading a detached job's output: from its file if that is visible here, else over ssh."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._jobs import following
from schedload._jobs.launch import warn
from schedload._jobs.ssh_transport import Errands
from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.errands import Unfit, read_log
from schedload._model.errors import RefusedError

if TYPE_CHECKING:
    from schedload._jobs.streams import Sink
    from schedload._model.messages import JobState, LogPlace


_FOLLOW_SECONDS = 0.25


def _is_visible(log: LogPlace) -> bool:
    """A file here may have the same path and be another one."""
    try:
        return str(os.stat(log["path"]).st_ino) == log["inode"]
    except (OSError, ValueError):
        return False


class _LogReader:
    def __init__(self, log: LogPlace, ssh: list[str], here: str) -> None:
        self._path, self._offset = log["path"], log["offset"]
        self._errands = None
        if not _is_visible(log):
            self._errands = Errands(ssh, log["host"], log["address"], here)

    def _read(self) -> bytes:
        if self._errands:
            return self._errands.ask(frames.READ, b"%d %s" % (self._offset, self._path))
        try:
            return read_log(self._path, self._offset)
        except Unfit as error:
            raise RefusedError(str(error)) from None

    def copy_to(self, sink: Sink, end: int | None) -> None:
        """What is past `end` is another job's."""
        while data := self._read()[: None if end is None else max(0, end - self._offset)]:
            self._offset += len(data)
            sink(data)

    def close(self) -> None:
        if self._errands:
            self._errands.close()


def print_logs(api: ChooserApi, name: str, ssh: list[str], sink: Sink, *, follow: bool) -> None:
    readers: list[_LogReader] = []

    def print_more(state: JobState) -> bool:
        for log in state["logs"][len(readers) :]:
            readers.append(stack.enter_context(closing(_LogReader(log, ssh, api.here))))
        for reader, log in zip(readers, state["logs"], strict=False):
            reader.copy_to(sink, log["end"])
        if readers or state["state"] not in ("running", "ended"):
            return not follow
        if state["state"] == "ended" and state["status"] is None:
            raise RefusedError(following.why_no_status(name, state))
        raise RefusedError(f"{name} was not started with --detach, so it has no log")

    with ExitStack() as stack:
        block(following.follow(api, name, _FOLLOW_SECONDS, print_more))
    if not readers:
        warn(f"{name} has not started yet; --follow waits for it")
