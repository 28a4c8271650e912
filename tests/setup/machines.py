"""Machines with a real systemd: containers over this machine's files, which they cannot change.

Each is given a network namespace of the test's own.
"""

import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil

from tests.daemons import PATIENCE, eventually

# The daemons' units hide home directories, where the tests' own Python may be.
PYTHON = f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}"
PATH = "/opt/schedload/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def lend_dependencies(prefix, startup=""):
    """Make a virtual environment that sees the tests' packages, but not their schedload.

    Its Python begins by running the import statement `startup`.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    (own,) = Path(prefix).glob("lib/*/site-packages")
    (own / "lent.pth").write_text(sysconfig.get_path("purelib") + f"\n{startup}\n")


def _own_groups():
    """This process's control group in each hierarchy that systemd uses."""
    mounts = psutil.disk_partitions(all=True)
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for mount in mounts:
            is_named = controllers == "name=systemd" and controllers in mount.opts
            if is_named or (not controllers and mount.fstype == "cgroup2"):
                yield Path(mount.mountpoint + group)


def why_not():
    if os.geteuid():
        return "needs root"
    if subprocess.run(["unshare", "--mount", "--net", "true"], capture_output=True).returncode:
        return "needs the right to make namespaces"
    if not all(os.access(group, os.W_OK) for group in _own_groups()):
        return "needs the right to make control groups"
    return None


class Machine:
    def __init__(self, name, folder, network, lasting=()):
        """`lasting` has pairs of a folder here and its path there, which outlast the machine."""
        self._groups = [group / f"schedload-{os.getpid()}-{name}" for group in _own_groups()]
        for group in self._groups:
            group.mkdir()
        (root := folder / name).mkdir(exist_ok=True)
        script = "".join(f"echo $$ > {group}/cgroup.procs && " for group in self._groups)
        nspawn = ["systemd-nspawn", "--quiet", "--register=no", "--keep-unit", "--link-journal=no"]
        nspawn += [
            "--directory",
            root,
            "--volatile=overlay",
            f"--machine={root.name}-{os.getpid()}",
        ]
        nspawn += [f"--network-namespace-path={network}"]
        nspawn += [f"--bind={folder}/shared:/mnt/shared"]
        nspawn += [f"--bind-ro={sysconfig.get_path('purelib')}:/mnt/packages"]
        nspawn += [f"--bind={ours}:{theirs}" for ours, theirs in lasting]
        # That target starts none of this machine's own services or timers.
        nspawn += ["--boot", "--", "systemd.unit=sysinit.target"]
        script += 'mount --bind / "$0" && exec "$@"'
        with open(folder / f"{name}.log", "wb") as log:
            self._process = subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", script, root, *nspawn],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._name, self._log = name, Path(log.name)

    def await_boot(self):
        def systemd():
            assert self._process.poll() is None, self._log.read_text()
            children = psutil.Process(self._process.pid).children()
            try:
                return [child.pid for child in children if child.name() == "systemd"]
            except psutil.NoSuchProcess:  # One of the short commands that come before it.
                return []

        (self._pid,) = eventually(systemd)
        eventually(lambda: not self.run("systemctl is-active sysinit.target", None).returncode)
        self.run(f"hostname {self._name}")

    def run(self, command, status=0):
        enter = ["nsenter", "--all", "--target", str(self._pid), "sh", "-c", command]
        done = subprocess.run(
            enter, env={"PATH": PATH}, capture_output=True, text=True, timeout=4 * PATIENCE
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def close(self):
        if hasattr(self, "_pid"):
            os.kill(self._pid, signal.SIGKILL)  # The kernel then ends all in its namespace.
        else:
            self._process.terminate()
        self._process.wait(PATIENCE)
        for group in self._groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
