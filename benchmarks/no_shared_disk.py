"""What `--sync`, `--fetch` and `--forward` cost, beside rsync and `ssh -L` over the same sshd."""

import os
import random
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

from benchmarks.jobs import REMOTE, farm_with_sshd, median_ms
from tests.daemons import BIN, eventually, free_port

ROUNDS = 7
# It answers each line that it is sent with that many bytes.
SERVER = """
import socketserver, sys
class Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    def handle(self):
        for line in self.rfile:
            self.wfile.write(bytes(int(line)))
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


@contextmanager
def _farm():
    with farm_with_sshd() as (cluster, env), mock.patch.dict(os.environ, env):
        cluster.start_reporter(REMOTE, "cpus=64", fake=False)
        yield cluster, env["SCHEDLOAD_SSH"]


def _call(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)


def _tree(top, count):
    chance = random.Random(count)
    for number in range(count):
        (path := top / f"package{number // 100}/module_{number}.py").parent.mkdir(exist_ok=True)
        path.write_text(chance.randbytes(chance.randrange(100, 4000)).hex())
    _call("git", "init", "--quiet", cwd=top)
    _call("git", "add", "--all", cwd=top)
    return path


def _sync(count):
    with _farm() as (cluster, ssh):
        (top := cluster.folder / "project").mkdir()
        edited, sent = _tree(top, count), cluster.folder / "sent"
        (counting := cluster.folder / "counting-ssh").write_text(
            f'#!/bin/bash\nexec {ssh} "$@" < <(tee -a {sent})\n'
        )
        counting.chmod(0o755)

        def after_an_edit(*argv):
            edited.write_text(edited.read_text() + "# more\n")
            _call(*argv, cwd=top)

        def calls(ssh):
            job = BIN / "rschedule", "run", "--ssh", ssh
            bare = "rsync", "-a", "--exclude=.git", "-e", ssh, "./", f"far:{cluster.folder}/bare"
            return {
                "rsync": lambda: after_an_edit(*bare),
                "run_sync": lambda: after_an_edit(*job, "--sync", "--", "true"),
                "run": lambda: _call(*job, "--", "true", cwd=top),
            }

        found = {"first_ms": {}, "bytes": {}}
        for name, call in calls(ssh).items():
            began = time.perf_counter()
            call()
            found["first_ms"][name] = round(1000 * (time.perf_counter() - began))
        found["ms"] = median_ms(calls(ssh), ROUNDS)
        for name, call in calls(str(counting)).items():
            call()  # The other has edited the file too.
            sent.write_bytes(b"")
            call()
            found["bytes"][name] = sent.stat().st_size
        return found


def _fetch(count, size):
    with _farm() as (cluster, ssh):
        (top := cluster.folder / "project").mkdir()
        line = f"mkdir out; head -c {count * size} /dev/urandom | split -a 4 -b {size} - out/; pwd"
        copy = cluster.run("run", "--sync", "--", "sh", "-c", line, cwd=top).stdout.strip()
        job = cluster.client().history()[0]["id"]

        def afresh(*argv):
            shutil.rmtree(top / "out", ignore_errors=True)
            _call(*argv, cwd=top)

        return median_ms(
            {
                "rsync": lambda: afresh("rsync", "-a", "-e", ssh, f"far:{copy}/out", "."),
                "fetch": lambda: afresh(BIN / "rschedule", "fetch", job),
            },
            ROUNDS,
        )


def _forward():
    def ask(connection, size, times):
        for _ in range(times):
            connection.sendall(b"%d\n" % size)
            left = size
            while left:
                left -= len(connection.recv(1 << 20))

    def connected(port):
        try:
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(b"1\n")
            return connection.recv(1) and connection
        except OSError:
            return None

    with _farm() as (cluster, ssh):
        port, ports = free_port(), {"ssh_L": free_port(), "forward": free_port()}
        job = sys.executable, "-c", SERVER, port
        cluster.spawn("run", "--forward", f"{ports['forward']}:{port}", "--", *job, stdin=None)
        tunnel = [*shlex.split(ssh), "-N", "-L", f"{ports['ssh_L']}:127.0.0.1:{port}", "far"]
        cluster.start_daemon(tunnel)
        open_ones = {
            name: eventually(lambda one=one: connected(one)) for name, one in ports.items()
        }
        return {
            what: median_ms(
                {name: lambda one=one, how=how: ask(one, *how) for name, one in open_ones.items()},
                ROUNDS,
            )
            for what, how in (("ms_for_1000_round_trips", (1, 1000)), ("ms_for_100MB", (10**7, 10)))
        }


def measure():
    return {
        "sync_100_files": _sync(100),
        "sync_10000_files": _sync(10_000),
        "fetch_ms_2000_small_files": _fetch(2000, 2000),
        "fetch_ms_200MB": _fetch(1, 200_000_000),
        "forward": _forward(),
    }
