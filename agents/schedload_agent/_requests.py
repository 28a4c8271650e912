"""Answering a chooser's requests. Every value in one is checked here."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable

from schedload._model.errors import AuthError, Error, RefusedError, UsageError, error_frame
from schedload._model.fields import MAX_CPUS, check_fields, check_settable
from schedload._model.job_frames import PROCESSES, parse_signal_name
from schedload._model.keywords import EVERY_CPU, read_map
from schedload._model.text import MAX_NAME, parse_text
from schedload._model.units import brief, parse_count, parse_duration, parse_number, parse_switch
from schedload._wire import Message
from schedload_agent._collectors.machine import Machine
from schedload_agent._collectors.procfs import Process
from schedload_agent._collectors.trees import FixedLoad
from schedload_agent._collectors.users import UserNames
from schedload_agent._settings import warn_if_closing
from schedload_agent._state import HostState, Rank, Source
from schedload_agent._stored import StoredFields
from schedload_agent._supervisor import Supervisor

log = logging.getLogger(__name__)

MAX_PID = 2**31 - 1
MAX_HOST_NAME = 255
# A hold key and a rank. Bounded, so that the names of all watched jobs fit in a hello.
MAX_JOB_NAME = MAX_NAME + 12

_SET_CONST = Source("const", Rank.REQUESTED, "set_const")
_SUPERVISE = PROCESSES | {
    "cancel": parse_switch,
    "grace": parse_duration,
    "signal": parse_signal_name,
    "overuse": parse_text,
}


class Requests:
    def __init__(
        self,
        state: HostState,
        stored: StoredFields,
        machine: Machine | None,
        supervisor: Supervisor,
    ) -> None:
        self._supervisor = supervisor
        self._state = state
        self._stored = stored
        self._real_machine = machine
        self._users = UserNames()
        self._handlers: dict[str, Callable[[Message], Awaitable[Message | None]]] = {
            "set_stored": self._set_stored,
            "set_const": self._set_const,
            "fixed_load": self._fixed_load,
            "cmnd_comment": self._cmnd_comment,
            "watch": self._watch,
            "unwatch": self._unwatch,
            "supervise": self._supervise,
        }

    async def answer(self, request: Message) -> Message:
        """Carry out a request, and return its `done` or `failed` frame."""
        op = request["op"]
        try:
            if op not in self._handlers:
                raise RefusedError(f"this slreportd does not know the request {brief(op)}")
            results = await self._handlers[op](request)
        except Error as error:
            log.debug("%s failed: %s", op, error)
            return error_frame(error) | {"op": "failed", "id": request["id"]}
        return {"op": "done", "id": request["id"], **(results or {})}

    async def _set_stored(self, request: Message) -> None:
        changes = check_fields(request.get("fields"))
        if "hostname" in changes:
            raise UsageError("hostname is set only when the reporter starts")
        await self._stored.change(changes, check_fields(request.get("expect") or {}, "expect"))
        log.info("stored %s", changes)

    async def _set_const(self, request: Message) -> None:
        changes = check_settable(request.get("fields"))
        if changes.get("cpus", 1) is None:
            raise UsageError("cpus cannot be removed")
        fields = self._state.fields_of(_SET_CONST) | changes
        self._state.check_room(_SET_CONST, fields)
        self._state.publish(_SET_CONST, fields)
        log.info("set %s until a restart", changes)
        warn_if_closing(changes, "set_const")

    async def _fixed_load(self, request: Message) -> None:
        load = parse_number(request.get("load"), "load")
        if load != EVERY_CPU and not 0 <= load <= MAX_CPUS:
            raise UsageError(f"load must be 0 to {MAX_CPUS}, or -1 for every CPU, not {load:g}")
        req_host = parse_text(request.get("req_host") or "", "req_host", limit=MAX_HOST_NAME)
        process = await self._process(request)
        await self._machine.fix_load(process, FixedLoad(load, req_host) if load else None)

    async def _cmnd_comment(self, request: Message) -> None:
        comment = parse_text(request.get("comment") or "", "comment")
        await self._machine.comment(await self._process(request), comment)

    async def _watch(self, request: Message) -> Message:
        job = parse_text(request.get("job"), "job", limit=MAX_JOB_NAME)
        process = await self._process(request)
        self._machine.watch(job, process, is_runner=self._supervisor.is_runner(process.key))
        return {"born": process.born}

    async def _unwatch(self, request: Message) -> None:
        job = parse_text(request.get("job"), "job", limit=MAX_JOB_NAME)
        if self._real_machine:
            self._real_machine.unwatch(job)

    async def _supervise(self, request: Message) -> None:
        job = parse_text(request.get("job"), "job", limit=2 * MAX_JOB_NAME)
        self._supervisor.supervise(job, read_map(request, "supervise", _SUPERVISE, *PROCESSES))

    @property
    def _machine(self) -> Machine:
        if self._real_machine is None:
            raise RefusedError(f"{self._state.field('hostname')} is fake and has no processes")
        return self._real_machine

    async def _process(self, request: Message) -> Process:
        """The running process that a request names. It must belong to `owner`, if that is given."""
        pid = parse_count(request.get("pid"), "pid", minimum=1, maximum=MAX_PID)
        table, host = self._machine.table, self._state.field("hostname")
        process, uid = table.process(pid), table.uid(pid)
        if process is None or process.ended or uid is None:
            raise RefusedError(
                f"there is no process {pid} on {host}", cause="no_process", pid=pid, host=host
            )
        if request.get("born") not in (None, process.born):
            raise RefusedError(f"process {pid} on {host} has ended, and another has its PID")
        if request.get("owner") is not None:
            owner = parse_text(request["owner"], "owner")
            user = await self._users.look_up(uid)
            # In a frame, a byte that is not UTF-8 has become a question mark.
            if owner.encode() != user.encode(errors="replace"):
                raise AuthError(f"process {pid} on {host} belongs to {user}, not to {owner}")
        return process
