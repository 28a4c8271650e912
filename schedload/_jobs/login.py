"""A submitter's logins, to hosts. Jobs on a host share a login, which is then kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial

from schedload._client.loop import READ, WRITE, Loop
from schedload._jobs import connection
from schedload._jobs.attempt import Attempt, Copy
from schedload._jobs.connection import Connection, ConnectionBroken
from schedload._jobs.job import ConnectionLostError, Context, Job, RunnerLeft, StartError
from schedload._jobs.remote_runner import RemoteRunner, Warn, WhenSent
from schedload._jobs.streams import Streams
from schedload._jobs.wrapper import frames
from schedload._model.errors import RefusedError
from schedload._system.ssh.failures import Failure
from schedload._system.ssh.options import route_to

# If a login is lost, so are all its jobs.
_RUNNERS_A_LOGIN = 50
# The host says something every 5 s. A login that is silent gets no more jobs, and is then given up.
_DOUBTFUL_SECONDS, _SILENT_SECONDS = 15, 120
# A login with no job is kept this long, and so is the reason why one was refused to this user.
_IDLE_SECONDS = 60


class _Login:
    def __init__(
        self, logins: Logins, host: str, address: str | None, context: Context, *, is_full: bool
    ) -> None:
        self.send_tree: Callable[[Context, Copy, WhenSent], None] = logins.send_tree
        self.loop, self.warn, self._unflushed = logins.loop, logins.warn, logins.unflushed
        self.host = host
        self.runners: dict[int, RemoteRunner] = {}
        self.idle: list[RemoteRunner] = []
        self._number = 0
        # Frames wait here until it is open.
        self._early: list[tuple[int, bytes, int]] | None = []
        self._has_worked = self._awaits_room = self.is_closed = False
        self.silent_seconds = self.idle_seconds = 0
        # Why it could not be opened, if that is the user's fault and so would happen again.
        self.refusal: Exception | None = None
        program = connection.FULL_LOGIN if is_full else connection.LOGIN
        self._connection = Connection(context.ssh, address, program, share=True)
        self.loop.in_thread(partial(self._connection.open, dict(context.login)), self._opened)

    @property
    def is_busy(self) -> bool:
        return len(self.idle) < len(self.runners)

    @property
    def has_room(self) -> bool:
        is_fit = not self.is_closed and self.silent_seconds < _DOUBTFUL_SECONDS
        return is_fit and (bool(self.idle) or len(self.runners) < _RUNNERS_A_LOGIN)

    def take_runner(self) -> RemoteRunner:
        if self.idle:
            return self.idle.pop()
        self._number += 1
        return self.runners.setdefault(self._number, RemoteRunner(self, self._number))

    def _opened(self, _: object, error: Exception | None) -> None:
        if error:
            self.is_closed = True
            if isinstance(error, ConnectionBroken):
                error = self._cannot_start(error.failure)
            if not getattr(error, "is_hosts_fault", False):
                self.refusal = error
            for runner in list(self.runners.values()):
                runner.fail(error)
        elif self.is_closed:
            self.loop.in_thread(self._connection.close, lambda *_: None)
        else:
            early, self._early = self._early, None
            self.loop.watch(self._connection.channel.source, READ, self._read)
            self.loop.watch(self._connection.stderr, READ, self._read_stderr)
            for frame in early or ():
                self.send(*frame)

    def _cannot_start(self, failure: Failure) -> StartError:
        message = f"cannot start a job on {self.host}: {failure.reason}"
        return StartError(message, is_hosts_fault=failure.is_hosts_fault, cause="login_failed")

    def send(self, kind: int, body: bytes, number: int) -> None:
        if self._early is not None:
            self._early.append((kind, body, number))
        elif not self.is_closed:
            self._connection.channel.send(kind, body, number)
            self._unflushed.add(self)

    def flush(self) -> None:
        channel = self._connection.channel
        if self.is_closed:
            return
        channel.write()
        if channel.outgoing and not self._awaits_room:
            self.loop.watch(channel.sink, WRITE, self.flush)
        elif self._awaits_room and not channel.outgoing:
            self.loop.unwatch(channel.sink)
        self._awaits_room = bool(channel.outgoing)

    def _read_stderr(self) -> None:
        if not self._connection.read_stderr():
            self.loop.unwatch(self._connection.stderr)

    def _read(self) -> None:
        channel, self.silent_seconds = self._connection.channel, 0
        channel.read()
        for kind, body, number in iter(channel.take, None):
            if kind == frames.EXIT:
                self._has_worked, self.idle_seconds = True, 0
            if runner := self.runners.get(number):
                runner.take(kind, body)
        if not channel.is_open:
            self._break()

    def tick(self) -> None:
        """Each second. Counting these, and not reading a clock, allows for time spent stopped."""
        self.idle_seconds = 0 if self.is_busy else self.idle_seconds + 1
        if self._early is None and not self.is_closed:
            self.silent_seconds += 1
            if self.silent_seconds >= _SILENT_SECONDS:
                self._break()

    def _stop_watching(self) -> None:
        self.is_closed, channel = True, self._connection.channel
        for descriptor in (channel.source, channel.sink, self._connection.stderr):
            self.loop.unwatch(descriptor)

    def _break(self) -> None:
        self._stop_watching()
        self.loop.in_thread(self._connection.why_broken, self._broken)

    def _broken(self, failure: Failure, error: Exception | None) -> None:
        if error:
            raise error
        why = f"lost the link to {self.host} while the job ran: {failure.reason}"
        lost = ConnectionLostError(why, is_hosts_fault=failure.is_hosts_fault, has_gone=False)
        unstarted = RunnerLeft(why) if self._has_worked else self._cannot_start(failure)
        for runner in list(self.runners.values()):
            runner.fail(unstarted, lost)

    def close(self) -> None:
        """Its runners end their jobs, unless those are detached."""
        if self.is_closed:
            return
        if self._early is None:
            self._stop_watching()
            self._connection.hang_up()
            self.loop.in_thread(self._connection.close, lambda *_: None)
        else:
            self.is_closed = True
            self._connection.call_off()


class Logins:
    """For each attempt call `prepare` or `pass_on`, perhaps `go`, `let_go` and `forget`.

    Frames wait for `flush`.
    """

    def __init__(self, loop: Loop, here: str, warn: Warn, most: int) -> None:
        self.loop, self._here, self.warn, self._most = loop, here, warn, most
        self._logins: dict[tuple[object, ...], list[_Login]] = {}
        self._runners: dict[Attempt, list[RemoteRunner]] = {}
        self.unflushed: set[_Login] = set()
        # By a host and a tree: who waits for it to be sent, or why that has just failed.
        self._sending: dict[tuple[object, ...], list[WhenSent]] = {}
        self._unsent: dict[tuple[object, ...], Exception] = {}

    def __bool__(self) -> bool:
        return bool(self._logins)

    def _all(self) -> list[_Login]:
        return [login for some in self._logins.values() for login in some]

    def _login_for(self, host: str, address: str | None, job: Job) -> _Login:
        context, is_full = job.context, bool(job.context.sync or job.beside)
        key = host, address, context.ssh, context.login, is_full
        for login in self._logins.get(key, ()):
            if login.refusal or login.has_room:
                return login
        if len(self._logins) >= self._most:  # Each takes three descriptors.
            self._close(lambda login: not login.is_busy)
        login = _Login(self, host, route_to(host, address, self._here), context, is_full=is_full)
        self._logins.setdefault(key, []).append(login)
        return login

    def prepare(self, attempt: Attempt) -> None:
        runners = self._runners[attempt] = []
        for copy in attempt.copies:
            login = self._login_for(copy.host, copy.address, attempt.job)
            runners.append(runner := login.take_runner())
            runner.prepare(attempt, copy)
            if login.refusal:
                runner.fail(login.refusal)

    def send_tree(self, context: Context, copy: Copy, then: WhenSent) -> None:
        """Once, for all the jobs on that host that need it."""
        from schedload._jobs.sync.sending import send_tree

        def sent(_: object, error: Exception | None) -> None:
            if isinstance(error, RefusedError):
                error = StartError(str(error), is_hosts_fault=False, cause=error.cause)
                self._unsent[key] = error
                self.loop.later(_IDLE_SECONDS, partial(self._unsent.pop, key, None))
            for one in self._sending.pop(key):
                one(error)

        key = copy.host, copy.address, context.ssh, context.sync and context.sync["tree"]
        if key in self._unsent:
            return then(self._unsent[key])
        if key not in self._sending:
            work = partial(send_tree, context, copy.host, copy.address, self._here)
            self.loop.in_thread(work, sent)
        self._sending.setdefault(key, []).append(then)

    def pass_on(self, ended: Attempt, heir: Attempt) -> bool:
        """Give it the runner that has just come free. Say whether that is still there."""
        (runner,) = self._runners[ended]
        if not runner.has_left:
            runner.stop_resting()
            self._runners[heir] = [runner]
        return not runner.has_left

    def spend_runners(self) -> None:
        """The chooser may have jobs on them that never began. Their exit ends those."""
        for login in self._all():
            for runner in list(login.runners.values()):
                runner.is_spent = True
                if not runner.has_a_job:
                    runner.dismiss()

    def go(self, attempt: Attempt, streams: Sequence[Streams]) -> None:
        each = zip(self._runners[attempt], attempt.copies, streams, attempt.reporters, strict=True)
        for runner, copy, its_streams, reporter in each:
            runner.go(attempt, copy, its_streams, reporter)

    def _working_on(self, attempt: Attempt) -> list[RemoteRunner]:
        pairs = zip(self._runners.get(attempt, ()), attempt.copies, strict=False)
        return [runner for runner, copy in pairs if not copy.ending]

    def send(self, attempt: Attempt, kind: int, body: bytes = b"") -> None:
        for runner in self._working_on(attempt):
            runner.send(kind, body)

    def let_go(self, attempt: Attempt) -> None:
        """A runner whose job never began leaves, which tells its reporter that the job is over."""
        for runner in self._working_on(attempt):
            runner.dismiss()

    def forget(self, attempt: Attempt) -> None:
        for runner in self._runners.pop(attempt, ()):
            if attempt.receipt and not runner.has_a_job:  # A new job withdraws it too.
                runner.send(frames.NOTED, os.fsencode(attempt.receipt))
            if runner.is_spent and not runner.has_a_job:
                runner.dismiss()

    def flush(self) -> None:
        while self.unflushed:
            self.unflushed.pop().flush()

    def tick(self) -> None:
        for login in self._all():
            login.tick()
        self._close(lambda login: login.idle_seconds >= _IDLE_SECONDS)

    def forget_refusals(self) -> None:
        self._unsent.clear()
        self._close(lambda login: login.is_closed)

    def _close(self, which: Callable[[_Login], bool]) -> None:
        for key, logins in list(self._logins.items()):
            for login in list(filter(which, logins)):
                logins.remove(login)
                login.close()
            if not logins:
                del self._logins[key]

    def close(self) -> None:
        self.flush()
        self._close(lambda login: True)
