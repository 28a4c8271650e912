"""Runs a job on its host.

The job's first process is forked before READY, so that the chooser knows its session, and it runs
the command only after GO. The job has ended when that session is empty, and only then are the
reporter and the submitter told. Unless it is detached, it is ended if the submitter goes.
"""

import os
from time import monotonic

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import CHUNK, GRACE_SECONDS, take_frame
from schedload._jobs.wrapper.job_io import JobIO
from schedload._jobs.wrapper.links import (
    CANCEL_SIGNAL,
    ENDING_SIGNALS,
    Disconnected,
    ReporterLink,
    Submitter,
)
from schedload._jobs.wrapper.processes import Session, born, namespace, read_proc, signal

# Sending ALIVE this often also detects a connection that was dropped without being closed.
_ALIVE_SECONDS = 5
_POLL_SECONDS = 0.02
_NEVER = float("inf")
# How long an ending is kept for a reporter that is away: of a detached job, and of another.
_DETACHED_PATIENCE, _PATIENCE = 86400, 600


class JobRunner:
    def __init__(self, submitter: Submitter, reporter: ReporterLink) -> None:
        self._submitter, self._reporter = submitter, reporter
        self._argv: list[bytes] = []
        self.settings: dict[int, bytes] = {}
        self._environment = dict(os.environb)
        self._cpus: set[int] = set()
        self._output_dir = b""
        self._io = JobIO(submitter)
        self._session = Session(0, 0)
        # Pipes: to the job's first process, from it until its exec, and to a detached one's parent.
        self._go = self._exec_seen = self._parent = -1
        # The first process's status, once it has ended.
        self._code: int | None = None
        self._how = "itself"
        self._began = self._elapsed = self._reaped_cpu = self._cpu = 0.0
        self._peak_mem = 0
        self._term_at = self._kill_at = _NEVER

    def read_settings(self) -> None:
        for kind, body in iter(self._submitter.receive, (frames.PREPARE, b"")):
            if kind == frames.ARGUMENT:
                self._argv.append(body)
            elif kind == frames.VARIABLE:
                name, _, value = body.partition(b"=")
                self._environment[name] = value
            else:
                self.settings[kind] = body

    def _leave_the_login(self) -> None:
        """Go on in a child. The parent stays until the job starts, or sshd would close stdin."""
        until_started, self._parent = os.pipe()
        if os.fork():
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.close(self._parent)
            os.read(until_started, 1)
            os._exit(0)
        os.close(until_started)
        os.setsid()

    def prepare(self) -> "tuple[int, str]":
        """Do the steps that may fail on this host only. Return READY or UNFIT, and its text."""
        settings, io = self.settings, self._io
        step = "enter " + os.fsdecode(settings[frames.DIRECTORY])
        try:
            os.chdir(settings[frames.DIRECTORY])
            if frames.CPU_SET in settings:
                step = "bind to CPUs " + settings[frames.CPU_SET].decode()
                self._cpus = os.sched_getaffinity(0)
                os.sched_setaffinity(0, map(int, settings[frames.CPU_SET].split(b",")))
            if frames.OUTPUT_DIR in settings:
                import tempfile

                step = "make an output directory"
                self._output_dir = tempfile.mkdtemp(prefix=b"schedload-output-")
                self._environment[b"SCHEDLOAD_OUTPUT_DIR"] = self._output_dir
            if frames.LOG in settings:
                step = "write the log " + os.fsdecode(settings[frames.LOG])
                theirs = io.open_log(settings[frames.LOG])
                step = "start a process"
                self._leave_the_login()
            else:
                step = "start a process"
                window = settings.get(frames.WINDOW)
                theirs = io.open_terminal(window) if window else io.open_pipes()
            self._fork(theirs)
        except OSError as error:
            return frames.UNFIT, f"cannot {step}: {error.strerror}"
        pid, session = os.getpid(), self._session
        facts = [namespace(), os.geteuid(), pid, born(pid), session.leader, session.birth]
        if io.log >= 0:
            facts += [os.fstat(io.log).st_ino, os.fstat(io.log).st_size]
        return frames.READY, " ".join(map(str, facts))

    def _fork(self, streams: "list[int]") -> None:
        until_go, self._go = os.pipe()
        self._exec_seen, until_exec = os.pipe()
        pid = os.fork()
        if not pid:
            self._become_job(streams, until_go)
        self._session = Session(pid, born(pid))
        for descriptor in (*streams, until_go, until_exec):
            os.close(descriptor)

    def _become_job(self, streams: "list[int]", until_go: int) -> None:
        status = 126
        try:
            for number in (*ENDING_SIGNALS, CANCEL_SIGNAL, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.setsid()
            for target, descriptor in enumerate(streams):
                os.dup2(descriptor, target)
            if self._io.terminal >= 0:
                import fcntl
                import termios

                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            os.close(self._go)
            if os.read(until_go, 1):
                os.execvpe(self._argv[0], self._argv, self._environment)
        except OSError as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            name = os.fsdecode(self._argv[0])
            os.write(2, os.fsencode(f"rschedule: cannot run {name!r}: {error.strerror}\n"))
        finally:
            os._exit(status)

    def _start(self) -> None:
        self._began = monotonic()
        self._term_at = self._began + float(self.settings.get(frames.TIMEOUT, _NEVER))
        try:
            os.write(self._go, b"g")
        except OSError:
            pass  # It has been killed, and is reaped like any other.
        os.read(self._exec_seen, 1)  # Only now is there surely a session to signal.
        if self._parent >= 0:
            self._submitter.send(frames.DETACHED)
            self._submitter.leave()
            os.close(self._parent)

    def _handle_frame(self, kind: int, body: bytes) -> None:
        if kind == frames.INPUT:
            self._io.take_input(body)
        elif kind == frames.SIGNAL:
            number = getattr(signal, body.decode())
            if number in ENDING_SIGNALS and self._code is None and self._how == "itself":
                self._how = "stopped"
            self._session.signal_group(number)
        elif kind == frames.STOP:
            self._terminate("stopped")
        elif kind == frames.WINDOW:
            self._io.resize(body)
        elif kind == frames.CLOSE and self._io.terminal >= 0:
            self._session.signal_group(signal.SIGHUP)
        elif kind == frames.CLOSE:
            self._io.close_stream(body[0])

    def _members(self) -> "dict[int, float]":
        """The CPU time of a process that is killed with its parent is seen only here."""
        members = self._session.members()
        self._cpu = max(self._cpu, self._reaped_cpu + sum(members.values()))
        return members

    def _terminate(self, how: str) -> None:
        if self._kill_at == _NEVER:
            if self._code is None:
                self._how = how
            self._term_at, self._kill_at = _NEVER, monotonic() + GRACE_SECONDS
            self._members()
            self._session.signal(signal.SIGTERM, signal.SIGCONT)

    def _reap(self) -> None:
        pid, status, usage = os.wait4(self._session.leader, os.WNOHANG)
        if not pid:
            return
        self._code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._elapsed = monotonic() - self._began
        self._reaped_cpu = usage.ru_utime + usage.ru_stime
        self._peak_mem = usage.ru_maxrss * (1 if os.uname().sysname == "Darwin" else 1024)
        if self._kill_at == _NEVER:
            self._term_at = monotonic() + (GRACE_SECONDS if self._how == "itself" else 0)
        if frames.RECEIPT in self.settings and self._how in ("itself", "timeout"):
            try:
                with open(self.settings[frames.RECEIPT], "w") as receipt:
                    receipt.write(f"{self._code} {self._elapsed:.6f} {self._how}\n")
            except OSError:
                pass  # This host does not share the folder; EXIT still has the status.

    def _warn_of_leftovers(self, pids: "list[int]") -> None:
        lines = (read_proc(f"{pid}/cmdline").replace(b"\0", b" ").strip()[:80] for pid in pids[:5])
        text = b"killed what the job left running: " + (b", ".join(filter(None, lines)) or b"?")
        if len(pids) > 5:
            text += b", and %d more" % (len(pids) - 5)
        if any(b"&>" in word for word in self._argv):
            text += b". To sh, `&> FILE` means `& > FILE`; write `> FILE 2>&1`"
        self._io.warn(
            text + b". Keep it in the foreground, `wait` for it, use `rschedule run --detach`,"
            b" or start it with `setsid` to take it out of the job"
        )

    def _heed_requests(self) -> None:
        submitter = self._submitter
        for kind, body in iter(lambda: take_frame(submitter.incoming), None):
            self._handle_frame(kind, body)
        if self._reporter.is_cancelled or CANCEL_SIGNAL in submitter.caught:
            self._terminate("cancelled")
        if submitter.caught.intersection(ENDING_SIGNALS):
            self._terminate("stopped")
        if not submitter.is_connected and self._parent < 0:
            self._terminate("stopped")

    def _supervise(self) -> None:
        alive_at = monotonic() + _ALIVE_SECONDS
        while True:
            if self._code is None:
                self._reap()
            self._heed_requests()
            now, pause = monotonic(), _NEVER
            if self._code is not None:
                members, pause = self._members(), _POLL_SECONDS
                # A process that has left the session may still be writing the job's output.
                if not members and not (self._io.outputs and now < self._term_at < _NEVER):
                    return
                if now >= self._term_at and self._how == "itself":
                    self._warn_of_leftovers(list(members))
            if now >= self._term_at:
                self._terminate("timeout")
            if now >= self._kill_at:
                self._members()
                self._session.signal(signal.SIGKILL)
                # One that outlasts this is stuck in the kernel, or is another user's.
                pause = _POLL_SECONDS if now < self._kill_at + GRACE_SECONDS else 1
            if now >= alive_at:
                self._submitter.send(frames.ALIVE)
                alive_at = now + _ALIVE_SECONDS
            due = min(alive_at, self._term_at, self._kill_at if now < self._kill_at else _NEVER)
            self._io.wait(min(pause, due - now))

    def _send_file(self, path: bytes) -> None:
        with open(path, "rb") as file:
            mode = os.fstat(file.fileno()).st_mode & 0o777
            name = os.path.relpath(path, self._output_dir)
            self._submitter.send(frames.FILE, b"%o %s" % (mode, name))
            for data in iter(lambda: file.read(CHUNK), b""):
                self._submitter.send(frames.FILE_DATA, data)
                self._submitter.flush()

    def run(self, go: bytes) -> None:
        self._reporter.begin(go)
        self._start()
        try:
            self._supervise()
        except BaseException:
            self._session.signal(signal.SIGKILL)
            raise
        ending = f"{self._code} {self._elapsed:.6f} {self._how} {self._cpu:.3f} {self._peak_mem}"
        if self._io.log >= 0:
            ending += f" {os.fstat(self._io.log).st_size}"
        self._reporter.end(ending.encode())
        self._io.drain()
        for folder, _, names in os.walk(self._output_dir) if self._output_dir else ():
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                self._send_file(path)
        self._submitter.send(frames.EXIT, ending.encode())

    def clean_up(self) -> None:
        """Leave this process as the next job should find it."""
        if self._cpus:
            os.sched_setaffinity(0, self._cpus)
        if self._output_dir:
            import shutil

            shutil.rmtree(self._output_dir, ignore_errors=True)
        for descriptor in {self._go, self._exec_seen} - {-1}:
            os.close(descriptor)
        self._io.close()


def _serve(job: JobRunner, submitter: Submitter) -> None:
    try:
        job.read_settings()
        submitter.caught.discard(CANCEL_SIGNAL)  # It was meant for the job before.
        answer, text = job.prepare()
        submitter.send(answer, os.fsencode(text))
        submitter.flush()
        kind, go = submitter.receive(CANCEL_SIGNAL) if answer == frames.READY else (0, b"")
        if kind != frames.GO:
            raise Disconnected
        job.run(go)
    finally:
        job.clean_up()
    submitter.flush()


def main() -> None:
    reporter = ReporterLink()
    submitter = Submitter(reporter)
    try:
        while True:
            job = JobRunner(submitter, reporter)
            _serve(job, submitter)
            if frames.REUSE not in job.settings:
                break
    except Disconnected:
        pass
    reporter.hand_over(_DETACHED_PATIENCE if frames.LOG in job.settings else _PATIENCE)
