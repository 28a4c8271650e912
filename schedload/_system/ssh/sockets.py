"""Where the sockets of shared ssh connections are, and which commands may use the same one."""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from contextlib import suppress

# A socket's path has at most 103 bytes on some systems, and ssh adds 17 while it makes one.
_LONGEST_PATH = 86
_NAME_LENGTH = 20
_CREDENTIALS = ("SSH_AUTH_SOCK", "KRB5CCNAME")
# CI systems and batch schedulers kill what a finished build has left. These tell builds apart.
_BUILD_MARKS = (
    "BUILD_ID",
    "BUILD_TAG",
    "JENKINS_NODE_COOKIE",
    "JENKINS_SERVER_COOKIE",
    "HUDSON_COOKIE",
    "RUNNER_TRACKING_ID",
    "VSTS_PROCESS_LOOKUP_ID",
    "CI_JOB_ID",
    "BUILDKITE_JOB_ID",
    "SLURM_JOB_ID",
    "LSB_JOBID",
    "PBS_JOBID",
    "JOB_ID",
)


def private_directory() -> str | None:
    """Make the directory for sockets. None if it is unfit for them."""
    parent, user = os.environ.get("XDG_RUNTIME_DIR") or "/tmp", os.geteuid()
    path = os.path.join(parent, f"schedload-{user}")
    # ssh gives a meaning to some other characters.
    if not re.fullmatch(r"/[\w./-]*", path, re.ASCII) or len(path) + _NAME_LENGTH >= _LONGEST_PATH:
        return None
    try:
        outer = os.stat(parent)
        others_can_rename = outer.st_mode & 0o022 and not outer.st_mode & stat.S_ISVTX
        if outer.st_uid not in (0, user) or others_can_rename:
            return None
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        found = os.lstat(path)
    except OSError:
        return None
    is_private = found.st_uid == user and found.st_mode & 0o777 == 0o700
    return path if is_private and stat.S_ISDIR(found.st_mode) else None


def _container() -> list[object]:
    """The groups of processes that we are in, and that may be killed as a whole."""
    found: list[object] = []
    with suppress(OSError), open("/proc/self/cgroup", "rb") as file:
        found.append(file.read())
    with suppress(OSError):
        found += (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))
    return found


def socket_name(settings: Mapping[str, str]) -> str:
    """Equal for commands that would log in alike, and whose leftovers are killed together."""
    names = [*_CREDENTIALS, *_BUILD_MARKS]
    if settings.get("forwardx11") == "yes":
        names += "DISPLAY", "XAUTHORITY"
    facts = sorted(settings.items()), [os.environ.get(name) for name in names], _container()
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:_NAME_LENGTH]
