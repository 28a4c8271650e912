"""A runner, as its submitter sees it."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol

from schedload._client.loop import Loop
from schedload._jobs.attempt import Attempt, Copy
from schedload._jobs.job import ConnectionLostError, Context, RunnerLeft, StartError, packed
from schedload._jobs.streams import Streams
from schedload._jobs.wrapper import frames
from schedload._model.endings import Ending
from schedload._model.errors import JobCancelled
from schedload._model.text import printable

if TYPE_CHECKING:
    from schedload._model.messages import CopyStart

Warn = Callable[[Attempt, str], None]
# It is given why a host has not got a tree, or None if it has.
WhenSent = Callable[[Exception | None], None]


class Login(Protocol):
    """What a runner needs of its login."""

    host: str
    loop: Loop
    warn: Warn
    send_tree: Callable[[Context, Copy, WhenSent], None]
    runners: dict[int, RemoteRunner]
    idle: list[RemoteRunner]

    def send(self, kind: int, body: bytes, number: int) -> None: ...


class RemoteRunner:
    """One on a host. It has one copy of a job at a time, to whose attempt it passes all news."""

    def __init__(self, login: Login, number: int) -> None:
        self._login, self._number = login, number
        self._context = b""
        self._job: tuple[Attempt, Copy] | None = None
        # Its job's, from the go on.
        self._streams: Streams | None = None
        self._has_worked = self._is_prepared = self._is_retired = False
        self.has_left = self.is_spent = False
        # The last job for which it has asked for a tree.
        self._asked_for = ""

    @property
    def has_a_job(self) -> bool:
        return self._job is not None

    def send(self, kind: int, body: bytes = b"") -> None:
        self._login.send(kind, body, self._number)

    def _send_for(self, streams: Streams, kind: int, body: bytes) -> None:
        if streams is self._streams:  # Otherwise that job has ended.
            self.send(kind, body)

    def _take_on(self, attempt: Attempt, copy: Copy) -> dict[str, object]:
        self._job, context = (attempt, copy), attempt.job.context.frame
        if context != self._context:
            self._context = context
            self.send(frames.CONTEXT, context)
        return attempt.job.held_settings(attempt.id, attempt.task.tries, attempt.hold, copy.rank)

    def prepare(self, attempt: Attempt, copy: Copy) -> None:
        self.send(frames.PREPARE, packed(self._take_on(attempt, copy)))
        self._is_prepared = True

    def _prepare_again(self, error: Exception | None) -> None:
        if self._job and error:
            self.send(frames.DISMISS)
            self.fail(error)
        elif self._job:
            self.prepare(*self._job)

    def go(self, attempt: Attempt, copy: Copy, streams: Streams, reporter: object) -> None:
        go = {} if self._is_prepared else self._take_on(attempt, copy)
        if self.has_left:
            return self.fail(self._why_unstarted("its runner has left"))
        receipt = attempt.receipt and os.fsencode(attempt.receipt)
        timing = attempt.job.timing
        go |= {"reporter": reporter, "receipt": receipt, "outputs": attempt.outputs}
        go |= {"grace": timing.grace, "timeout": timing.timeout}
        self.send(frames.GO, packed(go))
        if attempt.job.has_input and not streams.stdin:
            self.send(frames.INPUT)
        self._streams, post = streams, self._login.loop.post
        streams.send = lambda kind, body: post(partial(self._send_for, streams, kind, body))

    def dismiss(self) -> None:
        """It ends its job, unless that is detached. Nothing more is heard of it."""
        if not self.has_left:
            self.send(frames.DISMISS)
        self._leave()
        self._let_go()

    def stop_resting(self) -> None:
        if self in self._login.idle:
            self._login.idle.remove(self)

    def _leave(self) -> None:
        self.has_left = True
        self._login.runners.pop(self._number, None)
        self.stop_resting()

    def _let_go(self) -> None:
        if self._streams:
            self._streams.stop_input()
        self._job, self._streams, self._is_prepared = None, None, False

    def _why_unstarted(self, why: str) -> Exception:
        if self._has_worked:
            return RunnerLeft(why)
        return StartError(f"cannot start a job on {self._login.host}: {why}", is_hosts_fault=False)

    def fail(self, unstarted: Exception, lost: ConnectionLostError | None = None) -> None:
        """It has gone. With `lost`, a job that has had its go may have begun."""
        job, had_its_go = self._job, self._streams
        self._leave()
        self._let_go()
        if job and had_its_go and lost:
            job[1].ending = lost
        elif job:
            job[1].problem = unstarted
        if job:
            job[0].copy_changed()

    def take(self, kind: int, body: bytes) -> None:
        host = self._login.host
        if kind == frames.KILLED:
            why = f"the job on {host} was ended, because its runner was killed"
            lost = ConnectionLostError(why, is_hosts_fault=False, has_gone=True)
            self.fail(self._why_unstarted("its runner was killed"), lost)
        elif kind == frames.LEFT:
            self.fail(self._why_unstarted("its runner has left"))
        elif kind == frames.RETIRED:
            self._is_retired = True
        elif kind == frames.NO_TREE and self._job and self._asked_for != self._job[0].id:
            self._asked_for, (attempt, copy) = self._job[0].id, self._job
            self._login.send_tree(attempt.job.context, copy, self._prepare_again)
        elif kind in (frames.UNFIT, frames.NO_DIRECTORY, frames.NO_TREE):
            # One user's missing directory must not count against the host.
            cause = "no_directory" if kind == frames.NO_DIRECTORY else ""
            why = f"{host} {printable(os.fsdecode(body))}"
            self.send(frames.DISMISS)
            self.fail(StartError(why, is_hosts_fault=False, cause=cause))
        elif self._job:
            self._take_news(*self._job, kind, body)

    def _take_news(self, attempt: Attempt, copy: Copy, kind: int, body: bytes) -> None:
        streams = self._streams
        if kind == frames.READY:
            copy.start, self._has_worked = _read_start(attempt, copy, body), True
            attempt.copy_changed()
        elif kind == frames.CANCELLED and body.decode() == attempt.id:
            self.fail(JobCancelled(f"job {attempt.id} was cancelled"))
        elif kind == frames.WARNING:
            warning = partial(self._login.warn, attempt, printable(os.fsdecode(body)))
            if streams:
                streams.when_written(warning)
            else:
                warning()
        elif not streams:
            pass
        elif kind in frames.OUTPUT:
            streams.take(kind, body)
        elif kind == frames.INPUT_TAKEN:
            streams.note_taken()
        elif kind == frames.GOES_ON:
            copy.goes_on = self._is_retired = True
        elif kind == frames.STARTED:
            copy.pid = int(body)
            streams.start_input()
            attempt.task.started(attempt)
        elif kind == frames.EXIT:
            copy.ending = Ending(body)
            self._let_go()
            if streams.error and attempt.job.is_detached:
                self.dismiss()  # It keeps the output that could not be written here.
            elif self._is_retired:
                self._leave()
            else:
                self._login.idle.append(self)
            attempt.copy_changed()


def _read_start(attempt: Attempt, copy: Copy, ready: bytes) -> CopyStart:
    namespace, uid, pid, born, *log = ready.split(b" ", 6)
    start: CopyStart = {
        "rank": copy.rank,
        "namespace": namespace.decode(),
        "uid": int(uid),
        "pid": int(pid),
        "born": int(born),
        "session": int(pid),
        "session_born": int(born),
        "grace": attempt.job.timing.grace,
    }
    if log:
        start["log"] = {"path": log[2], "inode": log[0].decode(), "offset": int(log[1])}
    return start
