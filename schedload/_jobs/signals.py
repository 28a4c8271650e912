"""Passing this process's signals and terminal on to a job."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_DEFAULT_WINDOW = os.terminal_size((80, 24))


class Forwarding:
    """In a `with` block, signals go to `send`. A second Ctrl-C raises KeyboardInterrupt.

    `ended_by` is the first signal that asked the job to end.
    """

    def __init__(self, send: Callable[[int], None]) -> None:
        self._send = send
        self._was_interrupted = False
        self.ended_by: int | None = None

    def __enter__(self) -> Forwarding:
        self._previous = {
            number: signal.signal(number, self._handle)
            for number in (*ENDING, signal.SIGUSR1, signal.SIGUSR2)
            if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._was_interrupted:
            raise KeyboardInterrupt
        self._was_interrupted |= number == signal.SIGINT
        if number in ENDING:
            self.ended_by = self.ended_by or number
        self._send(number)


def window_size() -> os.terminal_size:
    terminal = next(filter(os.isatty, (0, 1, 2)), None)
    return _DEFAULT_WINDOW if terminal is None else os.get_terminal_size(terminal)


@contextmanager
def raw_terminal(resize: Callable[[os.terminal_size], None]) -> Iterator[None]:
    """Leave echo, editing and Ctrl-C to the job's terminal, and keep that one the size of ours."""
    import termios
    import tty

    modes = termios.tcgetattr(0)
    previous = signal.signal(signal.SIGWINCH, lambda *_: resize(window_size()))
    try:
        tty.setraw(0, termios.TCSADRAIN)
        resize(window_size())
        yield
    finally:
        signal.signal(signal.SIGWINCH, previous)
        if os.isatty(0):  # One that has hung up no longer is.
            termios.tcsetattr(0, termios.TCSADRAIN, modes)
