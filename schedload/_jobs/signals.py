"""Passing this process's signals and terminal on to a job."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from schedload._jobs.dispatch import KILLING_SECONDS, Dispatcher
from schedload._jobs.wrapper.waiting import ENDING_SIGNALS

_DEFAULT_WINDOW = os.terminal_size((80, 24))


class Forwarding:
    """In a `with` block, signals go to the jobs. One that asks them to end also starts no more.

    A second Ctrl-C kills them, and the block then raises KeyboardInterrupt.
    """

    def __init__(self, dispatcher: Dispatcher, on_end: Callable[[], object] = lambda: None) -> None:
        self._dispatcher, self._on_end = dispatcher, on_end
        self._interrupts = 0
        # The first signal that asked the jobs to end.
        self.ended_by: int | None = None

    def __enter__(self) -> Forwarding:
        self._previous = {
            number: signal.signal(number, self._handle)
            for number in (*ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
            if signal.getsignal(number) != signal.SIG_IGN  # As under nohup.
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._interrupts > 1:
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 2:
            raise KeyboardInterrupt
        if number in ENDING_SIGNALS:
            self.ended_by = self.ended_by or number
        self._dispatcher.loop.post(partial(self._pass_on, number, self._interrupts > 1))

    def _pass_on(self, number: int, is_urgent: bool) -> None:
        dispatcher = self._dispatcher
        if number in ENDING_SIGNALS:
            self._on_end()
            dispatcher.call_off_all()
        dispatcher.signal(None, signal.SIGKILL if is_urgent else number)
        if is_urgent:
            dispatcher.loop.later(KILLING_SECONDS, partial(self._handle, signal.SIGINT, None))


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
