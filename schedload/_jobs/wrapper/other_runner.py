"""Reaching a job's runner from another process of the same user."""

import marshal
import os
import signal
import socket
from time import monotonic, sleep
from typing import Any

from schedload._jobs.wrapper.processes import Session, is_running, namespace
from schedload._jobs.wrapper.reporter_link import peer_of
from schedload._jobs.wrapper.waiting import CANCEL_SIGNAL, POLL_SECONDS

# For a runner to answer.
PATIENCE_SECONDS = 5


def reach_runner(pid: int, session: Session) -> socket.socket:
    """Have it connect to us, which shows it who we are. Raises OSError."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(PATIENCE_SECONDS)
        give_up_at = monotonic() + PATIENCE_SECONDS
        while True:
            try:
                listener.bind(session.cancel_address)
                break
            except OSError:  # Another login is doing the same.
                if monotonic() > give_up_at:
                    raise
                sleep(POLL_SECONDS)
        listener.listen()
        os.kill(pid, CANCEL_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        while True:
            connection = listener.accept()[0]
            if peer_of(connection)[0] == pid:
                return connection
            connection.close()


def join(copy: "dict[str, Any]") -> "tuple[socket.socket, dict[str, Any]]":
    """A socket that can be read once that job has ended, and its directory, environment and CPUs.

    `copy` is a `CopyStart` with the job's `id`. Raises OSError.
    """
    if copy["namespace"] != namespace() or copy["uid"] != os.geteuid():
        raise OSError(0, "this login is not of the job's account, or cannot see its processes")
    if not is_running(copy["pid"], copy["born"]):
        raise OSError(0, "it has ended")
    connection = reach_runner(copy["pid"], Session(copy["session"], copy["session_born"]))
    try:
        connection.settimeout(PATIENCE_SECONDS)
        connection.sendall(b"join " + copy["id"].encode())
        with connection.makefile("rb") as answer:
            return connection, marshal.loads(answer.read(int(answer.readline())))
    except (OSError, ValueError, EOFError):
        connection.close()
        raise OSError(0, "it has ended, or an earlier release started it") from None
