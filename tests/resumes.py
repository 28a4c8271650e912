"""A batch is killed at random moments and resumed. Every job that it calls ok has whole output.

For a long run: python -m tests.resumes 50
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing

from tests.daemons import Cluster, eventually
from tests.jobs.interfaces import logged_ends
from tests.sshd import Sshd, runtime_directory

JOBS_FOR_EACH_KILL = 24
SLOTS = 8


def _counting(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


class Trial:
    """It needs a cluster with a chooser and a real reporter."""

    def __init__(self, cluster, ssh, *, kills, seed):
        self._cluster, self._kills, self._chance = cluster, kills, random.Random(seed)
        self._folder = cluster.folder / "resumes"
        self._folder.mkdir()
        self._outputs = self._folder / "jobs.out"
        self._words = ["batch", "jobs", "--resume", "--max-jobs", SLOTS, "--ssh", ssh]
        self._sizes = self._chance.choices([1, 1000, 100_000], k=kills * JOBS_FOR_EACH_KILL)
        lines = [f"seq {size}; seq {size // 10 + 1} >&2" for size in self._sizes]
        # The last job keeps the batch alive until each kill.
        lines.append("until [ -e open ]; do sleep 0.05; done")
        (self._folder / "jobs").write_text("\n".join(lines) + "\n")

    def _ok(self):
        ends = logged_ends(self._outputs)
        return [end for end in ends if end["outcome"] == "ok" and end["line"] <= len(self._sizes)]

    def _kill_once(self):
        enough = min(len(self._ok()) + self._chance.randint(1, 16), len(self._sizes))
        options = {"cwd": self._folder, "stdin": subprocess.DEVNULL, "start_new_session": True}
        batch = self._cluster.spawn(*self._words, **options)
        eventually(lambda: len(self._ok()) >= enough or batch.poll() is not None, 120)
        assert batch.poll() is None, batch.stderr.read()
        time.sleep(self._chance.uniform(0, 0.02))
        self._chance.choice([os.kill, os.killpg])(batch.pid, signal.SIGKILL)
        batch.wait()

    def _is_whole(self, end):
        size = self._sizes[end["line"] - 1]
        paths = [self._outputs / f"{end['output']}.{stream}" for stream in ("out", "err")]
        texts = [path.exists() and path.read_text() for path in paths]
        return texts == [_counting(size), _counting(size // 10 + 1)]

    def run(self):
        try:
            for _ in range(self._kills):
                self._kill_once()
        finally:
            (self._folder / "open").touch()
        self._cluster.run(*self._words, cwd=self._folder)
        ends = self._ok()
        lines = [end["line"] for end in ends]
        return {
            "kills": self._kills,
            "jobs": len(self._sizes),
            "not_whole": [end["output"] for end in ends if not self._is_whole(end)],
            "not_ok_once": [n for n in range(1, len(self._sizes) + 1) if lines.count(n) != 1],
        }


def is_sound(result):
    return not result["not_whole"] and not result["not_ok_once"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kills", type=int)
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="schedload-resumes-")
    print(f"logs are in {folder}, which stays if this fails", file=sys.stderr)
    with runtime_directory(), closing(Sshd(folder)) as sshd, closing(Cluster(folder)) as cluster:
        cluster.start_chooser()
        cluster.start_reporter("a", fake=False)
        result = Trial(cluster, sshd.command, kills=flags.kills, seed=flags.seed).run()
    print(json.dumps(result))
    if not is_sound(result):
        sys.exit(1)
    shutil.rmtree(folder)
