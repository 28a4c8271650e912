"""The folder in which a machine keeps what `--sync` needs, and removing what is old from it.

A *tree* is a directory as it was at a submission, and never changes. A *copy* is one job's own.
Each has an entry here, whose `lock` is held while it is in use, and touched at each use.
docs/formats.md has the layout.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import IO, Any

from schedload._jobs.wrapper import kept
from schedload._jobs.wrapper.waiting import close_standard_streams

KEPT_DAYS = 7
_KEPT_SECONDS, _HOUR = KEPT_DAYS * 86400, 3600
# Of one directory's trees, this many outlast the hour, as a basis for the next.
_KEPT_TREES = 3
TREES, COPIES = b"trees", b"copies"
RECORD_VERSION = 1
# What the use of damaged JSON raises.
DAMAGE = ValueError, KeyError, TypeError, AttributeError
# The names that a copy's record has in turn.
RUNNING, ENDED, FETCHED = b"running.json", b"ended.json", b"fetched.json"


def entry_path(*names: bytes) -> bytes:
    """Raises OSError."""
    return os.path.join(kept.state_folder(b"sync"), *names)


def names_in(folder: bytes) -> "list[bytes]":
    return os.listdir(folder) if os.path.isdir(folder) else []


def use(entry: bytes) -> "IO[bytes]":
    """Make the entry if need be, and keep it until the result is closed. Raises OSError."""
    while True:
        os.makedirs(entry, 0o700, exist_ok=True)
        lock = open(entry + b"/lock", "a+b", 0)  # noqa: SIM115
        with suppress(OSError):  # Where there are no locks, nothing is removed.
            fcntl.flock(lock, fcntl.LOCK_SH)
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                os.utime(lock.fileno())
                return lock
        lock.close()  # It was being removed.


def last_use(entry: bytes) -> float:
    with suppress(OSError):
        return os.stat(entry + b"/lock").st_mtime
    return 0


def walk(top: bytes, below: bytes = b"") -> "Iterator[tuple[bytes, os.DirEntry[bytes]]]":
    """Each path comes before those in it. It follows no link, and skips what it cannot list."""
    try:
        entries = list(os.scandir(os.path.join(top, below)))
    except OSError:
        return
    for entry in entries:
        yield below + entry.name, entry
        if entry.is_dir(follow_symlinks=False):
            yield from walk(top, below + entry.name + b"/")


def to_text(path: bytes) -> str:
    """The same in every locale."""
    return path.decode("utf-8", "surrogateescape")


def to_path(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def _matches(names: "list[str]", parts: "list[str]") -> bool:
    if parts[:1] == ["**"]:
        return any(_matches(names[at:], parts[1:]) for at in range(len(names) + 1))
    if not parts or not names:
        return not parts
    is_alike = names[0] == parts[0] or fnmatchcase(names[0], parts[0])
    return is_alike and _matches(names[1:], parts[1:])


def matches(path: bytes, pattern: str) -> bool:
    """As in a shell, with `**` for any depth. A directory stands for all that is in it."""
    return _matches(to_text(path).split("/"), pattern.split("/"))


def is_asked_for(path: bytes, record: "dict[str, Any]") -> bool:
    return to_text(path) == record["log"] or any(matches(path, one) for one in record["patterns"])


def read_record(entry: bytes) -> "tuple[bytes, dict[str, Any]]":
    """Its name and its contents, or nothing if no job began. Raises OSError and DAMAGE."""
    for name in RUNNING, ENDED, FETCHED:
        with suppress(FileNotFoundError), open(entry + b"/" + name, encoding="ascii") as file:
            record = json.load(file)
            if record["version"] != RECORD_VERSION:
                raise ValueError("it needs a newer schedload")
            return name, record
    return b"", {}


def remove(top: bytes) -> None:
    """A job may have left directories read-only."""
    shutil.rmtree(top, ignore_errors=True)
    for _, entry in walk(top):
        if entry.is_dir(follow_symlinks=False):
            with suppress(OSError):
                os.chmod(entry.path, 0o700)
    shutil.rmtree(top, ignore_errors=True)


def _discard(entry: bytes, names: "list[bytes] | None" = None) -> None:
    """These parts of it, or all. It needs no room, and a crash leaves no half of a tree in use."""
    for name in sorted(os.listdir(entry) if names is None else names, key=b"lock".__eq__):
        path = entry + b"/" + name
        if name == b"files":
            os.rename(path, path + b".part")
            path += b".part"
        (remove if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    if names is None:
        os.rmdir(entry)


def _sweep_tree(entry: bytes, age: float, is_recent: bool) -> None:
    """A link to a spool's entry keeps it. `rerun` may need it for some days after that has gone."""
    names = os.listdir(entry)
    _discard(entry, [name for name in names if name.endswith(b".part")])
    links = [entry + b"/" + name for name in names if name.startswith(b"for-")]
    for link in links:
        if not os.path.exists(link):
            os.rename(link, entry + b"/was-detached")
            os.utime(entry + b"/lock")
    if not links and age > _KEPT_SECONDS:
        _discard(entry)
    elif not (links or is_recent or b"was-detached" in names) and b"files" in names:
        _discard(entry, [b"files"])  # Its index still says what a host with this tree lacks.


def _sweep_copy(entry: bytes) -> None:
    state, record = read_record(entry)
    if state == RUNNING and record["host"] != os.uname().nodename:
        return  # Machines that share a home may not share its locks.
    is_needed = state == RUNNING  # Its runner was killed, perhaps only now.
    if state == RUNNING:
        os.rename(entry + b"/" + RUNNING, entry + b"/" + ENDED)
    elif state == ENDED:
        for path, found in walk(entry + b"/" + to_path(record["folder"])):
            if found.is_dir(follow_symlinks=False):
                os.chmod(found.path, 0o700)
            elif is_asked_for(path, record):
                is_needed = True
            else:
                os.unlink(found.path)
    if is_needed:
        os.utime(entry + b"/lock")
    else:
        _discard(entry)


def sweep() -> None:
    seen: dict[bytes, int] = {}
    for kind, least_age in (TREES, _HOUR), (COPIES, _KEPT_SECONDS):
        folder = entry_path(kind)
        entries = [os.path.join(folder, name) for name in names_in(folder)]
        for entry in sorted(entries, key=last_use, reverse=True):
            origin = os.path.basename(entry).partition(b"-")[0]
            seen[origin] = seen.get(origin, 0) + 1
            if time.time() - last_use(entry) < least_age:
                continue
            with suppress(OSError, *DAMAGE), open(entry + b"/lock", "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                age = time.time() - last_use(entry)
                if kind == TREES:
                    _sweep_tree(entry, age, age < _HOUR or seen[origin] <= _KEPT_TREES)
                elif age > _KEPT_SECONDS:
                    _sweep_copy(entry)


def is_time_to_sweep() -> bool:
    """It says so at most once an hour, and only where `--sync` has been used."""
    with suppress(OSError):
        if any(os.path.isdir(os.path.join(one, TREES)) for one in kept.state_places(b"sync")):
            is_due = time.time() - last_use(entry_path(b"swept")) > _HOUR
            if is_due:
                with suppress(OSError):  # A full disk needs it most.
                    use(entry_path(b"swept")).close()
            return is_due
    return False


def sweep_in_background() -> None:
    """For a process with one thread. No child of its own is left."""
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        close_standard_streams()
        if not os.fork():
            sweep()
    finally:
        os._exit(0)
