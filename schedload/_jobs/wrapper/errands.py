"""What a login on a host can do for its user: end or find a job, read its log, try a directory."""

import marshal
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep
from typing import Any

from schedload._jobs.wrapper import frames, kept
from schedload._jobs.wrapper.answering import Answering
from schedload._jobs.wrapper.frames import CHUNK, ErrandFailed
from schedload._jobs.wrapper.log_files import batch_outputs, read_log, tail_offset
from schedload._jobs.wrapper.other_runner import reach_runner
from schedload._jobs.wrapper.processes import Session, is_running, namespace
from schedload._jobs.wrapper.waiting import POLL_SECONDS

# For a runner to answer, and for processes to go after KILL.
_PATIENCE_SECONDS = 5
_AT_ONCE = 64


def _ask_runner(copy: "dict[str, Any]", session: Session) -> bool:
    """Say whether it has carried the orders out."""
    orders = "signal {id} {signal}" if copy["signal"] else "grace {id} {grace}\n{verb} {id}"
    try:
        with reach_runner(copy["pid"], session) as connection:
            connection.settimeout(copy["grace"] + 2 * _PATIENCE_SECONDS)
            connection.sendall(orders.format(**copy).encode())
            return bool(connection.recv(CHUNK))
    except socket.timeout:  # noqa: UP041  It is another class before Python 3.10.
        raise ErrandFailed(
            "the job's runner does not answer, or its processes outlast KILL"
        ) from None
    except (ConnectionError, ProcessLookupError):
        return False


def _cancel(copy: "dict[str, Any]") -> None:
    """`copy` is a `CopyStart`, with the job's `id`, and a `verb` and `grace` or a `signal`."""
    if copy["namespace"] != namespace():
        raise ErrandFailed("this login does not see the job's processes")
    if os.geteuid() not in (0, copy["uid"]):
        raise ErrandFailed("the job belongs to another user than this login")
    session = Session(copy["session"], copy["session_born"])
    # Release 1.1.0's wrapper does not lead its job's session, and takes any order for a cancel.
    takes_orders = copy["pid"] == session.leader or (not copy["signal"] and session.members())
    if takes_orders and is_running(copy["pid"], copy["born"]) and _ask_runner(copy, session):
        return
    if copy["signal"]:
        session.family().notify(getattr(signal, copy["signal"]))
        return
    session.family().terminate()
    kill_at = monotonic() + copy["grace"]
    while session.members():
        if monotonic() > kill_at + _PATIENCE_SECONDS:
            raise ErrandFailed("some of the job's processes outlast KILL")
        if monotonic() > kill_at:
            session.family().signal(signal.SIGKILL)
        sleep(POLL_SECONDS)


def answer(kind: int, asked: Any) -> bytes:
    if kind == frames.READ:
        return read_log(*asked)
    if kind == frames.TAIL:
        return str(tail_offset(*asked)).encode()
    if kind == frames.FIND:
        return marshal.dumps(batch_outputs(*asked), 4)
    if kind in (frames.LOOK, frames.FORGET):
        errand = kept.look if kind == frames.LOOK else kept.forget
        try:
            return marshal.dumps(errand(*asked), 4)
        except OSError as error:
            raise ErrandFailed(str(error)) from None
    if kind == frames.CANCEL:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(_cancel, asked))
        return b""
    try:
        os.chdir(asked)
    except OSError as error:
        raise ErrandFailed(f"cannot enter {os.fsdecode(asked)}: {error.strerror}") from None
    return b""


def main() -> None:
    Answering().serve(answer)
