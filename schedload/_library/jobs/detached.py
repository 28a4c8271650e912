"""`submit(detach=True)`: a job in the spool, and a future that follows it from there."""

from __future__ import annotations

import os
import subprocess
import threading
import time
from collections.abc import Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from schedload._client import starting
from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.loop import Loop
from schedload._jobs import following
from schedload._jobs.cancel import cancel
from schedload._jobs.plans.plan import Plan, options_among
from schedload._jobs.plans.updates import Updates
from schedload._jobs.spool.folder import revive
from schedload._jobs.spool.handing import detached, hand_over
from schedload._library.jobs.calls import check_keywords, command_and_request
from schedload._library.jobs.command import Command, CompletedJob
from schedload._library.jobs.submitted import JobFuture
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError, UsageError
from schedload._system.ids import new_id

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv
    from schedload._model.messages import JobState

_NEED_A_CALLER = ("stdin", "input", "stdout", "stderr", "capture_output")
_REVIVE_SECONDS = 5


class DetachedFuture(JobFuture):
    """Only its own `cancel` ends its job. Closing the client, or giving up a wait, does not."""

    def __init__(self, api: ChooserApi, command: Command, job_id: str) -> None:
        super().__init__(job_id)
        self._api, self._command = api, command
        self._is_cancelling = False

    def cancel(self) -> bool:
        if not self.done():
            self._is_cancelling = True
            try:
                block(cancel(self._api, [self.job_id], list(self._command.job.context.ssh)))
            except BaseException:
                self._is_cancelling = False
                raise
        return super().cancel()

    def __await__(self) -> Generator[Any, None, CompletedJob]:
        from schedload._client.awaiting import result_of

        return (yield from result_of(self).__await__())

    def _outcome(self, state: JobState) -> CompletedJob:
        if state["state"] != "ended":
            raise following.unknown(self.job_id, state)
        if (status := state["status"]) is None:
            raise following.NoStatus(following.why_no_status(self.job_id, state))
        self.hostname = next(iter(state["hostnames"]), "")
        ending = Ending.of(status, state["reason"], 0, "")
        return self._command.result(ending, self.hostname, self.job_id, self._command.job)

    def settle(self, state: JobState) -> None:
        if self._is_cancelling:
            super().cancel()
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(self._outcome(state))
            except (subprocess.SubprocessError, RefusedError) as error:
                self.set_exception(error)


class Detached:
    """One thread follows a client's detached jobs, over a connection that outlasts the client's."""

    def __init__(self, api: ChooserApi) -> None:
        self._api, self.pid = api, os.getpid()
        self._own_api = ChooserApi(api.choosers.connection, api.choosers.timeout)
        self._lock = threading.Lock()
        self._updates: Updates | None = None
        self._count = 0

    def submit(self, argv: Argv, given: Mapping[str, Any]) -> JobFuture:
        check_keywords(given)
        for name in _NEED_A_CALLER:
            if given.get(name) not in (None, False, subprocess.DEVNULL):
                raise UsageError(f"a detached job has no {name}; its output goes to its log")
        command, request = command_and_request(self._api, argv, given)
        if any(map(callable, request.values())):
            raise UsageError("a detached job's match and rating must be text, not functions")
        if self._api.choosers.is_closed:
            raise UsageError("this Client is closed")
        job, api = command.job, self._api
        options = options_among(
            {**given, "shell": None, "log": given.get("log") and os.fsdecode(given["log"])}, str
        )
        plan = Plan(job.id, time.time(), job.context, request, options, command.words)
        block(starting.await_chooser(api, api.choosers.timeout))
        following.check_known(api, plan.dependencies)
        hand_over(api, detached(api, plan, given.get("via")))
        future = DetachedFuture(self._own_api, command, plan.id)
        with self._lock:
            self._count += 1
            if not (updates := self._updates):
                updates = self._updates = Updates(self._own_api, Loop(), new_id())
                threading.Thread(target=self._follow, args=(updates,), daemon=True).start()
            updates.loop.post(partial(updates.await_end, plan.id, partial(self._settle, future)))
        return future

    def _settle(self, future: DetachedFuture, name: str, state: JobState) -> None:
        with self._lock:
            self._count -= 1
        future.settle(state)

    def _follow(self, updates: Updates) -> None:
        revive_at = time.monotonic() + _REVIVE_SECONDS
        while True:
            with self._lock:
                if not self._count:
                    self._updates = None
                    break
            if time.monotonic() >= revive_at:
                revive_at = time.monotonic() + _REVIVE_SECONDS
                revive()
            updates.loop.turn(min(updates.keep_up(), revive_at))
        updates.loop.close()
