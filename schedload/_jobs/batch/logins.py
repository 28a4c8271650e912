"""A batch's logins. Its jobs on one host share one, and so one wrapper."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import NamedTuple

from schedload._client.api import ChooserApi
from schedload._jobs import preparing
from schedload._jobs.batch.attempt import Attempt, OnStep, Post, Step
from schedload._jobs.copies import warn_of_lost_hold
from schedload._jobs.job import Context, HoldLapsed, StartError
from schedload._jobs.preparing import READY_SECONDS, SILENCE_SECONDS
from schedload._jobs.remote_process import lost_link
from schedload._jobs.ssh_options import route_to
from schedload._jobs.ssh_transport import ConnectionBroken, WrapperConnection
from schedload._jobs.streams import Feeder, Streams
from schedload._jobs.wrapper import frames
from schedload._model.endings import CANCELLED, Ending
from schedload._model.errors import JobCancelled
from schedload._model.text import printable

# The wrapper has three descriptors for each, and selects among the first 1,024.
_JOBS_A_LOGIN = 50
# A login with no job is kept this long, and so is the reason why one was refused to this user.
_IDLE_SECONDS = 10
_CLOSING_SECONDS = frames.GRACE_SECONDS + 3


class Opened(NamedTuple):
    """A running job's streams, and what closes them."""

    streams: Streams
    close: Callable[[], None]


class _Login:
    """A thread logs in, writes the jobs' output, and posts all else to the dispatcher's thread."""

    def __init__(self, logins: Logins, host: str, address: str | None, context: Context) -> None:
        self._logins, self._host, self._address = logins, host, address
        # The settings that the wrapper will give the next job.
        self._context = context
        self._connection: WrapperConnection | None = None
        self._is_open = self._has_run_jobs = self._is_called_off = False
        self._unsent: list[bytes] = []
        self.attempts: dict[int, Attempt] = {}
        # Of the running jobs, by their numbers.
        self._files: dict[int, Opened] = {}
        self._feeders: dict[int, Feeder] = {}
        self._with_lost_holds: set[Attempt] = set()
        self.used_at = monotonic()
        self.failure: Exception | None = None
        self.thread = threading.Thread(target=self._run, args=(context,), daemon=True)
        self.thread.start()

    # In its own thread

    def _opened(self, connection: WrapperConnection) -> bool:
        self._connection = connection
        return not self._is_called_off

    def _run(self, context: Context) -> None:
        post = self._logins.post
        try:
            connection = preparing.log_in(context, self._host, self._address, self._opened)
            post(self._note_open)
            try:
                while True:
                    self._read(
                        *connection.receive(SILENCE_SECONDS if self._files else READY_SECONDS)
                    )
            finally:
                connection.close(has_job=bool(self._files))
        except Exception as error:
            post(partial(self._fail, error))

    def _read(self, kind: int, body: bytes, number: int) -> None:
        if kind in (frames.STDOUT, frames.STDERR):
            if opened := self._files.get(number):
                sink = opened.streams.stdout if kind == frames.STDOUT else opened.streams.stderr
                try:
                    sink(body)
                except BrokenPipeError:  # The job should meet it too, as in a local pipeline.
                    assert self._connection
                    self._connection.send(frames.frame(frames.CLOSE, bytes([kind]), number))
        elif kind == frames.INPUT_TAKEN:
            if feeder := self._feeders.get(number):
                feeder.note_taken()
        elif kind == frames.ALIVE:
            self._check_holds()
        else:
            if kind == frames.EXIT:
                self._close_files(number)
            self._logins.post(partial(self._take, kind, body, number))

    def _close_files(self, number: int) -> None:
        if feeder := self._feeders.pop(number, None):
            feeder.stop()
        if opened := self._files.pop(number, None):
            opened.close()

    def _check_holds(self) -> None:
        lost = {one for one in list(self.attempts.values()) if one.has_started and one.hold.is_lost}
        for attempt in lost - self._with_lost_holds:
            warn_of_lost_hold(self._logins.api, attempt.hold, attempt.job)
        self._with_lost_holds = lost

    # In the dispatcher's thread

    def _note_open(self) -> None:
        self._is_open = True

    def send(self, data: bytes) -> None:
        self._unsent.append(data)

    def flush(self) -> bool:
        """Say whether that is done."""
        if self._is_open and self._connection:
            self._connection.send(b"".join(self._unsent))
            self._unsent.clear()
        return self._is_open or bool(self.failure)

    def prepare(self, attempt: Attempt, number: int) -> None:
        self.attempts[number] = attempt
        job, is_local = attempt.job, not self._address
        if job.context != self._context:
            self._context = job.context
            self.send(preparing.login_settings(job.context, is_local=is_local))
        self.send(preparing.job_settings(job, attempt.hold, 0, number, is_local=is_local))

    def go(self, number: int, opened: Opened) -> None:
        self._files[number] = opened
        if (source := opened.streams.stdin) and (connection := self._connection):
            self._feeders[number] = feeder = Feeder()
            feeder.start(
                source, lambda data: connection.send(frames.frame(frames.INPUT, data, number))
            )
        self._has_run_jobs = True
        self.send(
            frames.frame(frames.GO, preparing.go_body(self.attempts[number].reporter), number)
        )

    def _take(self, kind: int, body: bytes, number: int) -> None:
        if (attempt := self.attempts.get(number)) is None:
            return
        if kind == frames.WARNING:
            self._logins.warn(attempt, printable(os.fsdecode(body)))
        elif kind != frames.EXIT:
            try:
                attempt.copy = preparing.read_answer(kind, body, self._host, attempt.job, 0)
            except StartError as error:
                attempt.problem = error
            self._logins.on_step(attempt, Step.PREPARED)
        elif attempt.has_started:
            self._close_files(number)  # If it ended just before its go.
            attempt.ending = Ending(body)
            self._logins.on_step(attempt, Step.ENDED)
        elif Ending(body).reason == CANCELLED:
            attempt.problem = JobCancelled(f"job {attempt.job.id} was cancelled")
        else:
            attempt.problem = StartError(f"{self._host} ended it unstarted", is_hosts_fault=False)

    def _fail(self, error: Exception) -> None:
        self.failure, self.used_at = error, monotonic()
        unstarted = error
        if isinstance(error, ConnectionBroken) and self._has_run_jobs:
            unstarted = HoldLapsed("its login has ended")  # It may have closed while idle.
        elif isinstance(error, ConnectionBroken):
            unstarted = preparing.cannot_start(self._host, error)
        for number, attempt in list(self.attempts.items()):
            self._close_files(number)
            if not attempt.has_started:
                attempt.problem = unstarted
            elif isinstance(error, ConnectionBroken):
                attempt.ending = lost_link(self._host, error)
            else:
                attempt.problem = error
            if attempt.has_started or not attempt.copy:  # Any other is being confirmed.
                self._logins.on_step(attempt, Step.ENDED if attempt.copy else Step.PREPARED)

    def hang_up(self) -> None:
        """Have the wrapper end its jobs, and leave."""
        self._is_called_off = True
        if connection := self._connection:
            connection.hang_up()
            if not connection.is_greeted:
                connection.close()


class Logins:
    """For each attempt call `prepare`, perhaps `go`, and `forget`. Frames wait for `flush`."""

    def __init__(
        self,
        api: ChooserApi,
        post: Post,
        on_step: OnStep,
        warn: Callable[[Attempt, str], None],
    ) -> None:
        self.api = api
        self.post, self.on_step, self.warn = post, on_step, warn
        # By a host and the ssh command.
        self._by_host: dict[tuple[str, ...], list[_Login]] = {}
        self._places: dict[Attempt, tuple[_Login, int]] = {}
        self._unflushed: set[_Login] = set()
        self._number = 0
        self._sweep_at = 0.0

    def _login_for(self, attempt: Attempt) -> _Login:
        """A login that was refused for the user's own reasons is not tried again at once."""
        logins = self._by_host.setdefault((attempt.host, *attempt.job.context.ssh), [])
        for login in logins:
            is_refused = isinstance(login.failure, StartError) and not login.failure.is_hosts_fault
            if is_refused or (not login.failure and len(login.attempts) < _JOBS_A_LOGIN):
                return login
        address = route_to(attempt.host, attempt.hold.slots[0].get("address"), self.api.here)
        logins.append(_Login(self, attempt.host, address, attempt.job.context))
        return logins[-1]

    @property
    def are_open(self) -> bool:
        return any(self._by_host.values())

    def __contains__(self, attempt: Attempt) -> bool:
        return attempt in self._places

    def prepare(self, attempt: Attempt) -> None:
        login = self._login_for(attempt)
        if login.failure:
            attempt.problem = login.failure
            self.on_step(attempt, Step.PREPARED)
            return
        self._number += 1
        self._places[attempt] = login, self._number
        login.prepare(attempt, self._number)
        self._unflushed.add(login)

    def go(self, attempt: Attempt, opened: Opened) -> None:
        login, number = self._places[attempt]
        login.go(number, opened)
        self._unflushed.add(login)

    def _send(self, attempt: Attempt, kind: int, body: bytes = b"") -> None:
        login, number = self._places[attempt]
        login.send(frames.frame(kind, body, number))
        self._unflushed.add(login)

    def signal(self, number: int) -> None:
        for attempt in self._places:
            if attempt.has_started:
                self._send(attempt, frames.SIGNAL, signal.Signals(number).name.encode())

    def stop(self, attempt: Attempt) -> None:
        if attempt in self._places:
            self._send(attempt, frames.STOP)

    def forget(self, attempt: Attempt) -> None:
        if attempt in self._places:
            if not attempt.has_started:
                self._send(attempt, frames.STOP)
            login, number = self._places.pop(attempt)
            del login.attempts[number]
            login.used_at = monotonic()

    def flush(self) -> None:
        self._unflushed = {login for login in self._unflushed if not login.flush()}
        if monotonic() >= self._sweep_at:
            self._sweep_at, stale_at = monotonic() + 1, monotonic() - _IDLE_SECONDS
            for logins in self._by_host.values():
                for login in [one for one in logins if not one.attempts and one.used_at < stale_at]:
                    logins.remove(login)
                    login.hang_up()

    def close(self) -> None:
        """Return once any jobs that still run have been ended."""
        logins = [login for some in self._by_host.values() for login in some]
        self._by_host.clear()
        for login in logins:
            login.hang_up()
        give_up_at = monotonic() + _CLOSING_SECONDS
        for login in logins:
            if login.attempts:
                login.thread.join(max(0, give_up_at - monotonic()))
