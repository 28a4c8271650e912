"""What a host keeps of a detached job until its spool has it: a receipt, and perhaps its output.

The runner makes the receipt just before the command starts, and later writes its report there. A
spool that cannot tell whether a try began makes the receipt itself. Only one of the two can.
"""

import os
import shutil
import stat
from contextlib import suppress
from functools import lru_cache
from typing import Any

from schedload._jobs.wrapper.processes import Session, is_running, namespace

NEVER_BEGAN = b"never"
OUTPUTS = (b"out", b"err")


def state_places(name: bytes) -> "tuple[bytes, bytes]":
    """The second is for an account that has no home here."""
    state = os.environb.get(b"XDG_STATE_HOME") or os.path.expanduser(b"~/.local/state")
    return os.path.abspath(state + b"/schedload/" + name), b"/var/tmp/schedload-%d" % os.geteuid()


def state_folder(name: bytes) -> bytes:
    """Make a private folder. Raises OSError."""
    usual, path = state_places(name)
    with suppress(OSError):
        os.makedirs(usual, 0o700, exist_ok=True)
        if os.access(usual, os.W_OK):
            return usual
    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, os.fsdecode(path) + " is another user's")
    return path


@lru_cache(maxsize=1)
def _folder() -> bytes:
    return state_folder(b"kept")


def receipt_path(name: bytes, rank: int = 0) -> bytes:
    """`name` is a try's id, or an absolute path. Raises OSError."""
    return name if os.path.isabs(name) else os.path.join(_folder(), b"%s-%d" % (name, rank))


def output_folder(receipt: bytes) -> bytes:
    return receipt + b".output"


def claim(receipt: bytes, text: bytes = b"") -> bool:
    """Make the receipt, and say whether it is new. Raises OSError."""
    try:
        descriptor = os.open(receipt, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        return False
    try:
        if text:
            os.write(descriptor, text)
    finally:
        os.close(descriptor)
    return True


def claim_quickly(receipt: bytes) -> bool:
    """As a link to one empty file, which costs a short job much less than a new file."""
    empty = os.path.join(os.path.dirname(receipt), b".empty")
    try:
        os.link(empty, receipt)
    except FileExistsError:
        return False
    except OSError:  # That file has yet to be made, or the file system has no links.
        claim(empty)
        return claim(receipt)
    return True


def write_report(receipt: bytes, report: bytes) -> None:
    """Raises OSError."""
    with open(receipt + b".new", "wb", 0) as file:
        file.write(report + b"\n")
    os.rename(receipt + b".new", receipt)


def remove(receipt: bytes) -> None:
    if os.path.exists(output_folder(receipt)):
        shutil.rmtree(output_folder(receipt), ignore_errors=True)
    try:
        os.unlink(receipt)
    except OSError:
        pass


def output_places(name: bytes) -> "list[dict[str, Any]]":
    """Of the files that are kept here. Each is what `read_log` takes."""
    try:
        paths = [os.path.join(output_folder(receipt_path(name)), one) for one in OUTPUTS]
        inodes = [str(os.stat(path).st_ino) for path in paths]
    except OSError:
        return []
    return [{"path": paths[at], "inode": inodes[at], "offset": 0, "end": None} for at in (0, 1)]


def _is_there(copy: "dict[str, Any]") -> bool:
    """Whether its runner is, or any process of its session."""
    if copy["namespace"] != namespace():
        return False
    return is_running(copy["pid"], copy["born"]) or bool(
        Session(copy["pid"], copy["born"]).members()
    )


def look(name: bytes, copy: "dict[str, Any]") -> "dict[str, Any]":
    """After this, a copy that has not begun never will."""
    receipt, is_there = receipt_path(name, copy["rank"]), _is_there(copy)
    claim(receipt, NEVER_BEGAN)
    with open(receipt, "rb") as file:
        report = file.read()
    return {
        "report": report,
        "is_there": is_there,
        "has_rebooted": copy["namespace"].split(".")[0] != namespace().split(".")[0],
        "outputs": output_places(name),
    }


def forget(name: bytes, copy: "dict[str, Any]") -> None:
    """A receipt that keeps a runner from starting stays while that runner does."""
    found = look(name, copy)
    if found["report"] != NEVER_BEGAN or not found["is_there"]:
        remove(receipt_path(name, copy["rank"]))
