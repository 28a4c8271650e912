"""Running calls that may hang, such as on a dead mount, without blocking the event loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import trio

Result = TypeVar("Result")


class WorkerThread:
    """Runs calls in a thread, one at a time.

    While one call hangs, later ones time out without starting a thread. A call that hangs does
    not delay the reporter's exit.
    """

    def __init__(self) -> None:
        self._limiter = trio.CapacityLimiter(1)

    async def call(self, function: Callable[[], Result], seconds: float) -> Result:
        with trio.move_on_after(seconds):
            return await trio.to_thread.run_sync(
                function, abandon_on_cancel=True, limiter=self._limiter
            )
        raise TimeoutError(f"no answer in {seconds:g} s")
