"""Real jobs, submitted in every way there is, that record when they use a licence and a GPU.

The kernel is the judge. A job locks a file for each unit, and its processes inherit the lock, so
the unit is in use until the last of them has gone. Daemons go on until they are ended.
"""

import os
import random
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from tests.daemons import BIN, eventually
from tests.jobs.scripts import all_have_gone

SEATS = 2
GRACE = 0.3

# Its arguments: whether it uses a seat, its seconds, and how it behaves.
JOB = """
exec 6>alive 7>seat1 8>seat2 9>"gpu-$SCHEDLOAD_HOST-$CUDA_VISIBLE_DEVICES"
flock -s 6
[ "$1" != seat ] || flock -n 7 || flock -n 8 || echo "clash $SCHEDLOAD_JOB_ID seat" >> uses.log
[ -z "$CUDA_VISIBLE_DEVICES" ] || flock -n 9 || echo "clash $SCHEDLOAD_JOB_ID gpu" >> uses.log
echo "start $SCHEDLOAD_JOB_ID $PPID $(cut -d ' ' -f 22 /proc/$PPID/stat)" >> uses.log
daemon='until [ -e stop ]; do sleep 0.2; done'
forks='sleep 0.05; [ -e stop ] || setsid sh -c "$0" "$0" &'
case $3 in
  stubborn) trap '' TERM; sleep $2 ;;
  background) sleep $2 & ;;
  regrouped) timeout 1h sleep $2; : ;;
  worker) setsid sh -c "trap '' TERM; sleep $2" & wait ;;
  daemon) (setsid sh -c "$daemon" &); sleep $2 ;;
  stubborn-daemon) trap '' TERM; (setsid sh -c "$daemon" &); sleep $2 ;;
  forking) trap '' TERM; sh -c "$forks" "$forks"; sleep $2 ;;
  *) sleep $2 ;;
esac
"""
_LIBRARY = {
    "hold": f"""
import sys, schedload
with schedload.Client() as farm, farm.hold(use="vcs", match="not fake", wait=60) as hold:
    hold.run(sys.argv[1:], grace={GRACE})
    hold.run(sys.argv[1:], grace={GRACE})
""",
    "submit": f"""
import sys, schedload
with schedload.Client() as farm:
    for gpus in (0, 1, 0):
        farm.submit(sys.argv[1:], use="vcs", gpus=gpus, grace={GRACE})
""",
}
_STYLES = "plain stubborn background regrouped worker daemon stubborn-daemon forking"
_SUBMITTERS = 4


def _born(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[19]


def _is_supervisor(process):
    return "-ISc" in process.cmdline()


def _partners(process, whom):
    """A runner's login process, or a login process's runners."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for other in filter(None, [process.parent()] if whom == "runner" else process.children()):
            with suppress(psutil.NoSuchProcess):
                found += [other] if _is_supervisor(other) else []
    return found


class Workload:
    def __init__(self, cluster, ssh, seed, dhosts):
        """Its submitters take turns to use each of `dhosts`."""
        self._folder = cluster.folder / "work"
        self._folder.mkdir()
        (self._folder / "job.sh").write_text(JOB)
        self.log = self._folder / "uses.log"
        self.log.touch()
        Path(self._folder, "alive").touch()
        self._environments = environments = cycle(
            cluster.environment(SCHEDLOAD_SSH=ssh, SLCHOOSED_HOST=one) for one in dhosts
        )
        self._messages = open(cluster.folder / "clients.log", "ab")  # noqa: SIM115
        self._clients = set()
        self._spared, self._logins = set(), set()
        self._done = threading.Event()
        self._threads = [
            threading.Thread(
                target=self._submit, args=[random.Random(f"{seed} {number}"), next(environments)]
            )
            for number in range(_SUBMITTERS)
        ]
        for thread in self._threads:
            thread.start()

    def _call(self, environment, *argv):
        client = subprocess.Popen(
            argv,
            cwd=self._folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._messages,
            text=True,
        )
        self._clients.add(client)
        output = client.communicate()[0]
        self._clients.remove(client)
        return output.strip()

    def _submit(self, chance, environment):
        def job(seat):
            seconds = chance.choices(["0.1", "0.5", "1.5", "7"], [8, 6, 3, 1])[0]
            return ["sh", "job.sh", seat, seconds, chance.choice(_STYLES.split())]

        rschedule, call = BIN / "rschedule", partial(self._call, environment)
        while not self._done.wait(0.05):
            way = chance.choice(["run", "run", "detach", "batch", *_LIBRARY])
            seat, options = chance.choice(
                [
                    ("seat", ["--use", "vcs"]),
                    ("no", ["--gpus", "1"]),
                    ("seat", ["--use=vcs", "--gpus=1"]),
                ]
            )
            options.append(f"--grace={GRACE}")
            if way == "run":
                call(rschedule, "run", *options, "--", *job(seat))
            elif way == "detach":
                detached = ["--detach", "--log", "detached.log"]
                if name := call(rschedule, "run", *detached, *options, "--", *job(seat)):
                    call(rschedule, "wait", name)
            elif way == "batch":
                path = self._folder / f"jobs-{os.urandom(6).hex()}"
                path.write_text("".join(f"exec {' '.join(job(seat))}\n" for _ in range(3)))
                call(rschedule, "batch", path, "--retries", "1", *options)
            else:
                call(sys.executable, "-c", _LIBRARY[way], *job("seat"))

    def detach(self, seconds):
        """Start a job on a seat and the GPU, of which only one chooser knows."""
        words = ["--detach", "--log=detached.log", "--use=vcs", "--gpus=1", "--wait=2m", "--"]
        job = ["sh", "job.sh", "seat", str(seconds), "plain"]
        assert self._call(next(self._environments), BIN / "rschedule", "run", *words, *job)

    def _lines(self, kind):
        lines = map(str.split, self.log.read_text().splitlines())
        return [words[1:] for words in lines if words[0] == kind]

    def _runners(self, starts):
        for _, pid, *born in starts:
            with suppress(psutil.NoSuchProcess, OSError):
                process = psutil.Process(int(pid))
                # A job whose runner was already dead has recorded some other parent.
                if [_born(pid)] == born and _is_supervisor(process):
                    yield process

    def processes(self, whom):
        """The live clients, their ssh processes, or the latest jobs' runners or login processes."""
        if whom in ("runner", "login"):
            runners = set(self._runners(self._lines("start")[-4:]))
            logins = {login for runner in runners for login in _partners(runner, "runner")}
            self._logins |= logins
            return list((runners if whom == "runner" else logins) - self._spared)
        found = []
        for client in list(self._clients):
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(client.pid)
                children = [child for child in process.children() if child.name() == "ssh"]
                found += children if whom == "ssh" else [process]
        return found

    def spare_partners(self, victim, whom):
        """With both its runner and its login process struck, nothing could find a job's daemons."""
        if whom in ("runner", "login"):
            self._spared.update(_partners(victim, whom))

    def _left(self):
        found = set(self._runners(self._lines("start"))) | self._logins
        for process in psutil.process_iter(["cwd"]):
            if process.info["cwd"] == str(self._folder):
                found.add(process)
        commands = []
        for process in found:
            with suppress(psutil.NoSuchProcess):
                commands += [" ".join(process.cmdline())[:200]] if process.is_running() else []
        # A shared ssh connection ends by itself, some time after its last use.
        commands = [command for command in commands if command and "[mux]" not in command]
        return commands if all_have_gone(self._folder) else [*commands, "a process of a job"]

    def left_behind(self):
        """The commands of the processes that stay, once every job has ended."""
        with suppress(AssertionError):
            eventually(lambda: not self._left())
        return self._left()

    def starts(self):
        return Counter(words[0] for words in self._lines("start"))

    def clashes(self):
        return self._lines("clash")

    def finish(self):
        """Submit no more, and let what has been submitted end."""
        self._done.set()
        for thread in self._threads:
            thread.join(120)
            assert not thread.is_alive(), [client.args for client in self._clients]

    def close(self):
        self._done.set()
        for thread in self._threads:
            while thread.is_alive():
                for client in list(self._clients):
                    client.kill()
                thread.join(0.1)
        self._messages.close()
        Path(self._folder, "stop").touch()
        eventually(lambda: all_have_gone(self._folder))
