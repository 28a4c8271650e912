"""Starts a host's daemons, and again when they end, where systemd cannot.

Its arguments are the host's folder and the daemons' names. A second keeper exits at once.
"""

from __future__ import annotations

import fcntl
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60


def _run(script: Path) -> int:
    return subprocess.call(["/bin/sh", script], stdin=subprocess.DEVNULL)


def _keep_running(script: Path) -> None:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        try:
            ending = f"ended with status {_run(script)}"
        except OSError as error:  # The machine is out of memory or of processes.
            ending = f"could not start: {error.strerror}"
        if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        with suppress(OSError):  # The disk is full.
            print(f"{time.ctime()} {script.name} {ending}; next try in {pause} s", flush=True)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def main(folder: str, *daemons: str) -> None:
    scripts = Path(folder, "start")
    with open(scripts / "keeper.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        for name in daemons:
            threading.Thread(target=_keep_running, args=(scripts / name,), daemon=True).start()
        _run(scripts / "spool")
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
