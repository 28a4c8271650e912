"""One job on its host: its command, and all the descendants of its runner.

The job has ended when they have all gone, but for the daemons that it may keep. Only then are the
reporter and the submitter told.
"""

import os
import signal
import socket
import sys
from functools import lru_cache
from time import monotonic
from typing import Any

from schedload._jobs.wrapper import defaults, frames, kept, memory, output_dir, processes, programs
from schedload._jobs.wrapper.context import HostContext
from schedload._jobs.wrapper.frames import Channel
from schedload._jobs.wrapper.job_io import JobIO, Log
from schedload._jobs.wrapper.logout import outlive_logout
from schedload._jobs.wrapper.processes import Family, Session
from schedload._jobs.wrapper.reporter_link import ReporterLink
from schedload._jobs.wrapper.waiting import ENDING_SIGNALS, NEVER, POLL_SECONDS
from schedload._jobs.wrapper.workplace import Guests, Unfit, cannot, workplace_for

# What a command leaves behind has this long to end, or to leave the session, before it gets TERM.
_LINGER_SECONDS = 2
_SHOWN = 5
_PATH_HINT = (
    b"status 127 means that a program was not found, and your PATH did not follow the job;"
    b" pass it with --env PATH"
)
_KILLED_BY_KERNEL = b"it used more than %s, and the kernel killed it when its host had none left"
_LAST_LINES = {
    "timeout": "the job was ended at its time limit",
    "cancelled": "the job was cancelled",
    "stopped": "the job was interrupted",
}
_OVER_ITS_MEMORY = (
    b"the job uses more memory than %s. It may be ended if its host runs short; ask for more"
    b" with --mem"
)


class HostJob:
    """Call `prepare`, `start`, and then `step` whenever anything happens, until it `is_over`.

    `settings` is what `Job.settings` in _jobs/job.py makes.
    """

    def __init__(
        self,
        settings: "dict[str, Any]",
        context: HostContext,
        submitter: Channel,
        reporter: ReporterLink,
        adopts_orphans: bool,
    ) -> None:
        self._settings, self._context, self._adopts_orphans = settings, context, adopts_orphans
        self._submitter, self._reporter = submitter, reporter
        self._environment = {**context.environment, **settings["variables"]}
        self.place = workplace_for(context, settings, self._environment)
        self._guests, self.io = Guests(), JobIO(submitter)
        self.output_dir = self._bash = self.report = b""
        self._lacks_path = context.has_our_path and not settings["window"]
        # A file that should have the report, if the submitter does not hear it; and its path.
        self.receipt = self.receipt_path = b""
        # The folder that has its output, if its batch's is not shared with this host.
        self.kept_output = b""
        # Its id, and its name at the reporter.
        self.id: bytes = settings["id"]
        self.name = b""
        self.has_begun = self.is_over = self.has_children = False
        # Whether it outlives its submitter.
        self.is_detached: bool = settings["is_detached"]
        self._pid = 0
        # The command's status, once it has ended. A signal's number is negative.
        self._code: int | None = None
        self._how, self._stopped_by = "itself", int(signal.SIGTERM)
        self._began = self._stepped_at = self._cpu = 0.0
        self._peak_mem = 0
        self._allowance = memory.Allowance()
        # Why it was ended for its memory, if it was.
        self._overuse = b""
        self.has_gpus = bool(settings["gpus"])
        self._warn_at = self._timeout_at = self._linger_until = self._kill_at = NEVER

    # Starting

    def prepare(self) -> None:
        """Do the steps that may fail on this host only. Raises Unfit."""
        settings = self._settings
        if self.is_detached and _why_ended_at_logout():
            raise Unfit(frames.UNFIT, os.fsencode(_why_ended_at_logout()))
        os.umask(self._context.umask)
        self.place.enter()
        try:
            if settings["cpus"]:
                step = b"bind to CPUs " + settings["variables"][b"SCHEDLOAD_CPU_SET"]
                os.sched_setaffinity(0, settings["cpus"])
            if settings["log"]:
                step = b"write the log " + settings["log"]
                self.io.logs = [Log(settings["log"])]
            if settings["has_output_dir"]:
                step = b"make an output directory"
                self.output_dir = self._environment[b"SCHEDLOAD_OUTPUT_DIR"] = output_dir.make()
        except OSError as error:
            raise cannot(step, error) from None
        if settings["line"] and not settings["argv"]:
            self._find_bash()
        if settings["defaults"]:
            words = settings["argv"] or settings["line"].split()
            self._environment.update(
                defaults.to_add(settings["defaults"], self._environment, words)
            )

    def _find_bash(self) -> None:
        found = programs.find(b"bash", self._environment[b"PATH"])
        found = found or programs.find(b"bash", os.environb.get(b"PATH", b""))
        if not found:
            raise Unfit(frames.UNFIT, b"has no bash to run a batch's lines; choose with --shell")
        self._bash = found[0]

    def _spawn(self, starter: programs.Starter) -> int:
        """A line that needs no shell also has an `argv`. If that fails, bash runs it after all."""
        argv, line = self._settings["argv"], self._settings["line"]
        if not line:
            return starter.execute(argv)
        if argv:
            try:
                return starter.spawn(argv[0], argv)
            except OSError:
                self._find_bash()
        if b"BASH_ENV" in self._environment:  # This bash must not read it, but its children may.
            path = self._environment.pop(b"BASH_ENV").replace(b"'", b"'\\''")
            line = b"export BASH_ENV='%s'; %s" % (path, line)
        return starter.spawn(self._bash, [b"bash", b"--noprofile", b"--norc", b"-c", line])

    def _claim(self) -> None:
        """Make a detached job's receipt, and open its output if it is a batch's. Raises Unfit."""
        settings, step = self._settings, b"keep a detached job's receipt"
        try:
            path = kept.receipt_path(settings["receipt"], settings["rank"])
            if not kept.claim_quickly(path):
                raise Unfit(frames.UNFIT, b"has been given this try before")
            self.receipt_path = path
            if settings["outputs"]:
                marker, stem = settings["outputs"]
                if not os.path.exists(marker):
                    self.kept_output = kept.output_folder(path)
                    os.mkdir(self.kept_output, 0o700)
                    stem = self.kept_output + b"/"
                step = b"write " + stem + kept.OUTPUTS[0]
                self.io.logs = [Log(stem + name) for name in kept.OUTPUTS]
        except OSError as error:
            raise cannot(step, error) from None

    def start(self, go: "dict[str, Any]") -> None:
        """Raises Unfit."""
        self._settings.update(go)
        settings, io, streams = self._settings, self.io, []
        if self.is_detached:
            self._claim()
        self.place.begin()
        self._began, window = monotonic(), settings["window"]
        try:
            streams = io.open_terminal(window) if window else io.open_pipes(settings["has_input"])
            starter = programs.Starter(self._context, self._environment, streams, bool(window))
            self._pid = self._spawn(starter)
        except programs.CannotRun as error:
            why = os.fsencode(str(error))
            io.send(frames.STDERR, b"rschedule: cannot run '%s': %s\n" % (settings["argv"][0], why))
            self._code = error.status
            self._lacks_path &= not programs.find(settings["argv"][0], self._environment[b"PATH"])
        except OSError as error:
            raise cannot(b"start a process", error) from None
        finally:
            for descriptor in set(streams):
                os.close(descriptor)
        cpus, gpus = settings["variables"].get(b"SCHEDLOAD_CPUS", b"1"), settings["gpus"]
        held = b" ".join([settings["parent"], cpus, *(b"%d" % n for n in (settings["mem"], *gpus))])
        self.name = self._reporter.begin(settings["reporter"], held)
        if gpus:
            self._reporter.stop_grouping()
        self.has_begun = True
        if settings["timeout"] is not None:
            self._timeout_at = self._began + settings["timeout"]
        if settings["warning"]:
            self._warn_at = self._timeout_at - settings["warning"][1]
        if settings["says_started"]:
            self._submitter.send(frames.STARTED, b"%d" % self._pid)

    # Orders

    def take(self, kind: int, body: bytes) -> None:
        if kind == frames.OUTPUT_TAKEN:
            self.io.untaken -= int(body)
        elif kind == frames.INPUT:
            self.io.take_input(body)
        elif kind == frames.SIGNAL:
            self._pass_on(getattr(signal, body.decode()))
        elif kind == frames.STOP:
            self.stop("stopped")
        elif kind == frames.CLOSE and self.io.terminal < 0:
            self.io.close_stream(body[0])
        elif kind == frames.CLOSE:
            self._pass_on(signal.SIGHUP)
        elif kind == frames.WINDOW and self.io.terminal >= 0:
            self.io.resize(body)

    def admit(self, guest: socket.socket) -> None:
        """The runner of a shell beside it."""
        place = {"directory": self.place.directory, "cpus": self._settings["cpus"]}
        self._guests.add(guest, dict(place, environment=self._environment))

    def _family(self) -> Family:
        if self._adopts_orphans:
            return processes.own_family(set())
        if sys.platform == "linux":
            return Session(os.getpid(), processes.born(os.getpid())).family()
        return Session(self._pid, 0).family() if self._pid else Family([])

    def signal(self, name: bytes) -> None:
        if hasattr(signal, name.decode()):
            self._family().notify(getattr(signal, name.decode()))

    def allow(self, adjustment: int, size: int, words: bytes) -> None:
        self._allowance.set(self._family, adjustment, size, words)

    def measure(self) -> None:
        used, allowance = memory.own_bytes(self._family()), self._allowance
        self._reporter.say(b"uses %s %d\n" % (self.name, used))
        if 0 < allowance.size < used and not allowance.is_exceeded:
            allowance.is_exceeded = True
            self.io.warn(_OVER_ITS_MEMORY % allowance.words)

    def stop_for_memory(self, why: bytes) -> None:
        self._overuse = self._overuse or why
        self.stop("memory")

    def _pass_on(self, number: int) -> None:
        """The submitter's TERM or KILL ends the job. Another goes where a terminal's would."""
        if number == signal.SIGTERM:
            return self.stop("stopped")
        is_ending = number in ENDING_SIGNALS or number == signal.SIGKILL
        if is_ending and self._how == "itself":
            self._how, self._stopped_by = "stopped", number
        if number == signal.SIGKILL:
            self._kill_at = monotonic()
        family = self._family()
        family.spare([one for one in family.members if one.group != self._pid])
        family.signal(*([number, signal.SIGCONT] if is_ending else [number]))

    def stop(self, how: str, grace: "float | None" = None) -> None:
        """TERM is sent once. A later call can only bring KILL forward."""
        if self._how == "itself" or (self._how, how) == ("stopped", "cancelled"):
            self._how = how
        if self._kill_at == NEVER:
            self._terminate(self._family(), grace)
        elif grace is not None:
            self._kill_at = min(self._kill_at, monotonic() + grace)

    def _terminate(self, family: Family, grace: "float | None" = None) -> None:
        family.terminate()
        self.io.widen()
        self._warn_at = self._timeout_at = NEVER
        self._kill_at = monotonic() + (self._settings["grace"] if grace is None else grace)

    # Ending

    def _reap(self) -> None:
        """Every descendant's CPU time comes to us in the end, by itself or within its parent's."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.has_children = False
                return
            self.has_children = True
            if not pid:
                return
            self._cpu += usage.ru_utime + usage.ru_stime
            peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            self._peak_mem = max(self._peak_mem, peak)
            if pid == self._pid and self._code is None:
                is_signal = os.WIFSIGNALED(status)
                self._code = -os.WTERMSIG(status) if is_signal else os.WEXITSTATUS(status)
                self._linger_until = monotonic() + _LINGER_SECONDS

    def step(self) -> float:
        """Do what is due. Return the time by which this must be called again."""
        self._reap()
        now = monotonic()
        if self._code is not None and not self.has_children and self._adopts_orphans:
            return self._finish()
        if now >= self._timeout_at:
            self.stop("timeout")
        if now >= self._warn_at:
            self._warn_at = NEVER
            self.signal(self._settings["warning"][0].encode())
        if self._code is None and now < self._kill_at:
            return min(self._warn_at, self._timeout_at, self._kill_at, self._hang_up_on_a_shell())
        if not self.io.has_room and self._stepped_at:
            self._linger_until += now - self._stepped_at  # It is we who hold its output up.
        self._stepped_at = now
        return self._end_the_rest(now)

    def _hang_up_on_a_shell(self) -> float:
        """One ignores TERM. It would pass HUP on, so it gets that only once its jobs have gone."""
        if self._kill_at == NEVER or not self._settings["is_interactive"]:
            return NEVER
        family = self._family()
        if [one.pid for one in family.members] == [self._pid]:
            family.signal(signal.SIGHUP)
        return monotonic() + 10 * POLL_SECONDS

    def _end_the_rest(self, now: float) -> float:
        """The command has ended and left processes behind, or its grace is over."""
        family, policy = self._family(), self._settings["daemons"]
        daemons = []
        if self._how == "itself" and policy != frames.END:
            daemons = [one for one in family.members if one.session not in (os.getpid(), self._pid)]
            family.spare(daemons)
        if not family.members and self._code is not None:
            if daemons and self.io.outputs and now < self._linger_until:
                return now + POLL_SECONDS  # One may still be writing the job's output.
            if not daemons or policy != frames.AWAIT:
                return self._finish()
            self._go_on_alone(daemons)
            return min(now + 1, self._timeout_at)
        if now >= self._kill_at:
            family.signal(signal.SIGKILL)
            # One that outlasts this is stuck in the kernel, or is another user's.
            return now + (POLL_SECONDS if now < self._kill_at + _LINGER_SECONDS else 1)
        if self._kill_at == NEVER and self._how != "itself":
            # Those that took the submitter's signal are ending already, and may be saving.
            told = (one for one in family.members if one.group == self._pid)
            family.spare([one for one in told if not one.ignores(self._stopped_by)])
            self._terminate(family)
        elif self._kill_at == NEVER and now >= self._linger_until:
            self._warn_of_leftovers(family.members)
            self._terminate(family)
        return min(now + (POLL_SECONDS if now < self._linger_until else 0.2), self._kill_at)

    def _warn_of_leftovers(self, leftovers: "list[processes.Process]") -> None:
        advice = b", or start it with `setsid` to take it out of the job"
        if self._settings["daemons"] == frames.END:
            advice = b". Nothing outlives a job that holds a GPU, a counter or bound CPUs"
        self.io.warn(
            b"killed what the job left running: %s. Keep it in the foreground, `wait` for it,"
            b" use `rschedule run --detach`%s" % (_listed(leftovers), advice)
        )

    def _go_on_alone(self, daemons: "list[processes.Process]") -> None:
        if not self.is_detached:
            self.io.finish()
            self.io.warn(
                b"the hold stays while these run: %s. `rschedule cancel %s` ends them"
                % (_listed(daemons), self.id)
            )
            self.is_detached, self._kill_at = True, NEVER
            self._submitter.send(frames.GOES_ON)
            self._submitter.send(frames.EXIT, self._report())

    def _report(self) -> bytes:
        """What `Ending` in _model/endings.py reads."""
        code, how, logs, place = self._code or 0, self._how, self.io.logs, (0, -1)
        if not code and how in ("cancelled", "stopped", "memory"):
            code = -self._stopped_by
        why = self._overuse if how == "memory" else b""
        if logs:
            log = logs[-1]
            if how in _LAST_LINES:
                log.note(_LAST_LINES[how].encode())
            elif code < 0 and how != "memory":
                names = {one.value: one.name for one in signal.Signals}
                log.note(f"the job was ended by the signal {names.get(-code, -code)}".encode())
            for one in logs:
                one.flush()
            place = log.end() if self._settings["log"] else place
            if how == "itself" and (logs[0].failure or log.failure):
                how, why = "unsaved", os.fsencode(logs[0].failure or log.failure)
        words = f"{code} {monotonic() - self._began:.6f} {how} {self._cpu:.3f} {self._peak_mem}"
        sizes = self.io.sizes[frames.STDOUT], self.io.sizes[frames.STDERR]
        report = words.encode() + b" %d %d %d %d" % (*place, *sizes)
        return report + b" " + why if why else report

    def _finish(self) -> float:
        self.io.finish()
        if self._code == 127 and self._lacks_path:
            self.io.warn(_PATH_HINT)
        was_killed = self._how == "itself" and self._code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        if was_killed and self._allowance.explains_a_kill(self._peak_mem):
            self._how, self._overuse = "memory", _KILLED_BY_KERNEL % self._allowance.words
        if self._how == "memory":
            self.io.warn(b"the job was ended for its memory: " + self._overuse)
        self.report, self.is_over = self._report(), True
        self._guests.see_out()
        note = self.place.end()
        if note:
            self.io.warn(note)
        if self.receipt_path or self._how in ("itself", "timeout", "memory"):
            self.receipt = self._settings["receipt"]
        while self.io.logs and not self.io.outputs:
            self.io.logs.pop().close()
        self._reporter.end(self.name, self.report)
        return NEVER

    @property
    def spoils_its_runner(self) -> bool:
        """Whether the runner now has children, files or CPUs that another job must not get."""
        has_gone_alone = self.is_detached and not self.receipt_path
        return bool(
            self.has_children or has_gone_alone or self.io.outputs or self._settings["cpus"]
        )


@lru_cache(maxsize=1)
def _why_ended_at_logout() -> str:
    """Of this runner and its login's process."""
    return outlive_logout([os.getpid(), os.getppid()])


def _listed(some: "list[processes.Process]") -> bytes:
    text = b", ".join(filter(None, (one.command[:80] for one in some[:_SHOWN]))) or b"?"
    return text + b", and %d more" % (len(some) - _SHOWN) if len(some) > _SHOWN else text
