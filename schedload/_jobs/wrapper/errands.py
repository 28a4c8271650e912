"""What a login on a host can do for its user: end a job, read its log, and try a directory."""

import os
import socket
import sys
from time import monotonic, sleep

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, GRACE_SECONDS, frame, take_frame
from schedload._jobs.wrapper.links import CANCEL_SIGNAL
from schedload._jobs.wrapper.processes import Session, is_running, namespace, signal

_KILL_SECONDS = 5


class Unfit(Exception):
    pass


def _name_to_wrapper(session: Session, listeners: "list[socket.socket]") -> None:
    listeners.append(socket.socket(socket.AF_UNIX))
    try:
        listeners[-1].bind(b"\0" + session.cancel_address)
        listeners[-1].listen()
    except OSError:
        pass  # Another login is cancelling it too.


def _begin_ending(line: bytes, listeners: "list[socket.socket]") -> Session:
    where, *numbers = line.decode().split()
    wrapper, wrapper_birth, leader, birth = map(int, numbers)
    if where != namespace():
        raise Unfit("this login does not see the job's processes")
    session = Session(leader, birth)
    members = session.members()
    try:
        if members and is_running(wrapper, wrapper_birth):
            _name_to_wrapper(session, listeners)
            os.kill(wrapper, CANCEL_SIGNAL)
            os.kill(wrapper, signal.SIGCONT)
        elif members:
            os.kill(min(members), 0)
            session.signal(signal.SIGTERM, signal.SIGCONT)
    except PermissionError:
        raise Unfit("the job belongs to another user than this login") from None
    except ProcessLookupError:
        pass
    return session


def _cancel(lines: bytes) -> bytes:
    listeners: list[socket.socket] = []
    sessions = [_begin_ending(line, listeners) for line in lines.splitlines()]
    kill_at = monotonic() + GRACE_SECONDS
    while sessions:
        if monotonic() > kill_at + _KILL_SECONDS:
            raise Unfit("some of the job's processes outlast KILL")
        for session in sessions if monotonic() > kill_at else ():
            session.signal(signal.SIGKILL)
        sleep(0.02)
        sessions = [session for session in sessions if session.members()]
    for listener in listeners:
        listener.close()
    return b""


def read_log(path: bytes, offset: int) -> bytes:
    """The next bytes, if there are any."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(offset)
            return file.read(16 * CHUNK) if os.path.isfile(path) else b""
    except OSError as error:
        raise Unfit(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None


def _enter(directory: bytes) -> bytes:
    try:
        os.chdir(directory)
    except OSError as error:
        raise Unfit(f"cannot enter {os.fsdecode(directory)}: {error.strerror}") from None
    return b""


def _answer(kind: int, body: bytes) -> bytes:
    try:
        if kind == frames.CANCEL:
            return frame(frames.DONE, _cancel(body))
        if kind == frames.ENTER:
            return frame(frames.DONE, _enter(body))
        offset, _, path = body.partition(b" ")
        return frame(frames.DONE, read_log(path, int(offset)))
    except Unfit as error:
        return frame(frames.UNFIT, os.fsencode(str(error)))


def main() -> None:
    incoming, outgoing = bytearray(), frames.GREETING
    while True:
        sys.stdout.buffer.write(outgoing)
        sys.stdout.flush()
        data = sys.stdin.buffer.read1(CHUNK)  # type: ignore[union-attr]
        if not data:
            return
        incoming += data
        taken = take_frame(incoming)  # One errand is sent at a time.
        outgoing = _answer(*taken[:2]) if taken else b""
