"""Start our programs by forking a process that has already imported them.

Most of a program's start goes on its imports. A forked program is still a process of its own, and
runs its installed script with its own arguments, environment, directory and streams.
"""

import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

PROGRAMS = {
    str(Path(sys.executable).with_name(name))
    for name in (
        "rschedule",
        "rhosts",
        "rloads",
        "rweb",
        "slchoosed",
        "slcreds",
        "slpolice",
        "slreportd",
        "slrsh",
        "slsetup",
    )
}
# These are large, or run a program when they are imported.
_NOT_PRELOADED = ("schedload.dask", "schedload._rtop", "schedload_agent.__main__")
_LIBRARIES = ("encodings.idna", "httpx", "rich.console", "rich.table", "yaml")


def _read_at_start(environment):
    """The variables that Python or the linker reads once, so that a fork cannot change them."""
    prefixes = ("PYTHON", "LANG", "LC_", "LD_")
    return {name: value for name, value in environment.items() if name.startswith(prefixes)}


class ForkServer:
    """Has `Popen` and `run` like `subprocess`, and leaves to it what a fork cannot do. Close it."""

    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._read_at_start = _read_at_start(os.environ)
        with theirs:
            self._server = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)

    def _can_fork(self, argv, env, other_options):
        is_alike = _read_at_start(env or os.environ) == self._read_at_start
        # A daemon that detaches can be found only by its command line, which a fork keeps.
        return str(argv[0]) in PROGRAMS and is_alike and not other_options and "--fork" not in argv

    def _fork(self, argv, env, cwd, streams):
        request = [str(word) for word in argv], dict(env or os.environ), os.path.abspath(cwd or ".")
        reports, theirs = os.pipe()
        with tempfile.TemporaryFile() as file:  # An environment may be too large for a message.
            pickle.dump(request, file)
            file.seek(0)
            socket.send_fds(self._socket, [b"."], [file.fileno(), theirs, *streams])
        os.close(theirs)
        return Forked(argv, reports)

    def Popen(self, argv, *, stdout, stderr, env=None, **others):
        """`stdout` and `stderr` are open files."""
        if not self._can_fork(argv, env, others):
            return subprocess.Popen(argv, stdout=stdout, stderr=stderr, env=env, **others)
        with open(os.devnull) as stdin:
            return self._fork(argv, env, None, [one.fileno() for one in (stdin, stdout, stderr)])

    def run(self, argv, *, env, capture_output, text, timeout, input=None, cwd=None, **others):
        if not (capture_output and self._can_fork(argv, env, others)):
            others |= {"capture_output": capture_output, "text": text, "timeout": timeout}
            return subprocess.run(argv, env=env, input=input, cwd=cwd, **others)
        (its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr) = (
            os.pipe() for _ in range(3)
        )
        process = self._fork(argv, env, cwd, [its_stdin, its_stdout, its_stderr])
        for descriptor in (its_stdin, its_stdout, its_stderr):
            os.close(descriptor)
        mode, threads = "t" if text else "b", ThreadPoolExecutor()
        try:
            threads.submit(_write_all, stdin, mode, input)
            outputs = list(threads.map(_read_all, (stdout, stderr), (mode, mode), timeout=timeout))
            return subprocess.CompletedProcess(argv, process.wait(timeout), *outputs)
        finally:
            process.kill()
            threads.shutdown(wait=False)

    def close(self):
        self._socket.close()
        self._server.kill()
        self._server.wait()


def _write_all(descriptor, mode, data):
    with suppress(BrokenPipeError), open(descriptor, "w" + mode) as pipe:
        if data:
            pipe.write(data)


def _read_all(descriptor, mode):
    with open(descriptor, "r" + mode) as pipe:
        return pipe.read()


class Forked:
    """A forked program, with some of Popen's methods. `reports` brings its id, then its status."""

    def __init__(self, argv, reports):
        self._argv, self.returncode = argv, None
        self._reports = open(reports, "rb", buffering=0)  # noqa: SIM115
        self.pid = int(self._reports.readline())

    def poll(self, seconds=0):
        if self.returncode is None:
            # select() cannot take the high descriptors of a test with many connections.
            poller = select.poll()
            poller.register(self._reports, select.POLLIN)
            if poller.poll(None if seconds is None else 1000 * seconds):
                with self._reports:
                    self.returncode = int(self._reports.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self._argv, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _preload(package_name):
    package = importlib.import_module(package_name)
    for module in pkgutil.iter_modules(getattr(package, "__path__", ()), package_name + "."):
        if module.name not in _NOT_PRELOADED:
            _preload(module.name)


def _run_script(argv, environment, directory, streams):
    """Make this process look newly started, run the script, and return its exit status."""
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember what kind of file each descriptor was.
    reopen = partial(open, newline="\n", closefd=False)
    sys.stdin = reopen(0, errors=sys.stdin.errors)
    sys.stdout = reopen(1, "w", errors=sys.stdout.errors)
    sys.stderr = reopen(2, "w", buffering=1, errors=sys.stderr.errors)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as ending:
        sys.stdout.flush()
        return ending.code or 0


def _become_program(request, streams):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        with open(request, "rb") as file:
            arguments = pickle.load(file)
        os._exit(_run_script(*arguments, streams))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _serve():
    for name in ("schedload", "schedload_agent"):
        _preload(name)
    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # A collection in a child would copy every page.
    reports = {}

    def report_endings():
        with suppress(ChildProcessError):
            while (ending := os.waitpid(-1, os.WNOHANG))[0]:
                with suppress(BrokenPipeError), open(reports.pop(ending[0]), "w") as pipe:
                    print(os.waitstatus_to_exitcode(ending[1]), file=pipe)

    def next_request():
        while woken in select.select([requests, woken], [], [])[0]:
            os.read(woken, 4096)
            report_endings()
        return socket.recv_fds(requests, 1, 5)[1]

    # A handler alone would miss a signal that comes just before this process blocks.
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    requests = socket.socket(fileno=os.dup(0))
    while descriptors := next_request():
        request, pipe, *streams = descriptors
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            for descriptor in (requests.detach(), woken, wake, pipe, *reports.values()):
                os.close(descriptor)
            _become_program(request, streams)
        reports[pid] = pipe
        os.write(pipe, b"%d\n" % pid)
        for descriptor in (request, *streams):
            os.close(descriptor)


if __name__ == "__main__":
    _serve()
