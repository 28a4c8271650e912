"""One job on its host.

Its first process exists before READY, so that the chooser knows its session, and it runs the
command only after GO. The job has ended when that session is empty, and only then are the reporter
and the submitter told.
"""

import os
from time import monotonic

from schedload._jobs.wrapper import first_process, frames
from schedload._jobs.wrapper.frames import CHUNK, GRACE_SECONDS
from schedload._jobs.wrapper.job_io import JobIO
from schedload._jobs.wrapper.links import ENDING_SIGNALS, ReporterLink, Submitter, connect
from schedload._jobs.wrapper.processes import (
    Session,
    born,
    namespace,
    own_environment,
    read_proc,
    signal,
)

_POLL_SECONDS = 0.02
_NEVER = float("inf")


def _variables(settings: "dict[int, bytes]", kind: int = frames.VARIABLES) -> "dict[bytes, bytes]":
    entries = filter(None, settings.get(kind, b"").split(b"\0"))
    return dict(entry.partition(b"=")[::2] for entry in entries)


def _identity() -> str:
    return f"{namespace()} {os.geteuid()} {os.getpid()} {born(os.getpid())}"


class Context:
    """What the jobs of a login have in common, until it is sent other settings."""

    def __init__(self, settings: "dict[int, bytes]") -> None:
        inherited = _variables(settings, frames.INHERITED) or own_environment()
        self.environment = {**inherited, **_variables(settings)}
        self.directory = settings[frames.DIRECTORY]
        self.limits = first_process.Limits(settings[frames.LIMITS])
        self.identity = _identity()
        os.umask(int(settings[frames.UMASK]))


class Job:
    """Give it its frames, and call `step` whenever anything happens, until it `is_over`."""

    def __init__(
        self, number: int, context: Context, submitter: Submitter, reporter: ReporterLink
    ) -> None:
        self._number, self._context = number, context
        self._submitter, self._reporter = submitter, reporter
        self._settings: dict[int, bytes] = {}
        self._output_dir = self._name = b""
        self.io = JobIO(submitter, number)
        self._session = Session(0, 0)
        # Pipes: to the job's first process, from it until its exec, and to a detached one's parent.
        self._gate = self._exec_seen = self._parent = -1
        self.has_begun = self.is_detached = self.is_over = False
        # The first process's status, once it has ended.
        self._code: int | None = None
        self._how = "itself"
        self.began = self._elapsed = self._reaped_cpu = self._cpu = 0.0
        self._peak_mem = 0
        self._term_at = self._kill_at = _NEVER

    def _send(self, kind: int, body: bytes = b"") -> None:
        self._submitter.send(kind, body, self._number)

    def take(self, kind: int, body: bytes) -> None:
        if kind == frames.PREPARE:
            self._prepare()
        elif not self._session.leader:
            self._settings[kind] = body
            self.is_over |= kind == frames.STOP
        elif kind == frames.GO:
            self._start(body)
        elif kind == frames.INPUT:
            self.io.take_input(body)
        elif kind == frames.SIGNAL:
            number = getattr(signal, body.decode())
            self._reap()
            if number in ENDING_SIGNALS and self._code is None and self._how == "itself":
                self._how = "stopped"
            self._session.signal_group(number)
        elif kind == frames.STOP:
            self.terminate("stopped")
        elif kind == frames.WINDOW:
            self.io.resize(body)
        elif kind == frames.CLOSE and self.io.terminal >= 0:
            self._session.signal_group(signal.SIGHUP)
        elif kind == frames.CLOSE:
            self.io.close_stream(body[0])

    # Starting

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
        self._context.identity = _identity()

    def _prepare(self) -> None:
        """Do the steps that may fail on this host only, and answer READY, NO_DIRECTORY or UNFIT."""
        settings, context, io = self._settings, self._context, self.io
        environment = {**context.environment, **_variables(settings)}
        step = entering = "enter " + os.fsdecode(context.directory)
        try:
            os.chdir(context.directory)
            if frames.OUTPUT_DIR in settings:
                import tempfile

                step = "make an output directory"
                self._output_dir = tempfile.mkdtemp(prefix=b"schedload-output-")
                environment[b"SCHEDLOAD_OUTPUT_DIR"] = self._output_dir
            if frames.LOG in settings:
                step = "write the log " + os.fsdecode(settings[frames.LOG])
                theirs = io.open_log(settings[frames.LOG])
                step = "start a process"
                self._leave_the_login()
            else:
                step = "start a process"
                window = settings.get(frames.WINDOW)
                theirs = io.open_terminal(window) if window else io.open_pipes()
            pid = self._make_process(environment, theirs)
            if frames.CPU_SET in settings:
                step = "bind to CPUs " + settings[frames.CPU_SET].decode()
                os.sched_setaffinity(pid, map(int, settings[frames.CPU_SET].split(b",")))
        except OSError as error:
            kind = frames.NO_DIRECTORY if step is entering else frames.UNFIT
            self._send(kind, os.fsencode(f"cannot {step}: {error.strerror}"))
            self.terminate("stopped")
            return
        facts = f"{context.identity} {pid} {self._session.birth}"
        if io.log >= 0:
            facts += f" {os.fstat(io.log).st_ino} {os.fstat(io.log).st_size}"
        self._send(frames.READY, facts.encode())

    def _make_process(self, environment: "dict[bytes, bytes]", streams: "list[int]") -> int:
        argv, limits, pid = self._settings[frames.ARGUMENTS].split(b"\0"), self._context.limits, 0
        try:
            if frames.NO_INPUT in self._settings and argv[:-1] == [first_process.SHELL, b"-c"]:
                pid = first_process.spawn_shell(argv[-1], environment, limits, streams)
            if pid:
                self._gate = self.io.take_stdin()
            else:
                pid, self._gate, self._exec_seen = first_process.fork(
                    argv, environment, limits, streams, self.io.terminal >= 0
                )
        finally:
            for descriptor in streams:
                os.close(descriptor)
        self._session = Session(pid, born(pid))
        return pid

    def _start(self, go: bytes) -> None:
        if self.has_begun:  # It was called off.
            return
        self._name = self._reporter.begin(go)
        self.has_begun, self.began = True, monotonic()
        self._term_at = self.began + float(self._settings.get(frames.TIMEOUT, _NEVER))
        try:
            os.write(self._gate, b"\n")
        except OSError:
            pass  # It has ended already, and is reaped like any other.
        os.close(self._gate)
        self._gate = -1
        if frames.NO_INPUT in self._settings:
            self.io.take_input(b"")
        # Only after its exec is there surely a session to signal.
        if self._exec_seen >= 0 and os.read(self._exec_seen, 1):
            self._settings.pop(frames.PATH_HINT, None)
        if self._parent >= 0:
            self.is_detached = True
            self._send(frames.DETACHED)
            self._submitter.leave()
            os.close(self._parent)

    # Ending

    def is_cancelled_by_login(self) -> bool:
        descriptor = connect(self._session.cancel_address, 0, os.geteuid())
        if descriptor >= 0:
            os.close(descriptor)
        return descriptor >= 0

    def _members(self) -> "dict[int, float]":
        """The CPU time of a process that is killed with its parent is seen only here."""
        members = self._session.members()
        self._cpu = max(self._cpu, self._reaped_cpu + sum(members.values()))
        return members

    def terminate(self, how: str) -> None:
        if not self._session.leader:
            self.is_over = True
        elif self._kill_at == _NEVER:
            self._reap()  # One that has just ended by itself must not count as cut off.
            if self._code is None:
                self._how = how
            self._term_at, self._kill_at = _NEVER, monotonic() + GRACE_SECONDS
            if not self.has_begun:
                self.has_begun, self.began = True, monotonic()
                os.kill(self._session.leader, signal.SIGKILL)
            self._members()
            self._session.signal(signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        if self._session.leader:
            self._session.signal(signal.SIGKILL)

    def _reap(self) -> None:
        if not self.has_begun or self._code is not None:
            return
        pid, status, usage = os.wait4(self._session.leader, os.WNOHANG)
        if not pid:
            return
        self._code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        self._elapsed = monotonic() - self.began
        self._reaped_cpu = usage.ru_utime + usage.ru_stime
        self._peak_mem = usage.ru_maxrss * (1 if os.uname().sysname == "Darwin" else 1024)
        if self._kill_at == _NEVER:
            self._term_at = monotonic() + (GRACE_SECONDS if self._how == "itself" else 0)
        if frames.RECEIPT in self._settings and self._how in ("itself", "timeout"):
            try:
                with open(self._settings[frames.RECEIPT], "wb", 0) as receipt:
                    receipt.write(f"{self._code} {self._elapsed:.6f} {self._how}\n".encode())
            except OSError:
                pass  # This host does not share the folder; EXIT still has the status.

    def _warn_of_leftovers(self, pids: "list[int]") -> None:
        lines = (read_proc(f"{pid}/cmdline").replace(b"\0", b" ").strip()[:80] for pid in pids[:5])
        text = b"killed what the job left running: " + (b", ".join(filter(None, lines)) or b"?")
        if len(pids) > 5:
            text += b", and %d more" % (len(pids) - 5)
        if b"&>" in self._settings[frames.ARGUMENTS]:
            text += b". To sh, `&> FILE` means `& > FILE`; write `> FILE 2>&1`"
        self.io.warn(
            text + b". Keep it in the foreground, `wait` for it, use `rschedule run --detach`,"
            b" or start it with `setsid` to take it out of the job"
        )

    def step(self) -> float:
        """Do what is due. Return the time by which this must be called again."""
        if not self.has_begun:
            return _NEVER
        self._reap()
        if self._name in self._reporter.cancelled:
            self.terminate("cancelled")
        now, pause = monotonic(), _NEVER
        if self._code is not None:
            members, pause = self._members(), _POLL_SECONDS
            # A process that has left the session may still be writing the job's output.
            if not members and not (self.io.outputs and now < self._term_at < _NEVER):
                self._finish()
                return _NEVER
            if now >= self._term_at and self._how == "itself":
                self._warn_of_leftovers(list(members))
        if now >= self._term_at:
            self.terminate("timeout")
        if now >= self._kill_at:
            self._members()
            self.kill()
            # One that outlasts this is stuck in the kernel, or is another user's.
            pause = _POLL_SECONDS if now < self._kill_at + GRACE_SECONDS else 1
        return min(now + pause, self._term_at, self._kill_at if now < self._kill_at else _NEVER)

    def _send_file(self, path: bytes) -> None:
        with open(path, "rb") as file:
            mode = os.fstat(file.fileno()).st_mode & 0o777
            self._send(frames.FILE, b"%o %s" % (mode, os.path.relpath(path, self._output_dir)))
            for data in iter(lambda: file.read(CHUNK), b""):
                self._send(frames.FILE_DATA, data)
                self._submitter.flush()
                if self._submitter.is_gone:
                    return

    def _finish(self) -> None:
        self.io.drain()
        if self._code == 127 and frames.PATH_HINT in self._settings:
            self.io.warn(self._settings[frames.PATH_HINT])
        ending = f"{self._code} {self._elapsed:.6f} {self._how} {self._cpu:.3f} {self._peak_mem}"
        if self.io.log >= 0:
            ending += f" {os.fstat(self.io.log).st_size}"
        self._reporter.end(self._name, ending.encode())
        for folder, _, names in os.walk(self._output_dir) if self._output_dir else ():
            for path in filter(os.path.isfile, (os.path.join(folder, name) for name in names)):
                self._send_file(path)
        self._send(frames.EXIT, ending.encode())
        self.is_over = True

    def close(self) -> None:
        if self._output_dir:
            import shutil

            shutil.rmtree(self._output_dir, ignore_errors=True)
        for descriptor in {self._gate, self._exec_seen} - {-1}:
            os.close(descriptor)
        self.io.close()
