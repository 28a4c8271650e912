"""The time of day that the choosers keep. This host's own clock may be wrong, or be set."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import trio


class FarmTime:
    def __init__(self) -> None:
        # The choosers, in the order of the settings. The first that has told its time is believed.
        self.choosers: Sequence[Hashable] = ()
        self._offsets: dict[Hashable, float] = {}
        self.on_change: Callable[[], None] = lambda: None

    def hear(self, chooser: Hashable, time: object) -> None:
        """`time` is from a welcome or a pong. It is None if there is none, or the link is lost."""
        if isinstance(time, int | float):
            self._offsets[chooser] = time - trio.current_time()
        else:
            self._offsets.pop(chooser, None)
        self.on_change()

    def now(self) -> float | None:
        """None while no chooser tells the time."""
        offsets = (self._offsets[one] for one in self.choosers if one in self._offsets)
        return next((trio.current_time() + offset for offset in offsets), None)
