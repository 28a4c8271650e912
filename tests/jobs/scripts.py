"""Pieces of shell scripts for jobs, and ssh commands for hosts that are special."""

import fcntl
import resource
import shlex
import sys
from pathlib import Path

import psutil

from tests.jobs.lab import gated

PYTHON = f"{shlex.quote(sys.executable)} -IS"
IGNORE_TERM = "trap '' TERM; "
# Every later process of the job inherits this lock, so the kernel knows whether any is left.
TRACKED = "exec 9>alive; flock -s 9; "

_SSH = """
import os, shlex, sys
host, command = sys.argv[1:]
here = {here!r} + '; exec "$@"'
there = {there!r} + " /bin/sh -c " + shlex.quote(command)
os.execv("/bin/sh", ["sh", "-c", here, host, *shlex.split({ssh!r}), host, there])
"""


def gate(name, before=""):
    """The script of a `gated` job."""
    return gated(name, before)[2]


def until_exists(name):
    return f"until [ -e {name} ] || [ -e all.open ]; do sleep 0.02; done; "


def in_another_session(name, script):
    """Start a script as torchrun starts a worker, and go on once it has made the file NAME."""
    Path(f"{name}.sh").write_text(script + "\n")
    return f"setsid sh {name}.sh & {until_exists(name)}"


def all_have_gone(folder="."):
    """Whether no process is left of the jobs that are TRACKED."""
    with open(Path(folder, "alive")) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def special_ssh(folder, ssh, *, here=":", there=""):
    """An ssh that first runs `here`, with the host as $0, and has `there` before each command."""
    path = folder / "special-ssh"
    path.write_text(_SSH.format(ssh=ssh, here=here, there=there))
    return f"{PYTHON} {shlex.quote(str(path))}"


def supervisor(whom, runner):
    """The "runner" of a job, which is its $PPID, or the "login" process that made the runner."""
    process = psutil.Process(runner)
    process = process.parent() if whom == "login" else process
    assert "-ISc" in process.cmdline()
    return process


def fill_the_disk():
    """As a `preexec_fn`: no file can grow beyond 256 KiB."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (256 << 10, resource.RLIM_INFINITY))
