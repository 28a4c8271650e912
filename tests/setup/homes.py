"""Hosts for `slsetup ssh` that need no sshd: each is a host name, a home and a crontab.

All run in namespaces of their own, where this machine's network, systemd, crontabs and processes
cannot be seen. Lingering is refused.
"""

import json
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests import ssh_stand_in
from tests.daemons import BIN, PATIENCE

_INIT = """
import fcntl, os, signal, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # It is up.
socket.sethostname("laptop")
os.makedirs(sockets := "/tmp/schedload-0", 0o700, exist_ok=True)
for folder in filter(os.path.isdir, ("/run", "/var/spool", sockets)):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=700", "none", folder], check=True)
subprocess.run(["mount", "--bind", sys.argv[1], "/etc/hosts"], check=True)
with open("/proc/self/comm", "w") as name:
    name.write("cron")
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("up", flush=True)
signal.pause()
"""
# A host's folder has its `name`, its `home`, its own programs in `bin`, and perhaps a `first`
# script, which may change the namespaces of that login.
_SSH = """#!/bin/sh
[ "$INSIDE" ] || INSIDE=1 exec unshare --uts --mount "$0" "$@"
host={folder}/hosts/${{1#*@}}
echo "$1" >> {folder}/logins
[ -d "$host" ] || {{ echo "ssh: Could not resolve hostname $1" >&2; exit 255; }}
hostname "$(cat "$host/name")"
[ ! -e "$host/first" ] || . "$host/first"
exec {stand_in} "$(readlink "$host/home")" "$1" "echo Welcome; PATH=$host/bin:\\$PATH;" "$2"
"""
_CRONTAB = """#!/bin/sh
file=${0%/*}/../crontab
case $1 in
  -l) [ -e "$file" ] || { echo "no crontab for you" >&2; exit 1; }; cat "$file";;
  -r) rm "$file";;
  -) cat > "$file";;
esac
"""


def script(path, text):
    path.write_text(text if text.startswith("#!") else f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


class Homes:
    """Close it. Commands run on `laptop`, which is no host."""

    def __init__(self, folder):
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        if os.geteuid() or subprocess.run([*unshare, "true"], capture_output=True).returncode:
            pytest.skip("needs the right to make namespaces")
        self.folder, self.laptop = folder, folder / "laptop"
        self.config = self.laptop / ".config/schedload"
        self.config.mkdir(parents=True)
        (folder / "names").write_text("127.0.0.1 localhost\n")
        stand_in = shlex.join([sys.executable, "-IS", ssh_stand_in.__file__])
        script(folder / "ssh-to-homes", _SSH.format(folder=folder, stand_in=stand_in))
        argv = [*unshare, sys.executable, "-c", _INIT, folder / "names"]
        self._process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert self._process.stdout.readline() == b"up\n"
        (self._init,) = psutil.Process(self._process.pid).children()

    def add(self, destination, *, home="shared home", name=None, first=None, **programs):
        """Return its home."""
        (host := self.folder / "hosts" / destination).joinpath("bin").mkdir(parents=True)
        (host / "name").write_text(name or destination)
        (self.folder / home).mkdir(exist_ok=True)
        (host / "home").symlink_to(self.folder / home)
        if first:
            (host / "first").write_text(first)
        refused = dict.fromkeys(("loginctl", "systemctl", "busctl"), "exit 1")
        for program, text in (refused | {"crontab": _CRONTAB} | programs).items():
            script(host / "bin" / program, text)
        with open(self.folder / "names", "a") as names:
            names.write(f"127.0.0.1 {destination} {name or ''}\n")
        return self.folder / home

    def crontab(self, destination):
        return self.folder / "hosts" / destination / "crontab"

    def spawn(self, *argv, **variables):
        enter = ["nsenter", "--all", "--target", str(self._init.pid), f"--wd={self.laptop}"]
        environment = {"HOME": str(self.laptop), "PATH": f"{BIN}:/usr/bin:/bin"}
        environment |= {"SCHEDLOAD_SSH": str(self.folder / "ssh-to-homes")} | variables
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [*enter, *map(str, argv)], env=environment, text=True, start_new_session=True, **pipes
        )

    def run(self, *argv, status=0, **variables):
        """Return all that it printed."""
        process = self.spawn(*argv, **variables)
        said = "".join(process.communicate(timeout=6 * PATIENCE))
        assert "Traceback" not in said and status in (None, process.returncode), said
        return said

    def set_up(self, *words, **options):
        return self.run("slsetup", "ssh", *words, **options)

    def json(self, *words):
        return json.loads(self.run("rschedule", "--json", *words))

    def processes(self, mark=".local/share/schedload/releases"):
        found = []
        for process in self._init.children(recursive=True):
            try:
                found += [process] * (mark in " ".join(process.cmdline()))
            except psutil.NoSuchProcess:
                continue
        return found

    def close(self):
        self._init.send_signal(signal.SIGKILL)  # The kernel then ends all in its namespace.
        self._process.communicate(timeout=PATIENCE)
