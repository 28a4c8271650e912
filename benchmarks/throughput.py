"""How fast a batch gets through jobs that do nothing, beside `submit` and other tools.

python -m benchmarks.throughput
"""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import time

from benchmarks.jobs import REMOTE, farm_with_sshd
from tests.daemons import BIN

SLOTS = 8
# Prints the seconds from submitting until the last job's output file is made, since `wait_for_jobs`
# looks only once a second. Its server and worker are started first.
HYPERQUEUE = """
import pathlib, sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

jobs, slots = map(int, sys.argv[1:])
with LocalCluster(worker_config=WorkerConfig(cores=slots)) as cluster:
    client, job = cluster.client(), Job()
    warm_up = Job()
    warm_up.program(["true"])
    client.wait_for_jobs([client.submit(warm_up)])
    began = time.time()
    for _ in range(jobs):
        job.program(["true"])
    assert client.wait_for_jobs([client.submit(job)])
made = [path.stat().st_mtime for path in pathlib.Path().glob("*.stdout")]
assert len(made) == jobs
print(max(made) - began)
"""
# Prints the most threads and connections that it had at once.
SUBMIT = """
import sys, threading, psutil, schedload
from concurrent.futures import wait

threads = connections = 0
with schedload.Client() as farm:
    jobs = [farm.submit(["true"], host=sys.argv[2], check=True) for _ in range(int(sys.argv[1]))]
    while wait(jobs[-1:], 0.1).not_done:
        threads = max(threads, threading.active_count())
        connections = max(connections, len(psutil.Process().net_connections()))
assert [job.result().returncode for job in jobs] == [0] * len(jobs)
print(threads, connections)
"""


def _timed(argv, **options):
    began = time.perf_counter()
    done = subprocess.run(argv, check=True, capture_output=True, text=True, **options)
    return time.perf_counter() - began, done.stdout


def _batch(jobs, folder, env, *options):
    shutil.rmtree(folder / "jobs.out", ignore_errors=True)
    (folder / "jobs").write_text("true\n" * jobs)
    argv = [BIN / "rschedule", "batch", "jobs", "--json", *options]
    seconds, summary = _timed(argv, cwd=folder, env=env)
    assert json.loads(summary)["ok"] == jobs, summary
    return seconds


def _hyperqueue(jobs, folder, env):
    outputs = folder / "hyperqueue"
    shutil.rmtree(outputs, ignore_errors=True)
    outputs.mkdir()
    said = _timed([sys.executable, "-c", HYPERQUEUE, str(jobs), str(SLOTS)], cwd=outputs)[1]
    return float(said.split()[-1])


def _xargs(jobs, folder, env):
    return _timed(["xargs", f"-P{SLOTS}", "-n1", "true"], input="x\n" * jobs)[0]


def _parallel(jobs, folder, env):
    argv = ["parallel", "--will-cite", f"-j{SLOTS}"]
    return _timed(argv, input="true\n" * jobs, env=env | {"PARALLEL_SHELL": "/bin/sh"})[0]


def measure(rounds=5, jobs=2000, many=20_000):
    """Jobs a second: the median of the rounds, in each of which every tool has a turn."""
    with farm_with_sshd() as (cluster, env):
        cluster.start_reporter(REMOTE, f"cpus={SLOTS}", fake=False)
        cluster.start_reporter("wide", "cpus=64", fake=False)

        def on_8_cpus(*given):
            return _batch(*given, "--host", REMOTE)

        def with_max_jobs(*given):
            return _batch(*given, "--host", "wide", "--max-jobs", str(SLOTS))

        tools = {"batch": on_8_cpus, "batch_max_jobs": with_max_jobs, "xargs": _xargs}
        if importlib.util.find_spec("hyperqueue"):
            tools["hyperqueue"] = _hyperqueue
        if shutil.which("parallel"):
            tools["parallel"] = _parallel
        on_8_cpus(SLOTS, cluster.folder, env)  # This writes the bytecode.
        samples = {name: [] for name in tools}
        for _ in range(rounds):
            for name, tool in tools.items():
                samples[name].append(jobs / tool(jobs, cluster.folder, env))
        rate_of_many = many / on_8_cpus(many, cluster.folder, env)
    rates = {name: statistics.median(some) for name, some in samples.items()}
    return {
        "jobs_a_second": {name: round(rate) for name, rate in rates.items()},
        "range": {name: [round(min(some)), round(max(some))] for name, some in samples.items()},
        "batch_over": {
            name: round(rates["batch"] / rate, 2)
            for name, rate in rates.items()
            if not name.startswith("batch")
        },
        f"jobs_a_second_at_{many}": round(rate_of_many),
        f"over_the_rate_at_{jobs}": round(rate_of_many / rates["batch"], 2),
    }


def against_submit(rounds=5, jobs=1000):
    """Both are timed from start to exit, with their logins."""
    with farm_with_sshd() as (cluster, env):
        cluster.start_reporter(REMOTE, f"cpus={SLOTS}", fake=False)
        rates, most = {"batch": [], "submit": []}, []
        for _ in range(1 + rounds):  # The first writes the bytecode.
            rates["batch"].append(jobs / _batch(jobs, cluster.folder, env, "--host", REMOTE))
            argv = [sys.executable, "-c", SUBMIT, str(jobs), REMOTE]
            seconds, said = _timed(argv, cwd=cluster.folder, env=env)
            rates["submit"].append(jobs / seconds)
            most.append(list(map(int, said.split())))
    medians = {name: statistics.median(some[1:]) for name, some in rates.items()}
    threads, connections = map(max, zip(*most, strict=True))
    return {
        "jobs_a_second": {name: round(rate) for name, rate in medians.items()},
        "submit_over_batch": round(medians["submit"] / medians["batch"], 2),
        "target": 0.5,
        "most_threads": threads,
        "most_connections": connections,
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
