"""What watching over jobs costs a host, and how soon a GPU passes from one job to the next."""

import shlex
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.jobs import REMOTE, farm_with_sshd
from tests.daemons import BIN, eventually
from tests.nvml import ON_THE_GPU, Nvml

TARGET_CPU_PERCENT = 2
TARGET_RATIO = 1.15
# It wakes ten times a second, so that its figures keep changing.
_LIGHT_JOB = f"{sys.executable} -S -c 'import time\nwhile 1: sum(range(3000)); time.sleep(0.1)'"


def _cpu_seconds(processes):
    """From schedstat, since clock ticks are too coarse for a process that is nearly idle."""
    total = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                total += int(file.read().split()[0]) / 1e9
    return total


def _megabytes(processes):
    sizes = [process.memory_full_info() for process in processes]
    return {
        "resident": round(sum(size.rss for size in sizes) / 1e6, 1),
        "with shared pages divided": round(sum(size.pss for size in sizes) / 1e6, 1),
    }


def cost_of_jobs(jobs=100, processes=1000, seconds=40):
    """A batch over ssh. Each job is a shell and its child, and sleepers make up the processes."""
    with farm_with_sshd() as (cluster, env), ExitStack() as stack:
        daemon = cluster.start_reporter(REMOTE, f"cpus={2 * jobs}", fake=False)
        client, script = cluster.client(), cluster.folder / "job"
        script.write_text(_LIGHT_JOB + "\nexit\n")
        (cluster.folder / "jobs").write_text(f"exec sh {script}\n" * jobs)
        argv = [BIN / "rschedule", "batch", cluster.folder / "jobs"]
        batch = stack.enter_context(subprocess.Popen(argv, env=env, stderr=subprocess.DEVNULL))
        stack.callback(batch.terminate)
        eventually(lambda: sum(row["used_mem"] is not None for row in client.ps()) == jobs, 120)
        for _ in range(processes - len(psutil.pids())):
            stack.callback(stack.enter_context(subprocess.Popen(["sleep", "600"])).kill)
        everything = list(psutil.process_iter(["cmdline"]))
        runners = {one.parent() for one in everything if one.info["cmdline"] == ["sh", str(script)]}
        assert len(runners) == jobs, len(runners)
        groups = {
            "reporter": [psutil.Process(daemon.pid)],
            "runners and their logins": runners | {one.parent() for one in runners},
        }
        time.sleep(5)
        before = {name: _cpu_seconds(group) for name, group in groups.items()}
        time.sleep(seconds)
        percents = {
            name: 100 * (_cpu_seconds(group) - before[name]) / seconds
            for name, group in groups.items()
        }
        return {
            name: {"cpu_percent": round(percents[name], 2), "mb": _megabytes(group)}
            for name, group in groups.items()
        } | {
            "cpu_percent": round(sum(percents.values()), 2),
            "target_cpu_percent": TARGET_CPU_PERCENT,
            "processes": len(everything),
        }


def gpu_handover(jobs=8, seconds=1.3, rounds=5):
    """Jobs that each take the one stub GPU for a while: as a batch, and in a shell loop."""
    with farm_with_sshd() as (cluster, env), pytest.MonkeyPatch.context() as patch:
        folder = cluster.folder
        (nvml := Nvml(folder / "nvml")).activate(patch)
        patch.setenv("CUDA_VISIBLE_DEVICES", "3")
        cluster.start_reporter(REMOTE, fake=False)
        client = cluster.client()
        (folder / "job.py").write_text(ON_THE_GPU)
        words = [sys.executable, folder / "job.py", folder / "nvml", 4096, "never", seconds]
        (folder / "jobs").write_text(f"{shlex.join(map(str, words))}\n" * jobs)
        commands = {
            "loop": ["sh", "jobs"],
            "batch": [BIN / "rschedule", "batch", "jobs", "--gpus", "1", "--restart"],
        }
        times = {name: [] for name in commands}
        for _ in range(rounds):
            for name, argv in commands.items():
                nvml.gpus[3].set(util=0)  # A job leaves it high, as a real device does for a while.
                time.sleep(1.5)
                eventually(lambda: "free" in [gpu["state"] for gpu in client.gpus()])
                began = time.perf_counter()
                subprocess.run(argv, env=env, cwd=folder, check=True, capture_output=True)
                times[name].append(time.perf_counter() - began)
    found = {name: round(statistics.median(some), 2) for name, some in times.items()}
    return found | {"ratio": round(found["batch"] / found["loop"], 2), "target": TARGET_RATIO}
