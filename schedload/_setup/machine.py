"""What slsetup does on a running machine: making the daemon's user, and driving systemd."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from schedload._model.errors import RefusedError
from schedload._setup.installer import Step
from schedload._setup.roles import Daemon
from schedload._system.files import ids_of

_NOBODY = (65534, 65534)
# The folders that a unit with ProtectHome and PrivateTmp cannot see.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_ELSEWHERE = "install schedload where every user can run it, such as /opt/schedload"


def _has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def _output(*argv: str) -> tuple[int, str]:
    done = subprocess.run(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    return done.returncode, done.stdout.strip()


def _run(*argv: str) -> None:
    status, said = _output(*argv)
    if status:
        raise RefusedError(f"`{shlex.join(argv)}` failed: {said}")


def check_can_run(daemon: Daemon, program: Path) -> None:
    """Refuse, before anything has changed, a daemon that systemd could not start."""
    if os.geteuid():
        raise RefusedError("making a user and a unit needs root; use sudo, or see --dry-run")
    if not _has_systemd():
        raise RefusedError("systemd is not running here; `--root /` writes just the files")
    if daemon.hides_homes:
        for place in (Path(one).resolve() for one in (program, sys.executable, __file__)):
            if folder := next(filter(place.is_relative_to, _HIDDEN), None):
                raise RefusedError(f"the unit hides {folder}, and so {place}; {_ELSEWHERE}")
    user, group = ids_of(daemon.user) or _NOBODY
    try:
        subprocess.run(
            [program, "--version"],
            user=user,
            group=group,
            extra_groups=[],
            cwd="/",
            capture_output=True,
            check=True,
        )
    except (PermissionError, subprocess.CalledProcessError):
        problem = f"the user {daemon.user} could not run {program}"
        raise RefusedError(f"{problem}; {_ELSEWHERE}") from None


def user_steps(daemon: Daemon) -> list[Step]:
    make = partial(_run, "systemd-sysusers", "--inline", daemon.user_line)
    return [] if ids_of(daemon.user) else [Step(f"make the user {daemon.user}", make)]


def with_log(daemon: str, problem: object) -> RefusedError:
    _, lines = _output("journalctl", "--unit", daemon, "--lines", "6", "--output", "cat")
    return RefusedError(f"{problem}\nThe log of {daemon} ends:\n{lines}")


def _restart(daemon: str) -> None:
    _run("systemctl", "daemon-reload")
    if _output("systemctl", "restart", daemon)[0]:
        raise with_log(daemon, f"{daemon} did not start")


def start_steps(daemon: str, *, needs_restart: bool) -> list[Step]:
    is_active = _has_systemd() and not _output("systemctl", "is-active", daemon)[0]
    text = f"{'restart' if is_active else 'start'} {daemon}"
    return [Step(text, partial(_restart, daemon))] if needs_restart or not is_active else []


def running_time(daemon: str) -> float:
    _, microseconds = _output(
        "systemctl", "show", "--value", "--property=ExecMainStartTimestampMonotonic", daemon
    )
    return time.monotonic() - int(microseconds) / 1e6
