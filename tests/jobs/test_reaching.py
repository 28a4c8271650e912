"""Reaching a running job: `--forward`, `rschedule forward` and `shell --job`."""

import hashlib
import random
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.daemons import PATIENCE, eventually, free_port
from tests.jobs.lab import gated, let_end, started
from tests.jobs.separate import read, write
from tests.sshd import with_each_ssh

# To each connection it says the digest of all that it was sent. `flood` gets data without end.
SERVER = """
import hashlib, os, socketserver, sys
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        first = self.rfile.readline()
        while first == b"flood\\n":
            self.wfile.write(bytes(65536))
        self.wfile.write(hashlib.sha256(first + self.rfile.read()).digest())
        if first == b"quit":
            os._exit(int(os.environ["SCHEDLOAD_TRY"]) < int(sys.argv[2]))
socketserver.TCPServer.allow_reuse_address = True
socketserver.TCPServer.request_queue_size = 64
socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def server(port, tries=1):
    return "--", sys.executable, "-c", SERVER, str(port), str(tries)


def answers(port, data=b"hello"):
    try:
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read() == hashlib.sha256(data).digest()
    except OSError:
        return False


def local_port(stream):
    line = next(line for line in stream if "leads to" in line)
    return int(re.search(r"127.0.0.1:(\d+) leads to port \d+ on", line)[1])


@with_each_ssh
def test_a_forwarded_port_carries_many_connections_and_one_that_is_stuck_holds_up_none(lab):
    port = free_port()
    job = lab.spawn("run", "--forward", f"0:{port}", *server(port))
    local = local_port(job.stderr)
    assert [
        one.laddr.ip for one in psutil.Process(job.pid).net_connections() if one.status == "LISTEN"
    ] == ["127.0.0.1"]
    eventually(lambda: answers(local))
    with socket.create_connection(("127.0.0.1", local)) as unread, ThreadPoolExecutor(20) as pool:
        unread.sendall(b"flood\n")
        sizes = [0, 1, 9_000_000, *range(50_000, 67_000, 1000)]
        assert all(pool.map(lambda n: answers(local, random.Random(n).randbytes(n)), sizes))
        assert psutil.Process(job.pid).memory_info().rss < 100 * 2**20
    assert answers(local, b"quit") and job.wait(PATIENCE) == 0


def test_the_port_follows_a_retry(lab):
    port, local = free_port(), free_port()
    job = lab.spawn("run", "--retries", 1, "--forward", f"{local}:{port}", *server(port, 2))
    for _ in range(2):
        assert local_port(job.stderr) == local
        eventually(lambda: answers(local))
        assert answers(local, b"quit")
    assert job.wait(PATIENCE) == 0


def test_a_job_on_this_machine_keeps_its_own_port(here):
    job = here.spawn("run", "--forward", port := free_port(), *server(port), stdin=None)
    assert local_port(job.stderr) == port
    eventually(lambda: answers(port))
    assert answers(port, b"quit") and job.wait(PATIENCE) == 0


def test_forward_waits_for_a_job_outlasts_a_lost_login_and_ends_with_the_job(lab):
    first, port = lab.detach("--", *gated("j")), free_port()
    job = lab.detach("--after", first, *server(port))
    command = lab.spawn("forward", job, f"0:{port}", "0:1")
    assert "has not started yet" in command.stderr.readline()
    let_end("j")
    local, dead_end = local_port(command.stdout), local_port(command.stdout)
    eventually(lambda: answers(local))
    assert not answers(dead_end)
    assert any("nothing listens on port 1 " in line for line in command.stderr)
    for child in psutil.Process(command.pid).children():
        child.kill()
    eventually(lambda: answers(local))
    assert answers(local, b"quit") and command.wait(PATIENCE) == 0
    assert "has ended" in lab.run("forward", job, port, status=1).stderr


def test_a_port_that_cannot_be_used_is_refused_before_the_job_starts(one):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = one.run("shell", "--forward", port, status=125).stderr
    assert f"cannot listen on port {port} here: Address already in use" in said
    for bad in "0", "70000", "x", "80:host:80", ":80", "0.0.0.0:80", "":
        assert "--forward" in one.run("run", "--forward", bad, "--", "true", status=125).stderr
    detached = one.run("run", "--detach", "--forward", 80, "--", "true", status=125)
    assert "rschedule forward ID PORT" in detached.stderr
    assert "needs a port" in one.run("forward", "k7d2m9xq4a", status=2).stderr
    assert not one.client().history()


@with_each_ssh
def test_a_shell_beside_a_job_has_its_directory_and_gpus_and_takes_no_room(apart, lab, tmp_path):
    write({"x": "given\n"})
    line = (
        f"echo $PWD $CUDA_VISIBLE_DEVICES > {tmp_path}/its; until [ -e over ]; do sleep 0.05; done"
    )
    options = "--sync", "--fetch", "made", "--gpus", 1, "--env", "SEED=7"
    job = lab.detach(*options, "--", "sh", "-c", line)
    its = eventually(lambda: (tmp_path / "its").exists() and (tmp_path / "its").read_text())
    typed = (
        "echo $(pwd) $CUDA_VISIBLE_DEVICES; echo $SEED $MORE $SCHEDLOAD_JOB_ID; cp x made; exit 9"
    )
    done = lab.run("shell", "--job", job, "--env", "MORE=8", input=typed, status=9)
    assert its.endswith(" 0\n") and done.stdout.endswith(f"{its}7 8 {job}\n")
    assert lab.states() == ["running"] and len(lab.client.holds()) == 1
    lab.run("shell", "--job", job, input="touch over", status=None)
    lab.run("wait", job)
    assert read()["made"] == "given\n" and len(lab.client.history()) == 1


def test_such_a_shell_ends_with_the_job_and_leaves_nothing_on_its_gpus(lab):
    job = lab.detach("--gpus", 1, "--", *gated("j"))
    started("j")
    shell = lab.cluster.spawn("shell", "--job", job, stdin=-1)
    shell.stdin.write("trap '' TERM; setsid sleep 600 & echo $!\nsleep 600\n")
    shell.stdin.flush()
    left = psutil.Process(int(shell.stdout.readline()))
    let_end("j")
    lab.run("wait", job)
    assert not left.is_running()
    assert shell.wait(PATIENCE) and "the job has ended" in shell.stderr.read()
    assert "has ended" in lab.run("shell", "--job", job, status=125).stderr


def test_only_a_running_job_can_be_joined(lab):
    batch = lab.detach("--array", "1", "--", *gated("j"))
    waiter = lab.detach("--after", batch, "--", "true")
    started("j")
    for words, why in (
        ([batch], "is a batch"),
        ([waiter], "is not running"),
        (["k7d2m9xq4a"], "no job"),
        ([f"{batch}.1", "--gpus", 1], "--gpus cannot go with --job"),
    ):
        assert why in lab.run("shell", "--job", *words, status=125).stderr
    assert lab.run("shell", "--job", f"{batch}.1", input="echo $SCHEDLOAD_INDEX").stdout == "1\n"


def test_anothers_job_cannot_be_reached_or_fetched(lab):
    job = lab.detach("--", *gated("j"))
    started("j")
    other = {"USER": "other", "LOGNAME": "other"}
    assert "only your own" in lab.run("shell", "--job", job, env=other, status=125).stderr
    lab.run("forward", job, 80, env=other, status=5)
    let_end("j")
    lab.run("wait", job)
    lab.run("fetch", job, env=other, status=5)
