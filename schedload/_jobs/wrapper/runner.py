"""A process that runs one job at a time. It adopts orphans, so every process of a job is its own.

Its PID and its birth name a job's processes to the chooser, before that job has any.
"""

import marshal
import os
import signal
import socket
from time import monotonic

from schedload._jobs.wrapper import frames, kept, output_dir, processes
from schedload._jobs.wrapper.context import HostContext
from schedload._jobs.wrapper.frames import CHUNK, Channel
from schedload._jobs.wrapper.job import HostJob
from schedload._jobs.wrapper.reporter_link import ReporterLink, connect
from schedload._jobs.wrapper.waiting import CANCEL_SIGNAL, NEVER, POLL_SECONDS, Waiter
from schedload._jobs.wrapper.workplace import GUEST_GRACE, Unfit

# How long an ending is kept for a reporter that is away: of a detached job, and of another.
_DETACHED_PATIENCE, _PATIENCE = 86400, 600
_ORDER_SECONDS = 2
_RECEIPT_SECONDS = 0.1
# A GPU's job waits this long for the reporter to see the device free, so that the next can have it.
_GPU_SECONDS = 1
_ENDINGS = {b"cancel": "cancelled", b"stop": "stopped"}


class _Receipt:
    """Tells how a job ended, if its submitter has died without noting that."""

    def __init__(self, job: "HostJob | None" = None) -> None:
        # What the submitter calls it.
        self.name, self._report = (job.receipt, job.report) if job else (b"", b"")
        # A detached job's is there from its start.
        self._exists = bool(job and job.receipt_path)
        self._path = job.receipt_path if job and self._exists else self.name
        self.due = monotonic() + _RECEIPT_SECONDS if self.name else NEVER

    @property
    def is_pending(self) -> bool:
        return self._exists or self.due < NEVER

    def write(self) -> None:
        try:
            if self.due < NEVER:
                self.due, self._exists = NEVER, True
                kept.write_report(self._path, self._report)
        except OSError:
            pass  # This host does not share the folder.

    def withdraw(self) -> None:
        exists, self._exists, self.due = self._exists, False, NEVER
        if exists:
            kept.remove(self._path)


class Runner:
    """`submitter` leads to the login process, which passes the frames on."""

    def __init__(self, submitter: Channel) -> None:
        os.setsid()
        self._adopts_orphans = processes.adopt_orphans()
        self._submitter, self._reporter, self._waiter = submitter, ReporterLink(), Waiter()
        self._session = processes.Session(os.getpid(), processes.born(os.getpid()))
        self._identity = (
            f"{processes.namespace()} {os.geteuid()} {os.getpid()} {self._session.birth}"
        )
        # The job that is prepared or running, and the last that has ended.
        self._job: HostJob | None = None
        self._last: HostJob | None = None
        self._receipt = _Receipt()
        self._is_dismissed = False
        # Logins that have cancelled the job, and wait for its end.
        self._cancellers: list[socket.socket] = []

    # Orders

    def _take(self, kind: int, body: bytes) -> None:
        if kind == frames.CONTEXT:
            self._context = HostContext(marshal.loads(body))
        elif kind == frames.DISMISS:
            self._submitter.give_up()
        elif kind == frames.NOTED and body == self._receipt.name:
            self._receipt.withdraw()
        elif kind in (frames.PREPARE, frames.GO):
            self._receipt.withdraw()  # The submitter has heard of the last job's end.
            try:
                self._begin(kind, body)
            except Unfit as unfit:
                if self._job and self._job.receipt_path:
                    kept.remove(self._job.receipt_path)
                self._abandon()
                self._submitter.send(*unfit.args)
                self._is_dismissed = unfit.args[0] != frames.NO_TREE
        elif self._job and self._job.has_begun:
            self._job.take(kind, body)

    def _abandon(self) -> None:
        """A job that has not begun."""
        job, self._job = self._job, None
        if job:
            job.place.abandon()
        if job and job.output_dir:
            output_dir.remove(job.output_dir)

    def _begin(self, kind: int, body: bytes) -> None:
        settings = marshal.loads(body)
        if self._is_dismissed:
            return
        if not self._job:
            self._job = HostJob(
                settings, self._context, self._submitter, self._reporter, self._adopts_orphans
            )
            self._job.prepare()
        if kind == frames.GO:
            self._job.start(settings)
        else:
            logs = (b"%d %d %s" % (log.inode, log.start, log.path) for log in self._job.io.logs)
            self._submitter.send(frames.READY, b" ".join([self._identity.encode(), *logs]))

    def _obey(self, orders: "list[list[bytes]]") -> None:
        """Of the reporter, or of a login. Each is a verb, a job, and perhaps a value."""
        job, grace = self._job, None
        for verb, name, *value in orders:
            if not (job and job.has_begun and name in (job.name, job.id)):
                continue
            if verb == b"grace":
                grace = float(value[0])
            elif verb == b"signal":
                job.signal(value[0])
            elif verb == b"allow":
                job.allow(int(value[0]), int(value[1]), b" ".join(value[2:]))
            elif verb == b"measure":
                job.measure()
            elif verb == b"memory":
                job.stop_for_memory(b" ".join(value))
            elif verb == b"kill":
                job.stop("memory", 0)
            elif verb in _ENDINGS:
                job.stop(_ENDINGS[verb], grace)

    def _hear_a_login(self) -> None:
        """A login of this user has orders for us. It is told `done` once they are carried out."""
        connection = connect(self._session.cancel_address, 0, os.geteuid())
        if not connection:
            return
        try:
            connection.settimeout(_ORDER_SECONDS)
            orders = list(map(bytes.split, connection.recv(CHUNK).splitlines()))
        except OSError:
            orders = []
        if self._job and self._job.has_begun and [b"join", self._job.id] in orders:
            return self._job.admit(connection)
        self._obey(orders)
        self._cancellers.append(connection)
        cancelled = [words[1] for words in orders if words[0] in _ENDINGS]
        job = self._job
        if job and job.has_begun and job.id in cancelled:
            return
        if cancelled and not (job and job.has_begun):
            # That job may be about to start here, so leave. The reporter then counts it as ended.
            self._submitter.send(frames.CANCELLED, cancelled[0])
            self._is_dismissed = True
        self._answer(self._cancellers.pop())

    def _answer(self, canceller: socket.socket) -> None:
        with canceller:
            try:
                canceller.send(b"done")
            except OSError:
                pass

    # The loop

    @property
    def _is_alone(self) -> bool:
        return not self._submitter.is_open or self._waiter.must_end

    def _wait(self, until: float) -> None:
        submitter, job = self._submitter, self._job or self._last
        submitter.write()
        if monotonic() >= self._receipt.due:
            self._receipt.write()
        until = min(until, self._receipt.due, self._reporter.keep_up())
        sources, sinks = job.io.descriptors if job else ([], [])
        sources += self._reporter.sources
        if submitter.is_open:
            sources.append(submitter.source)
            sinks += [submitter.sink] if submitter.outgoing else []
        companion = job.place.companion if job else None
        sources += [companion.fileno()] if companion else []
        readable = self._waiter.wait(sources, sinks, until)
        if job and companion and companion.fileno() in readable:
            job.place.companion = None
            if job.has_begun and not job.is_over:
                job.io.warn(b"the job has ended, and so does this shell")
                job.stop("stopped", GUEST_GRACE)
            self._is_dismissed = True
        if job:
            job.io.transfer(readable)
        # A job that has just ended by itself must not count as cut off by what is read next.
        self._step()
        if submitter.is_open and submitter.source in readable:
            submitter.read()
        for kind, body, _ in iter(submitter.take, None):
            self._take(kind, body)
        self._obey(self._reporter.read(readable))
        if CANCEL_SIGNAL in self._waiter.caught:
            self._waiter.caught.remove(CANCEL_SIGNAL)
            self._hear_a_login()

    def _step(self) -> float:
        job = self._job
        if not job or not job.has_begun:
            return NEVER
        due = job.step()
        if job.is_over:
            self._job, self._last, self._receipt = None, job, _Receipt(job)
            give_up_at = monotonic() + _GPU_SECONDS
            while job.has_gpus and self._reporter.awaits(job.name) and monotonic() < give_up_at:
                self._wait(give_up_at)
            while self._cancellers:
                self._answer(self._cancellers.pop())
            if job.output_dir:
                self._send_files(job.output_dir)
                output_dir.remove(job.output_dir)
            if job.kept_output:
                self._send_files(job.kept_output)
            if job.spoils_its_runner:
                self._submitter.send(frames.RETIRED)
                self._is_dismissed = True
            self._submitter.send(frames.EXIT, job.report)
            if self._context.sync and not job.has_children:
                self._submitter.write()
                job.place.tidy()
        return due

    def _send_files(self, folder: bytes) -> None:
        for kind, body in output_dir.as_frames(folder):
            if not self._submitter.is_open:
                return
            self._submitter.send(kind, body)
            self._flush(CHUNK)

    def _flush(self, left: int) -> None:
        """Until no more than this many bytes are unsent."""
        self._submitter.write()
        while len(self._submitter.outgoing) > left:
            self._wait(monotonic() + POLL_SECONDS)

    def run(self) -> None:
        while True:
            job = self._job if self._job and self._job.has_begun else None
            if not job and (self._is_alone or self._is_dismissed):
                break
            if job and (self._waiter.must_end if job.is_detached else self._is_alone):
                job.stop("stopped")
            due = self._step()
            if self._job or not job:
                self._wait(due)
        self._abandon()
        self._is_dismissed = True
        self._submitter.send(frames.LEFT)
        self._flush(0)
        while self._receipt.is_pending and not self._is_alone:
            self._wait(NEVER)
        self._receipt.write()
        self._submitter.give_up()
        os.close(self._submitter.source)
        self._hand_over()

    def _hand_over(self) -> None:
        """Stay until the reporter has every ending, and while a daemon writes to our pipes."""
        last = self._last
        is_heard = bool(last and last.receipt_path) and not self._receipt.is_pending
        patience = _DETACHED_PATIENCE if last and last.is_detached and not is_heard else _PATIENCE
        give_up_at = monotonic() + (patience if self._reporter.lines else _ORDER_SECONDS)
        if last and last.name:  # This tells it that any job we have not named never began.
            self._reporter.end(b"runner.%d.%d" % (os.getpid(), self._session.birth), b"0 0 itself")
        self._reporter.stop_grouping()
        self._waiter.caught.clear()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.chdir("/")
        while not self._waiter.must_end:
            is_heard = not self._reporter.lines or monotonic() >= give_up_at
            if is_heard and not (last and last.io.outputs):
                return
            self._wait(NEVER if is_heard else give_up_at)
