"""Following the jobs on this host to their end, and passing cancels on to their wrappers.

A wrapper connects to an abstract socket, and says when a job has ended. The kernel says whose
wrapper it is. If a wrapper dies before its job, the job ends when its session is empty. On each
connection a chooser names the jobs to follow, so a reporter that restarts finds them again.
The reporter sends no signals, and so needs no privileges.
"""

from __future__ import annotations

import hashlib
import logging
import os
import socket
import struct
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from schedload._jobs.wrapper import processes
from schedload._model.endings import LOST, Ending
from schedload._model.errors import RefusedError
from schedload._model.job_frames import read_ending
from schedload._model.messages import CopyEnding
from schedload_agent._collectors.exits import wait_for_exit
from schedload_agent._collectors.procfs import ProcessTable
from schedload_agent._endings import Endings
from schedload_agent._state import HostState

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
# Without pidfds, a wrapper's death is looked for this often.
_WRAPPER_POLL_SECONDS = 5
# A wrapper that could not reach this reporter tries again twice a second.
_RECONNECT_SECONDS = 3
_LONGEST_LINE = 512
_MAX_JOBS_PER_WRAPPER = 128
# As many jobs as a chooser takes from one host.
_MOST_FOLLOWED = _MAX_CONNECTIONS_PER_USER = 10_000


class Supervisor:
    def __init__(self, state: HostState, reporter_id: str, stored_path: Path) -> None:
        self._state = state
        self._table = ProcessTable()
        self._endings = Endings(stored_path.with_name(stored_path.name + ".endings"))
        # The name is unique, because only one reporter at a time can use a stored file.
        identity = hashlib.sha256(reporter_id.encode() + bytes(stored_path)).hexdigest()
        self._name = "schedload-" + identity[:16]
        self._nursery: trio.Nursery | None = None
        self._followed: dict[str, trio.CancelScope] = {}
        self._cancelled: set[str] = set()
        self._wrappers: dict[str, trio.socket.SocketType] = {}
        self._connections: Counter[int] = Counter()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve wrappers until cancelled. It has started once `job_socket` is set, or cannot be."""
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
                    except OSError:  # Out of descriptors. Wrappers wait in the backlog.
                        await trio.sleep(_POLL_SECONDS)

    # Wrappers

    async def _serve(self, wrapper: trio.socket.SocketType) -> None:
        credentials = wrapper.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        _, uid, _ = struct.unpack("iII", credentials)
        self._connections[uid] += 1
        unfinished = b""
        running: set[str] = set()
        with wrapper, suppress(OSError, ValueError):
            while (
                self._connections[uid] <= _MAX_CONNECTIONS_PER_USER
                and len(unfinished) < _LONGEST_LINE
                and len(running) <= _MAX_JOBS_PER_WRAPPER
                and (data := await wrapper.recv(_MAX_JOBS_PER_WRAPPER * _LONGEST_LINE))
            ):
                *lines, unfinished = (unfinished + data).split(b"\n")
                answer = b"".join(self._handle(wrapper, uid, line, running) for line in lines)
                while answer:
                    answer = answer[await wrapper.send(answer) :]
        for name in running:
            if self._wrappers.get(name) is wrapper:
                del self._wrappers[name]
        self._connections[uid] -= 1

    def _handle(
        self, wrapper: trio.socket.SocketType, uid: int, line: bytes, running: set[str]
    ) -> bytes:
        """Act on one line and return the answer. `running` has the names of the wrapper's jobs."""
        verb, job, *report = line.split(b" ", 2)
        name = f"{uid}/{job.decode('ascii')}"
        if verb == b"running" and len(line) < _LONGEST_LINE:
            running.add(name)
            self._wrappers[name] = wrapper
            return b"cancel %s\n" % job if name in self._cancelled else b""
        if verb == b"ended" and len(line) < _LONGEST_LINE:
            running.discard(name)
            self._wrappers.pop(name, None)
            self._end(name, read_ending(Ending(b"".join(report)).record()))
            return b"noted %s\n" % job
        return b""

    async def _pass_cancel_on(self, name: str) -> None:
        if name in self._cancelled and name in self._wrappers:
            with trio.move_on_after(_POLL_SECONDS), suppress(OSError, trio.BusyResourceError):
                await self._wrappers[name].send(f"cancel {name.partition('/')[2]}\n".encode())

    def _end(self, name: str, ending: CopyEnding) -> None:
        self._endings.add(name, ending)
        self._state.publish_ending(name, ending)
        self._cancelled.discard(name)
        if following := self._followed.pop(name, None):
            following.cancel()

    # Choosers

    async def supervise(self, name: str, about: Mapping[str, Any], *, cancel: bool) -> None:
        """Follow a job until it ends. If it has ended already, publish its ending again."""
        if ending := self._endings.get(name):
            self._state.publish_ending(name, ending)
            return
        if name not in self._followed:
            if self._nursery is None or len(self._followed) >= _MOST_FOLLOWED:
                raise RefusedError("this reporter can follow no more jobs")
            self._followed[name] = trio.CancelScope()
            self._nursery.start_soon(self._follow, name, about, self._followed[name])
        if cancel:
            self._cancelled.add(name)
            await self._pass_cancel_on(name)

    async def _follow(self, name: str, about: Mapping[str, Any], scope: trio.CancelScope) -> None:
        """Record the job as lost if its processes end and its wrapper reports no ending."""
        with scope:
            # A chooser asks about a job of another namespace only after a reboot.
            if about["namespace"] == processes.namespace():
                session = processes.Session(about["session"], about["session_born"])
                while processes.is_running(about["pid"], about["born"]):
                    with trio.move_on_after(_WRAPPER_POLL_SECONDS):
                        await wait_for_exit(self._table, (about["pid"], about["born"]))
                    # A wrapper never reports a job that it did not start, and may keep running.
                    if name not in self._wrappers and not session.members():
                        break
                await self._await_empty(session)
                # The wrapper's report of the ending may still be on its way.
                await trio.sleep(_POLL_SECONDS)
                await trio.sleep_until(self._listening_since + _RECONNECT_SECONDS)
            self._end(name, {"reason": LOST})

    async def _await_empty(self, session: processes.Session) -> None:
        while members := session.members():
            # Polling one member is cheaper than scanning all the processes each time.
            pid = min(members)
            while _is_member(pid, session):
                await trio.sleep(_POLL_SECONDS)
            await trio.lowlevel.checkpoint()


def _is_member(pid: int, session: processes.Session) -> bool:
    try:
        return os.getsid(pid) == session.leader and processes.is_running(pid, processes.born(pid))
    except OSError:
        return False
