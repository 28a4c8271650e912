"""Looking at jobs from outside."""

import os
import select

import psutil

from tests.daemons import PATIENCE

# Prints its own PID and that of a child in its process group.
FAMILY = "sleep 600 & echo $$ $!; wait"


def pids_of(process):
    pids = [int(word) for word in process.stdout.readline().split()]
    assert pids, process.stderr.read()
    return pids


def have_ended(pids):
    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, pids))


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], PATIENCE)[0], seen
        seen += os.read(terminal, 4096)
    return seen


def records(farm):
    """Track records, by host and app."""
    rows = farm.client().health()["records"]
    return {(row["hostname"], row["app"]): row for row in rows}


def script(path, text):
    path.write_text("#!/bin/sh\n" + text + "\n")
    path.chmod(0o755)
    return path
