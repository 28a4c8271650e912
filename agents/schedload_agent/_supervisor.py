"""Following the jobs on this host to their end, and passing cancels and signals to their runners.

A runner connects to an abstract socket, and says when a job has ended. The kernel says whose
runner it is. If a runner is killed, its login process speaks for the job until the job's processes
have gone. The job is lost once nobody speaks for it and its session is empty. On each connection a
chooser names the jobs to follow, so a reporter that restarts finds them again.
The reporter sends no signals, and so needs no privileges.
"""

from __future__ import annotations

import hashlib
import logging
import math
import os
import socket
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import trio

from schedload._jobs.wrapper import processes
from schedload._jobs.wrapper.reporter_link import peer_of
from schedload._model.endings import LOST, UNSTARTED, Ending
from schedload._model.errors import RefusedError, UsageError
from schedload._model.job_frames import MAX_JOBS, read_ending
from schedload._model.messages import CopyEnding
from schedload._model.units import parse_count
from schedload_agent._collectors.exits import wait_for_exit
from schedload_agent._collectors.procfs import ProcessKey, ProcessTable
from schedload_agent._endings import Endings
from schedload_agent._memory_guard import Copy, MemoryGuard
from schedload_agent._state import HostState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_WRAPPER_POLL_SECONDS = 5
# A runner that could not reach this reporter tries again twice a second.
_RECONNECT_SECONDS = 3
# A login process gets this long to speak for the job of a runner that has died.
_TAKE_OVER_SECONDS = 2
_LONGEST_LINE = 4096
_READ_BYTES = 65536
_MAX_JOBS_PER_PEER = 1024
_MAX_CONNECTIONS_PER_USER = MAX_JOBS
_MAX_WAITING_SIGNALS = 64


@dataclass(slots=True, eq=False)
class _Peer:
    """The connection of a runner, or of a login process.

    The socket is a plain one, since trio's would double the cost of a short job's ending.
    """

    socket: socket.socket
    pid: int
    uid: int
    # The jobs that it has said are running, each with its GPUs.
    jobs: dict[str, list[int]] = field(default_factory=dict)
    unsent: bytearray = field(default_factory=bytearray)
    is_sending: bool = False

    async def send_all(self) -> None:
        """Send `unsent`, unless another task is doing so."""
        if self.is_sending:
            return
        self.is_sending = True
        with suppress(OSError, trio.ClosedResourceError):
            while self.unsent:
                try:
                    del self.unsent[: self.socket.send(self.unsent)]
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(self.socket)
        self.is_sending = False

    async def receive(self) -> bytes:
        await trio.lowlevel.wait_readable(self.socket)
        return self.socket.recv(_READ_BYTES)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self.socket)
        self.socket.close()


@dataclass(slots=True, eq=False)
class _Followed:
    """A job that a chooser has asked about."""

    processes: Mapping[str, Any]
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    is_cancelled: bool = False
    grace: float | None = None
    # Those that its runner has yet to be told of.
    signals: list[str] = field(default_factory=list)
    is_taken_over: bool = False

    @property
    def runner(self) -> ProcessKey | None:
        """None for a job that an earlier release started, which leads its own session."""
        pid, born = self.processes["pid"], self.processes["born"]
        return (pid, born) if pid == self.processes["session"] else None


class Supervisor:
    def __init__(self, state: HostState, reporter_id: str, stored_path: Path) -> None:
        self._state = state
        self.guard: MemoryGuard | None = None
        # Given the GPUs of a job that has ended. It returns once they have been read again.
        self.on_gpus_left: Callable[[list[int]], Awaitable[None]] | None = None
        # Given the PID of a runner that has ended a job which no chooser had asked about.
        self.on_short_job: Callable[[int], None] = lambda pid: None
        self._table = ProcessTable()
        self._endings = Endings(stored_path.with_name(stored_path.name + ".endings"))
        # The name is unique, because only one reporter at a time can use a stored file.
        identity = hashlib.sha256(reporter_id.encode() + bytes(stored_path)).hexdigest()
        self._name = "schedload-" + identity[:16]
        self._nursery: trio.Nursery | None = None
        self._followed: dict[str, _Followed] = {}
        # By job, who last said that it is running.
        self._peers: dict[str, _Peer] = {}
        self._connections: Counter[int] = Counter()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve runners until cancelled. It has started once `job_socket` is set, or cannot be."""
        # Where /proc hides other users' processes, their jobs would seem to have ended.
        if sys.platform != "linux" or not processes.born(1):
            log.warning("jobs here cannot be detached: this process cannot see the others")
            return task_status.started()
        with trio.socket.socket(socket.AF_UNIX) as listener:
            try:
                await listener.bind("\0" + self._name)
            except OSError as error:
                log.error("jobs here cannot be detached: socket %s: %s", self._name, error.strerror)
                return task_status.started()
            listener.listen(socket.SOMAXCONN)
            self._listening_since = trio.current_time()
            self._state.job_socket = {
                "name": self._name,
                "uid": os.geteuid(),
                "namespace": processes.namespace(),
            }
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                while True:
                    try:
                        self._nursery.start_soon(self._serve, (await listener.accept())[0])
                    except OSError:  # Out of descriptors. Runners wait in the backlog.
                        await trio.sleep(_POLL_SECONDS)

    # Runners

    async def _serve(self, accepted: trio.socket.SocketType) -> None:
        connection = socket.socket(fileno=accepted.detach())
        connection.setblocking(False)
        pid, uid = peer_of(connection)
        peer, unfinished = _Peer(connection, pid, uid), b""
        self._connections[uid] += 1
        with closing(peer), suppress(OSError, ValueError, UsageError):
            while (
                self._connections[uid] <= _MAX_CONNECTIONS_PER_USER
                and len(unfinished) < _LONGEST_LINE
                and len(peer.jobs) <= _MAX_JOBS_PER_PEER
                and len(peer.unsent) <= _READ_BYTES
                and (data := await peer.receive())
            ):
                *lines, unfinished = (unfinished + data).split(b"\n")
                if [line for line in lines if self._handle(peer, line)]:
                    self.on_short_job(pid)
                await peer.send_all()
        for name in peer.jobs:
            if self._peers.get(name) is peer:
                self._forget(name)
        self._connections[uid] -= 1

    def _forget(self, name: str) -> None:
        if self._peers.pop(name, None) and self.guard:
            self.guard.remove(name)

    def _tell(self, peer: _Peer, name: str, verb: str, rest: str = "") -> None:
        line = " ".join([verb, name.partition("/")[2], *rest.split()])
        peer.unsent += line.encode() + b"\n"
        assert self._nursery
        self._nursery.start_soon(peer.send_all)

    def _handle(self, peer: _Peer, line: bytes) -> bool:
        """Say whether it is the end of a short job."""
        verb, job, *report = line.split(b" ", 2)
        name = f"{peer.uid}/{job.decode('ascii')}"
        if len(line) >= _LONGEST_LINE:
            return False
        if verb == b"running":
            # A login process, or an earlier release's runner, does not say what the job holds.
            parent, *held = b"".join(report).split() or [b"-", b"0", b"0"]
            cpus, mem, *gpus = (parse_count(int(word), "what a job holds") for word in held)
            peer.jobs[name], self._peers[name] = gpus, peer
            if self.guard:
                tell = partial(self._tell, peer, name)
                own, above = (f"{peer.uid}/{its.decode()}" for its in (job.split(b"/")[0], parent))
                self.guard.add(name, Copy(own, peer.pid, tell, cpus, mem, parent=above))
            if followed := self._followed.get(name):
                followed.is_taken_over |= peer.pid != followed.processes["pid"]
                peer.unsent += _take_orders(name, followed)
        elif verb == b"uses" and self.guard and self._peers.get(name) is peer:
            self.guard.measured(name, parse_count(int(b"".join(report)), "a job's memory"))
        elif verb == b"ended":
            ending, gpus = read_ending(Ending(b"".join(report)).record()), peer.jobs.pop(name, [])
            is_short = name not in self._followed
            if gpus and self._nursery:
                self._nursery.start_soon(self._end_with_gpus, peer, name, ending, gpus)
            else:
                self._end(name, ending)
                peer.unsent += b"noted %s\n" % job
            return is_short
        return False

    async def _end_with_gpus(
        self, peer: _Peer, name: str, ending: CopyEnding, gpus: list[int]
    ) -> None:
        """So that the chooser knows the devices to be free by the time that the hold is."""
        if self.on_gpus_left:
            await self.on_gpus_left(gpus)
        self._end(name, ending)
        self._tell(peer, name, "noted")

    def _end(self, name: str, ending: CopyEnding) -> None:
        """An ending that no chooser has asked for is only kept. So a short job costs no report."""
        self._forget(name)
        followed = self._followed.pop(name, None)
        # A second ending may correct `lost`.
        is_awaited = bool(followed or self._endings.get(name))
        self._endings.add(name, ending, is_awaited=is_awaited)
        if is_awaited:
            self._state.publish_ending(name, ending)
        if followed:
            followed.scope.cancel()

    # Choosers

    def is_runner(self, process: ProcessKey) -> bool:
        return any(followed.runner == process for followed in self._followed.values())

    def supervise(self, name: str, given: Mapping[str, Any]) -> None:
        """Follow a job until it ends. If it has ended already, publish its ending again.

        `given` has its processes, and may have `cancel`, `grace`, `signal` and `overuse`.
        """
        if ending := self._endings.get(name):
            self._state.publish_ending(name, ending)
            return
        if self._nursery is None or (
            name not in self._followed and len(self._followed) >= MAX_JOBS
        ):
            raise RefusedError("this reporter can follow no more jobs")
        if (followed := self._followed.get(name)) is None:
            followed = self._followed[name] = _Followed(given)
            self._nursery.start_soon(self._follow, name, followed)
        if given.get("cancel"):
            followed.is_cancelled, followed.grace = True, given.get("grace", followed.grace)
        if "signal" in given and len(followed.signals) < _MAX_WAITING_SIGNALS:
            followed.signals.append(given["signal"])
        if peer := self._peers.get(name):
            peer.unsent += _take_orders(name, followed)
            self._nursery.start_soon(peer.send_all)
            if "overuse" in given:  # The chooser repeats this until the job has gone.
                self._tell(peer, name, "memory", given["overuse"])

    async def _follow(self, name: str, followed: _Followed) -> None:
        """Record the job as lost if its processes end and nobody reports an ending."""
        about = followed.processes
        with followed.scope:
            # A chooser asks about a job of another namespace only after a reboot.
            if about["namespace"] == processes.namespace():
                session = processes.Session(about["session"], about["session_born"])
                while processes.is_running(about["pid"], about["born"]):
                    with trio.move_on_after(math.inf if followed.runner else _WRAPPER_POLL_SECONDS):
                        await wait_for_exit(self._table, (about["pid"], about["born"]))
                    # An earlier release's wrapper may outlive a job that it never started.
                    if not (followed.runner or name in self._peers or session.members()):
                        break
                # A runner that leaves in good order reports this, after every job that it began.
                farewell = f"{about['uid']}/runner.{about['pid']}.{about['born']}"
                with trio.move_on_after(_TAKE_OVER_SECONDS):
                    while followed.runner and not followed.is_taken_over:
                        if self._endings.get(farewell):
                            return self._end(name, {"reason": UNSTARTED})
                        await trio.sleep(_POLL_SECONDS)
                await self._await_empty(session)
                # The report of the ending may still be on its way.
                await trio.sleep(_POLL_SECONDS)
                await trio.sleep_until(self._listening_since + _RECONNECT_SECONDS)
                while name in self._peers:
                    await trio.sleep(_POLL_SECONDS)
            self._end(name, {"reason": LOST})

    async def _await_empty(self, session: processes.Session) -> None:
        while members := session.members():
            # Polling one member is cheaper than scanning all the processes each time.
            pid = min(members)
            while _is_member(pid, session):
                await trio.sleep(_POLL_SECONDS)
            await trio.lowlevel.checkpoint()


def _take_orders(name: str, followed: _Followed) -> bytes:
    """The lines for a job's runner. A signal is given once, and a cancel each time."""
    job = name.partition("/")[2]
    lines = [f"signal {job} {signal}\n" for signal in followed.signals]
    followed.signals.clear()
    if followed.grace is not None:
        lines.append(f"grace {job} {followed.grace:g}\n")
    if followed.is_cancelled:
        lines.append(f"cancel {job}\n")
    return "".join(lines).encode()


def _is_member(pid: int, session: processes.Session) -> bool:
    try:
        return os.getsid(pid) == session.leader and processes.is_running(pid, processes.born(pid))
    except OSError:
        return False
