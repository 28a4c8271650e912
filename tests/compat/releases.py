"""The old release and today's code, and a Python process of either that a test can drive."""

import json
import select
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.daemons import BIN

ROOT = Path(__file__).parents[2]
OLD_SOURCE = ROOT / "build" / "compat" / "source"
OLD = ROOT / "build" / "compat" / "venv" / "bin"
NEW = BIN

# Only a failing test waits this long. One call may make hundreds of requests.
_ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Mix:
    """The `bin` folder of the chooser, and that of the reporters, commands and library."""

    chooser: Path
    others: Path

    def apply(self, cluster):
        cluster.chooser_bin = self.chooser
        cluster.reporter_bin = cluster.command_bin = self.others
        return cluster


ALL_OLD, ALL_NEW = Mix(OLD, OLD), Mix(NEW, NEW)
OLD_CHOOSER, NEW_CHOOSER = Mix(OLD, NEW), Mix(NEW, OLD)
MIXED = {"old_chooser": OLD_CHOOSER, "new_chooser": NEW_CHOOSER}


class Python:
    """A process of the cluster's client release, running source text among driver.py's names."""

    def __init__(self, cluster):
        driver = Path(__file__).with_name("driver.py")
        # stderr is left to pytest, which shows it when a test fails.
        self.process = cluster.spawn(
            driver, program="python", stdin=subprocess.PIPE, stderr=None, cwd=cluster.folder
        )

    def __call__(self, source, **names):
        """Define `names`, run `source`, and return its value if it is an expression."""
        print(json.dumps([source, names]), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], _ANSWER_SECONDS)[0], source
        line = self.process.stdout.readline()
        assert line, f"the process ended in {source}"
        return json.loads(line)
