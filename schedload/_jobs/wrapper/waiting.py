"""Waiting for descriptors and signals at once."""

import os
import select
import signal
from time import monotonic

from schedload._jobs.wrapper.frames import CHUNK

NEVER = float("inf")
ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
# From a login of the job's own user.
CANCEL_SIGNAL = signal.SIGUSR1
# Processes that are not our children are looked at this often while they end.
POLL_SECONDS = 0.02


def close_standard_streams() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)
    os.close(nothing)


class Waiter:
    """A process makes one. `caught` gathers the signals that have arrived."""

    def __init__(self) -> None:
        self.caught: set[int] = set()
        self._woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, CANCEL_SIGNAL, *ENDING_SIGNALS):
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    @property
    def must_end(self) -> bool:
        return not self.caught.isdisjoint(ENDING_SIGNALS)

    def wait(self, sources: "list[int]", sinks: "list[int]", until: float) -> "list[int]":
        """Return the sources that can be read."""
        seconds = max(0, min(until - monotonic(), 3600))
        readable = select.select([self._woken, *sources], sinks, [], seconds)[0]
        if self._woken in readable:
            self.caught.update(os.read(self._woken, CHUNK))
        return readable
