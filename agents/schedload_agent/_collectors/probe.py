"""Calls that may hang, and saying so once."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

import trio

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Probe:
    """Runs calls in a thread, one at a time.

    A call that hangs keeps its turn, so later ones time out without starting a thread, and it
    does not hold up the reporter's exit.
    """

    def __init__(self) -> None:
        self._turn = trio.CapacityLimiter(1)

    async def call(self, function: Callable[[], Result], seconds: float) -> Result:
        with trio.move_on_after(seconds):
            return await trio.to_thread.run_sync(
                function, abandon_on_cancel=True, limiter=self._turn
            )
        raise TimeoutError(f"no answer in {seconds:g} s")


class Trouble:
    """Logs a recurring collector's fault when it begins, changes and ends."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._fault = ""

    def note(self, fault: str) -> None:
        """An empty `fault` means that all is well."""
        if fault and fault != self._fault:
            log.warning("%s: %s", self._subject, fault)
        elif self._fault and not fault:
            log.info("%s works again", self._subject)
        self._fault = fault
