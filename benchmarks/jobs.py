"""What launching a job costs: beside a new ssh login, in a batch, and beside a one-node Slurm.

python -m benchmarks.jobs
"""

import getpass
import json
import os
import re
import shlex
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from tests.daemons import BIN, PATIENCE, Cluster, eventually, free_port
from tests.sshd import Sshd, runtime_directory

TARGET_RATIOS = {"run": 0.7, "Client.run": 0.15, "Hold.run": 0.15}
TARGET_BUSY_PERCENT = 85
WARM_UP_ROUNDS = 2
REMOTE = "far"
SLURM_PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "sinfo")


@contextmanager
def farm_with_sshd():
    """A chooser and a stock sshd, and the environment in which commands find them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="schedload-")))
        stack.enter_context(runtime_directory())
        sshd = stack.enter_context(closing(Sshd(folder)))
        # The tests choose a key exchange that is cheaper than OpenSSH's default.
        sshd.config.write_text(re.sub(r" *KexAlgorithms .*\n", "", sshd.config.read_text()))
        cluster = stack.enter_context(closing(Cluster(folder)))
        cluster.start_chooser()
        env = cluster.environment(SCHEDLOAD_SSH=sshd.command, SCHEDLOAD_CONFIG=str(folder))
        env["XDG_STATE_HOME"] = str(folder / "user-state")
        # An installed package has its bytecode; a checkout might compile itself on every run.
        env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        yield cluster, env


def _start_reporter(cluster, hostname):
    # So many CPUs that no run waits for the load of the one before to fade.
    cluster.start_reporter(hostname, "cpus=64", fake=False)


def _run_true(hostname):
    return [BIN / "rschedule", "run", "--host", hostname, "--", "true"]


def _command(argv, env):
    # With a timeout, subprocess would poll for the end and blur it.
    return partial(subprocess.run, argv, env=env, stdin=subprocess.DEVNULL, check=True)


def median_ms(calls, rounds):
    """Time the calls in turn, so that the machine's moods touch them alike."""
    samples = {name: [] for name in calls}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            samples[name].append(1000 * (time.perf_counter() - began))
    return {
        name: round(statistics.median(times[WARM_UP_ROUNDS:]), 1) for name, times in samples.items()
    }


def run_overhead(rounds=41):
    """Repeated jobs that do nothing, with no ssh settings for sharing, beside a new login."""
    with farm_with_sshd() as (cluster, env):
        _start_reporter(cluster, REMOTE)
        client, ssh = cluster.client(), env["SCHEDLOAD_SSH"]
        keywords = {"ssh": ssh, "stdin": subprocess.DEVNULL, "check": True}
        with client.hold(host=REMOTE) as hold:
            calls = {
                "ssh": _command([*shlex.split(ssh), REMOTE, "true"], env),
                "run": _command(_run_true(REMOTE), env),
                "Client.run": partial(client.run, ["true"], host=REMOTE, **keywords),
                "Hold.run": partial(hold.run, ["true"], **keywords),
            }
            medians = median_ms(calls, rounds)
    return {"new_ssh_ms": medians["ssh"]} | {
        name: {
            "ms": medians[name],
            "ratio": round(medians[name] / medians["ssh"], 2),
            "target_ratio": target,
        }
        for name, target in TARGET_RATIOS.items()
    }


def batch_utilisation(jobs=200, slots=8, *, over_ssh=True):
    """The share of the slots' time that goes to one-second sleeps, from start to exit."""
    with farm_with_sshd() as (cluster, env):
        # A real reporter would count each login on this one small machine as the host's load.
        host = cluster.add_host(REMOTE if over_ssh else socket.gethostname(), slots)
        job_file = cluster.folder / "sleeps"
        job_file.write_text("sleep 1\n" * jobs)
        began = time.perf_counter()
        argv = [BIN / "rschedule", "batch", "--json", job_file]
        with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE) as batch:
            while True:
                try:
                    summary = json.loads(batch.communicate(timeout=10)[0])
                    break
                except subprocess.TimeoutExpired:
                    host.send({"op": "report", "dynamic": {}})
        seconds = time.perf_counter() - began
    assert summary["ok"] == jobs, summary
    return {
        "seconds": round(seconds, 2),
        "busy_percent": round(100 * jobs / slots / seconds, 1),
        "target_busy_percent": TARGET_BUSY_PERCENT,
    }


def _slurm_config(folder):
    user, host = getpass.getuser(), socket.gethostname().partition(".")[0]
    return f"""\
ClusterName=benchmark
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
NodeName={host} NodeAddr=127.0.0.1 CPUs={os.cpu_count()}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def _start_slurm(cluster, programs, env):
    folder = cluster.folder / "slurm"
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    (folder / "slurm.conf").write_text(_slurm_config(folder))
    env["SLURM_CONF"] = str(folder / "slurm.conf")
    # munged insists that everyone can reach its socket.
    cluster.folder.chmod(0o755)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    cluster.start_daemon([programs["munged"], "-F", f"--socket={folder}/munge.socket", *files])
    eventually((folder / "munge.socket").exists)
    daemons = [
        cluster.start_daemon([programs[name], "-D"], env=env) for name in ("slurmctld", "slurmd")
    ]

    def is_idle():
        for daemon in daemons:
            assert daemon.process.poll() is None, daemon.log[-300:]
        sinfo = [programs["sinfo"], "--noheader", "--format=%T"]
        return subprocess.run(sinfo, env=env, capture_output=True).stdout.strip() == b"idle"

    eventually(is_idle)
    srun = [programs["srun"], "true"]
    subprocess.run(srun, env=env, stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE)


def against_slurm(rounds=21):
    path = f"{os.environ['PATH']}:/usr/sbin"
    programs = {name: shutil.which(name, path=path) for name in SLURM_PROGRAMS}
    if not all(programs.values()):
        return {"skipped": "needs the packages slurmctld, slurmd, slurm-client and munge"}
    with farm_with_sshd() as (cluster, env):
        try:
            _start_slurm(cluster, programs, env)
        except (AssertionError, subprocess.SubprocessError) as error:
            return {"skipped": f"Slurm cannot run here: {error}"}
        for hostname in (REMOTE, socket.gethostname()):
            _start_reporter(cluster, hostname)
        commands = {
            "srun_ms": [programs["srun"], "true"],
            "run_direct_ms": _run_true(socket.gethostname()),
            "run_over_ssh_ms": _run_true(REMOTE),
        }
        version = subprocess.check_output([programs["srun"], "--version"], env=env, text=True)
        calls = {name: _command(argv, env) for name, argv in commands.items()}
        return median_ms(calls, rounds) | {"slurm": version.strip()}


if __name__ == "__main__":
    for measure in (run_overhead, batch_utilisation, against_slurm):
        print(json.dumps({measure.__name__: measure()}), flush=True)
