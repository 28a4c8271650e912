"""The process of one login. It starts a runner for each slot, and passes their frames on.

It adopts orphans too. So if a runner is killed, that job's processes come here, and are ended.
"""

import marshal
import os
import signal
import socket
from time import monotonic

from schedload._jobs.wrapper import frames, processes, store
from schedload._jobs.wrapper.frames import Channel
from schedload._jobs.wrapper.reporter_link import ReporterLink
from schedload._jobs.wrapper.runner import Runner
from schedload._jobs.wrapper.waiting import NEVER, POLL_SECONDS, Waiter, close_standard_streams

# Sending ALIVE this often also detects a connection that was dropped without being closed.
_ALIVE_SECONDS = 5
# With this much unsent, the runners are not read.
_BACKLOG = 4 * frames.CHUNK
_MOST_DESCRIPTORS = 1024


class _Child:
    """A runner, as its login sees it."""

    def __init__(self, number: int) -> None:
        self.number = number
        # The body of the last GO, while its job may have processes.
        self.go = b""
        ours, theirs = (end.detach() for end in socket.socketpair())
        try:
            self.pid = os.fork()
        except OSError:
            os.close(ours)
            os.close(theirs)
            raise
        if not self.pid:
            _become_a_runner(theirs)
        os.close(theirs)
        self.channel = Channel(ours, ours)


def _become_a_runner(descriptor: int) -> None:
    channel, status = Channel(descriptor, descriptor), 1
    try:
        signal.set_wakeup_fd(-1)
        close_standard_streams()
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, _MOST_DESCRIPTORS)
        Runner(channel).run()
        status = 0
    except Exception as error:
        channel.send(frames.WARNING, os.fsencode(f"the job's runner has failed: {error!r}"))
        channel.write()
    finally:
        os._exit(status)


class Login:
    """`stub` is a pipe to the process that ssh started, which exits when that is closed."""

    def __init__(self, stub: int) -> None:
        processes.adopt_orphans()
        self._stub, self._waiter, self._submitter = stub, Waiter(), Channel(0, 1)
        self._submitter.outgoing += frames.GREETING
        self._runners: dict[int, _Child] = {}
        self._last_number = 0
        # The sessions of what earlier jobs were allowed to leave running.
        self._daemons: set[int] = set()
        # The numbers of the killed runners whose jobs are being ended, and when those get KILL.
        self._killed: list[int] = []
        self._kill_at = 0.0
        # What those jobs print is dropped, since a SIGPIPE would cut their saving short.
        self._outputs: list[int] = []
        self._reporter = ReporterLink()
        self._alive_at = monotonic() + _ALIVE_SECONDS

    def _take(self, kind: int, body: bytes, number: int) -> None:
        """A number that is higher than any before it asks for a new runner."""
        if number > self._last_number:
            self._last_number = number
            try:
                self._runners[number] = _Child(number)
            except OSError as error:
                why = f"cannot start a process: {error.strerror}"
                self._submitter.send(frames.UNFIT, os.fsencode(why), number)
        runner = self._runners.get(number)
        if runner:
            runner.go = body if kind == frames.GO else runner.go
            runner.channel.send(kind, body)

    def _hear(self, runner: _Child) -> None:
        runner.channel.read()
        for kind, body, _ in iter(runner.channel.take, None):
            runner.go = b"" if kind == frames.RETIRED else runner.go
            self._submitter.send(kind, body, runner.number)
        if not runner.channel.is_open:
            os.close(runner.channel.source)

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            for runner in [one for one in self._runners.values() if one.pid == pid]:
                while runner.channel.is_open:
                    self._hear(runner)
                del self._runners[runner.number]
                if status and runner.go:
                    self._take_over(runner)
                    continue
                self._submitter.send(frames.LEFT, b"", runner.number)
                if not self._killed and not runner.go:
                    self._daemons.update(one.session for one in self._orphans().members)

    def _orphans(self) -> processes.Family:
        family = processes.own_family(self._daemons | {one.pid for one in self._runners.values()})
        family.spare([one for one in family.members if one.session in self._daemons])
        return family

    def _take_over(self, runner: _Child) -> None:
        go, orphans = marshal.loads(runner.go), self._orphans()
        self._killed.append(runner.number)
        self._kill_at = monotonic() + go["grace"]
        if orphans.members:
            self._reporter.begin(go["reporter"])
            self._outputs += orphans.open_unread_pipes()
            orphans.terminate()

    def _end_orphans(self) -> None:
        orphans = self._orphans()
        for descriptor in self._outputs:
            try:
                os.read(descriptor, frames.CHUNK)
            except BlockingIOError:
                pass
        if not orphans.members:
            while self._outputs:
                os.close(self._outputs.pop())
            while self._killed:
                self._submitter.send(frames.KILLED, b"", self._killed.pop())
            self._reporter.close()
            self._reporter = ReporterLink()
        elif monotonic() >= self._kill_at:
            orphans.signal(signal.SIGKILL)

    def _leave(self) -> None:
        """Let ssh end. Each runner ends its job, unless that is detached."""
        self._submitter.give_up()
        close_standard_streams()
        os.close(self._stub)
        self._stub, self._alive_at = -1, NEVER
        for runner in self._runners.values():
            runner.channel.send(frames.DISMISS)

    def _wait(self) -> None:
        submitter = self._submitter
        heard = [runner for runner in self._runners.values() if runner.channel.is_open]
        channels = [submitter, *(runner.channel for runner in heard)]
        for channel in channels:
            channel.write()
        sources = channels if len(submitter.outgoing) < _BACKLOG else [submitter]
        readable = self._waiter.wait(
            [channel.source for channel in sources if channel.is_open] + self._reporter.sources,
            [channel.sink for channel in channels if channel.outgoing],
            min(
                self._reporter.keep_up(),
                monotonic() + POLL_SECONDS if self._killed else self._alive_at,
            ),
        )
        self._reporter.read(readable)
        for runner in heard:
            if runner.channel.source in readable:
                self._hear(runner)
        if submitter.is_open and submitter.source in readable:
            submitter.read()
        for frame in iter(submitter.take, None):
            self._take(*frame)

    def run(self) -> None:
        while self._stub >= 0 or self._killed or any(one.go for one in self._runners.values()):
            self._wait()
            if signal.SIGCHLD in self._waiter.caught:
                self._waiter.caught.remove(signal.SIGCHLD)
                self._reap()
            if self._killed:
                self._end_orphans()
            if self._stub >= 0 and (self._waiter.must_end or not self._submitter.is_open):
                self._leave()
            if monotonic() >= self._alive_at:
                self._submitter.send(frames.ALIVE)
                self._alive_at = monotonic() + _ALIVE_SECONDS


def main() -> None:
    """Go on in a child, which can outlast ssh. sshd would close stdin if the parent left now."""
    os.closerange(3, _MOST_DESCRIPTORS)  # A job must not keep open what ssh has inherited.
    os.chdir("/")
    if store.is_time_to_sweep():
        store.sweep_in_background()
    until_closed, stub = os.pipe()
    if os.fork():
        os.close(stub)
        os.read(until_closed, 1)
    else:
        os.setsid()
        Login(stub).run()
    os._exit(0)
