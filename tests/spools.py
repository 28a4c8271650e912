"""Finding the spools that a test has started, and ending their processes."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil


def own_spool():
    return Path(os.environ["XDG_STATE_HOME"], "schedload/spool", socket.gethostname().lower())


def process_of(spool):
    """None unless the process that last had its lock still serves it."""
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int((spool / "lock").read_text()))
        if str(spool) in process.cmdline():
            return process
    return None


def kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
        while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            pass


def end_spools(folder):
    """Those whose state directory is in this folder. One that is starting finds no work."""
    for spool in folder.glob("*/schedload/spool/*"):
        if process := process_of(spool):
            kill(process)
        with suppress(OSError):
            (spool / "waiting").rename(spool / "abandoned")
        said = (spool / "spool.log").read_text() if (spool / "spool.log").exists() else ""
        assert "Traceback" not in said, said
