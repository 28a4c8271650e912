"""Going on in the background."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable


def detach() -> Callable[[], None]:
    """Go on in a child, which calls the result once it needs its terminal no more.

    The parent exits then, or with the child's status if that ends first, so a program that
    cannot start still says why. Call this before starting trio or any thread.
    """
    ready_read, ready_write = os.pipe()
    if child := os.fork():
        os.close(ready_write)
        started = os.read(ready_read, 1)
        os._exit(0 if started else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(ready_read)

    def started_up() -> None:
        if os.getsid(0) != os.getpid():
            os.setsid()
        devnull = os.open(os.devnull, os.O_RDWR)
        # Keep stderr only if it is a file: an open terminal or pipe would keep the caller waiting.
        is_file = sys.stderr.seekable() and not os.isatty(2)
        for descriptor in (0, 1) if is_file else (0, 1, 2):
            os.dup2(devnull, descriptor)
        os.close(devnull)
        os.write(ready_write, b"1")
        os.close(ready_write)

    return started_up
