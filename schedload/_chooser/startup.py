"""Starting while a port, an address or the store cannot be had yet."""

from __future__ import annotations

import errno
import logging
import os
import socket
import time
from collections.abc import Callable

from schedload._model.errors import UsageError

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_PASSING = (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.ENODEV)


class NotYetError(UsageError):
    """What is needed is in use or not up, which may pass with no change of configuration."""


def listening_error(what: str, error: OSError) -> UsageError:
    may_pass = isinstance(error, socket.gaierror) or error.errno in _PASSING
    return (NotYetError if may_pass else UsageError)(f"cannot {what}: {error.strerror}")


def is_systemd_service() -> bool:
    """A terminal may inherit any of systemd's variables, but then they name another process."""
    pid = os.environ.get("SYSTEMD_EXEC_PID") or os.environ.get("WATCHDOG_PID")
    return pid == str(os.getpid()) if pid else bool(os.environ.get("NOTIFY_SOCKET"))


def keep_trying(run: Callable[[], None]) -> None:
    """Retry here, since systemd takes exit status 2 for a bad configuration and gives up."""
    said = ""
    while True:
        try:
            return run()
        except NotYetError as error:
            if str(error) != said:
                said = str(error)
                log.warning("%s; trying again", said)
        time.sleep(_RETRY_SECONDS)
