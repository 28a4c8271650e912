"""A small real farm, and jobs that run until a test lets them end."""

import subprocess
from pathlib import Path

import schedload
from tests.daemons import eventually

SILENCE = 3
SEAT = ["--use", "vcs=1"]


def gated(name, before=""):
    """A job that writes its id and its and its runner's PIDs to NAME, and waits for NAME.open."""
    script = f'{before}echo "$SCHEDLOAD_JOB_ID $$ $PPID" > {name}.new; mv {name}.new {name}; '
    script += f"until [ -e {name}.open ] || [ -e all.open ]; do sleep 0.1; done"
    return ["sh", "-c", script]


def started(name):
    """The id, PID and runner's PID of a gated job, once it has started."""
    eventually(Path(name).exists)
    job_id, pid, runner = Path(name).read_text().split()
    return job_id, int(pid), int(runner)


def let_end(name):
    Path(f"{name}.open").touch()


class Lab:
    def __init__(self, cluster, work):
        self.cluster, self._work = cluster, work
        self.run, self.json = cluster.run, cluster.json

    def start(self, **settings):
        settings = {"counters": {"vcs": 1}, "owner_silence": SILENCE} | settings
        self.chooser = self.cluster.start_chooser(settings)
        self.reporter = self.add_host("a", "gpus=1")
        self.client = self.cluster.client()
        return self

    def add_host(self, name, *fields):
        # So many CPUs that the machine's real load leaves room.
        return self.cluster.start_reporter(name, *fields, fake=False)

    def spawn(self, *words, **options):
        return self.cluster.spawn(*words, stdin=subprocess.DEVNULL, **options)

    def detach(self, *words, **options):
        return self.run("run", "--detach", *words, **options).stdout.strip()

    def seats_taken(self):
        slots = [slot for hold in self.client.holds() for slot in hold["slots"]]
        return sum(slot.get("use", {}).get("vcs", 0) for slot in slots)

    def seat_is_free(self):
        """By taking it."""
        try:
            self.client.hold(use="vcs").release()
        except schedload.NoHostError:
            return False
        return True

    def states(self):
        return [row["state"] for row in self.client.ps()]

    def row(self, job_id):
        """Its one row in the history, once it has one."""
        (row,) = eventually(lambda: [row for row in self.client.history() if row["id"] == job_id])
        return row

    def open_gates(self):
        """End the jobs while their reporter is there, or their runners would wait for it."""
        (self._work / "all.open").touch()
        if hasattr(self, "client") and self.reporter.process.poll() is None:
            eventually(lambda: "running" not in self.states())
