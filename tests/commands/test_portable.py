"""Picking and listing use nothing that only Unix has."""

import subprocess
import sys

from tests.identity.callers import ELSEWHERE

WITHOUT_UNIX = """
import os, select, signal, socket, sys

for name in "fcntl grp posix pty pwd readline resource syslog termios tty".split():
    sys.modules[name] = None
missing = {
    os: "fork register_at_fork getuid geteuid uname sysconf environb setsid getloadavg",
    select: "poll epoll",
    signal: "SIGHUP SIGKILL SIGQUIT SIGUSR1 SIGWINCH SIGPIPE pthread_sigmask",
    socket: "AF_UNIX",
}
for module, names in missing.items():
    for name in names.split():
        delattr(module, name)
os.environ.pop("LOGNAME", None), os.environ.pop("USER", None)
os.environ["USERNAME"] = "laptop"

import schedload
from schedload._cli.main import rschedule

with schedload.Client() as farm, farm.hold(match=lambda host: host.cpus) as hold:
    assert [row["user"] for row in farm.holds()] == ["laptop"]
    assert farm.best(match="cpus > 1", sticky=5) == farm.hosts()[0].hostname == hold.hostname
for command in sys.argv[1:]:
    assert rschedule(command.split()) == 0, command
"""
COMMANDS = """best, best_or_none --address, hold, explain --similar, hosts, hosts --json, hostnames,
    jobs, capacity, idle_host_names, classes, top, loads, holds, gpus, counters, status, shares,
    health, usage, reservations, ps, history, --help"""


def test_with_its_modules_and_functions_taken_away(secure):
    secure.cluster.start_reporter("a", "cpus=8")
    argv = [sys.executable, "-c", WITHOUT_UNIX, *COMMANDS.split(",")]
    own = ELSEWHERE | {"SCHEDLOAD_TOKEN": secure.slcreds("add", "laptop")}
    done = subprocess.run(
        argv, env=secure.cluster.environment(**own), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
