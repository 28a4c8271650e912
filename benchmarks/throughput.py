"""How fast `batch` and `submit` get through jobs that do nothing, beside other tools.

python -m benchmarks.throughput
"""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.jobs import REMOTE, farm_with_sshd
from tests.daemons import BIN, eventually
from tests.spools import process_of

SLOTS = 8
TARGETS = {"batch_over_hyperqueue": 1.5, "submit_over_batch": 0.8}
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
    warm_up.program(["/bin/true"])
    client.wait_for_jobs([client.submit(warm_up)])
    began = time.time()
    for number in range(jobs):
        job.program(["/bin/true", str(number)])
    assert client.wait_for_jobs([client.submit(job)])
made = [path.stat().st_mtime for path in pathlib.Path().glob("*.stdout")]
assert len(made) == jobs
print(max(made) - began)
"""
SUBMIT = """
import sys, schedload

count, host = int(sys.argv[1]), sys.argv[2]
with schedload.Client() as farm:
    jobs = [farm.submit(["/bin/true", str(number)], host=host) for number in range(count)]
assert [job.result().returncode for job in jobs] == [0] * count
"""
# Another user. One waits for a seat that is taken. The other takes a slot for 10 ms, again and
# again, and prints a line each time.
OTHERS = {
    "another_waits": """
import schedload
schedload.Client().hold(use="seat", wait=True)
""",
    "another_competes": """
import sys, time, schedload
farm = schedload.Client()
while True:
    with farm.hold(host=sys.argv[1], cpus=1, wait=True):
        print(flush=True)
        time.sleep(0.01)
""",
}


def _lines(jobs):
    return "".join(f"/bin/true {number}\n" for number in range(jobs))


def _sockets_of(pid):
    """Less the pair that wakes its thread. psutil's way to count them would slow the jobs."""
    with suppress(OSError):
        links = (str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir())
        return sum(link.startswith("socket:") for link in links) - 2
    return 0


def _watched(argv, folder, env):
    """A submitter's seconds from start to exit, and its most threads and connections at once."""
    threads = connections = 0
    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, **pipes) as child:
        process = psutil.Process(child.pid)
        while child.returncode is None:
            with suppress(psutil.NoSuchProcess):
                threads = max(threads, process.num_threads())
                connections = max(connections, _sockets_of(child.pid))
            with suppress(subprocess.TimeoutExpired):
                said = child.communicate(timeout=0.1)[0]
    seconds = time.perf_counter() - began
    assert child.returncode == 0, said
    return {"seconds": seconds, "most_threads": threads, "most_connections": connections}


def _batch(folder, env, jobs):
    shutil.rmtree(folder / "jobs.out", ignore_errors=True)
    (folder / "jobs").write_text(_lines(jobs))
    return _watched([BIN / "rschedule", "batch", "jobs", "--host", REMOTE], folder, env)


def _detached(folder, env, jobs):
    """From the command until `wait` returns. The spool's process has to start, and to log in."""
    shutil.rmtree(folder / "jobs.out", ignore_errors=True)
    (folder / "jobs").write_text(_lines(jobs))
    script = f'rschedule wait "$(rschedule batch jobs --detach --host {REMOTE})"'
    sample = {"seconds": _watched(["sh", "-c", script], folder, env)["seconds"]}
    eventually(lambda: not any(map(process_of, folder.glob("*/schedload/spool/*"))))
    return sample


def _submit(folder, env, jobs):
    return _watched([sys.executable, "-c", SUBMIT, str(jobs), REMOTE], folder, env)


def _hyperqueue(folder, jobs):
    outputs = folder / "hyperqueue"
    shutil.rmtree(outputs, ignore_errors=True)
    outputs.mkdir()
    argv = [sys.executable, "-c", HYPERQUEUE, str(jobs), str(SLOTS)]
    done = subprocess.run(argv, cwd=outputs, check=True, capture_output=True)
    return {"seconds": float(done.stdout.split()[-1])}


def _from_stdin(argv, env, jobs):
    began = time.perf_counter()
    subprocess.run(argv, input=_lines(jobs), env=env, check=True, capture_output=True, text=True)
    return {"seconds": time.perf_counter() - began}


def _peers(folder, env):
    peers = {"xargs": partial(_from_stdin, ["xargs", f"-P{SLOTS}", "-n2", "/bin/true"], env)}
    if importlib.util.find_spec("hyperqueue"):
        peers["hyperqueue"] = partial(_hyperqueue, folder)
    if shutil.which("parallel"):
        argv = ["parallel", "--will-cite", f"-j{SLOTS}"]
        peers["parallel"] = partial(_from_stdin, argv, env | {"PARALLEL_SHELL": "/bin/sh"})
    return peers


@contextmanager
def _another_user(cluster, env, case):
    argv = [sys.executable, "-c", OTHERS[case], REMOTE]
    other = cluster.start_daemon(argv, env=env | {"LOGNAME": "other"})
    with cluster.client() as client:
        eventually(lambda: any(hold["user"] == "other" for hold in client.holds()))
        yield other
        other.kill()
        eventually(lambda: all(hold["user"] != "other" for hold in client.holds()))


def _beside(cluster, env, case, tool, jobs):
    with _another_user(cluster, env, case) as other:
        before = len(other.log)
        sample = tool(jobs)
        return sample | {"most_grants_to_the_other": len(other.log) - before}


def _summary(samples, jobs):
    rates = [jobs / sample["seconds"] for sample in samples]
    peaks = {key: max(sample[key] for sample in samples) for key in samples[0] if key != "seconds"}
    spread = [round(min(rates)), round(max(rates))]
    return {"jobs_a_second": round(statistics.median(rates)), "range": spread} | peaks


def measure(rounds=5, jobs=2000, many=20_000):
    """The median of the rounds, in each of which every tool has a turn in every case."""
    with farm_with_sshd() as (cluster, env):
        cluster.chooser.reload("counters: {seat: 1}")
        cluster.start_reporter(REMOTE, f"cpus={SLOTS}", fake=False)
        cluster.client().hold(use="seat", hold_load=0)
        ours = {"batch": _batch, "submit": _submit}
        ours = {name: partial(tool, cluster.folder, env) for name, tool in ours.items()}
        for tool in ours.values():
            tool(SLOTS)  # This writes the bytecode.
        peers = _peers(cluster.folder, env)
        turns = {("peers", name): tool for name, tool in peers.items()}
        for name, tool in ours.items():
            turns["alone", name] = tool
            turns |= {(case, name): partial(_beside, cluster, env, case, tool) for case in OTHERS}
        turns["alone", "detached"] = partial(_detached, cluster.folder, env)
        samples = {key: [] for key in turns}
        for _ in range(rounds):
            for key, tool in turns.items():
                samples[key].append(tool(jobs))
        rate_of_many = many / ours["batch"](many)["seconds"]
    found, rates = {}, {}
    for (case, name), some in samples.items():
        found.setdefault(case, {})[name] = _summary(some, jobs)
        rates[case, name] = found[case][name]["jobs_a_second"]
    for case in ("alone", *OTHERS):
        batch = rates[case, "batch"]
        found[case] |= {f"batch_over_{one}": round(batch / rates["peers", one], 2) for one in peers}
        found[case]["submit_over_batch"] = round(rates[case, "submit"] / batch, 2)
    for one in peers:
        ratio = rates["alone", "detached"] / rates["peers", one]
        found["alone"][f"detached_over_{one}"] = round(ratio, 2)
    return found | {
        "targets": TARGETS,
        f"batch_of_{many}_over_{jobs}": round(rate_of_many / rates["alone", "batch"], 2),
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
