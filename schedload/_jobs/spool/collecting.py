"""Bringing a job's output from a host that does not share its batch's directory."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import Any

from schedload._jobs.connection import Errands
from schedload._jobs.streams import Sink, writer
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError

_NAMES = ("out", "err")


class Collected:
    """The two files of one try, whose paths are `stem` and a name.

    They get those names only once both are whole and on disk, since the host then drops its own.
    """

    def __init__(self, stem: str, umask: int) -> None:
        self._stem, self._umask = stem, umask
        self._drafts: dict[str, io.FileIO] = {}
        # Why they could not be written, if they could not.
        self.error: Exception | None = None
        self.was_sent = False

    @property
    def is_here(self) -> bool:
        return os.path.exists(self._stem + _NAMES[-1])

    def open_file(self, name: str, mode: int = 0) -> Sink:
        if name not in _NAMES:
            raise RefusedError("its host sent a file that is no job's output")
        self.was_sent, self._drafts[name] = True, io.FileIO(f"{self._stem}{name}.part", "w")
        with suppress(PermissionError):  # Some file systems have no modes.
            os.fchmod(self._drafts[name].fileno(), 0o666 & ~self._umask)
        return writer(self._drafts[name])

    def fetch(self, errands: Errands, places: list[dict[str, Any]]) -> None:
        """This blocks, and raises Error if the login fails."""
        self.drop()
        try:
            for name, place in zip(_NAMES, places, strict=True):
                write, offset = self.open_file(name), 0
                while data := errands.ask(frames.READ, (place, offset)):
                    write(data)
                    offset += len(data)
        except OSError as error:
            self.error = error
        self.finish()

    def finish(self) -> None:
        try:
            for name in () if self.error else filter(self._drafts.get, _NAMES):
                with self._drafts[name] as draft:
                    if draft.tell():
                        os.fsync(draft)
                os.rename(self._drafts.pop(name).name, self._stem + name)
        except OSError as error:
            self.error = error
        self.drop()

    def drop(self) -> None:
        while self._drafts:
            draft = self._drafts.popitem()[1]
            with suppress(OSError), draft:
                os.unlink(draft.name)
