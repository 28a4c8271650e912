"""The loop of a program that answers errands."""

import marshal
import os
import select
import sys
from collections.abc import Callable
from typing import Any

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, Channel, ErrandFailed


class Answering:
    def __init__(self) -> None:
        self._submitter = Channel(0, 1)
        self._submitter.outgoing += frames.GREETING

    def _exchange(self) -> None:
        select.select([0], [1] if self._submitter.outgoing else [], [])
        self._submitter.write()
        self._submitter.read()

    def send(self, kind: int, body: bytes) -> None:
        """This blocks while much is unsent, and exits if the submitter has gone."""
        self._submitter.send(kind, body)
        while len(self._submitter.outgoing) > CHUNK:
            self._exchange()
        if not self._submitter.is_open:
            sys.exit()

    def serve(self, answer: "Callable[[int, Any], bytes]") -> None:
        while self._submitter.is_open:
            self._exchange()
            for kind, body, _ in iter(self._submitter.take, None):
                try:
                    self._submitter.send(frames.DONE, answer(kind, marshal.loads(body)))
                except ErrandFailed as error:
                    self._submitter.send(frames.UNFIT, os.fsencode(str(error)))
