"""A job's own copy of a tree. Its *results* are the files there that the job made or changed."""

import fcntl
import json
import os
import stat
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from schedload._jobs.wrapper import frames, store, trees
from schedload._jobs.wrapper.frames import CHUNK

# The marks of what a copy began with, for as long as any of that is still in it.
_GIVEN = b"/given"


def entry_of(job_id: bytes, rank: int) -> bytes:
    return store.entry_path(store.COPIES, b"%s-%d" % (job_id, rank))


class NoTree(Exception):
    pass


class JobCopy:
    """`sync` is a `Sync` of _jobs/job.py. Call `begin` and `end`, or `discard`."""

    def __init__(self, sync: "Mapping[str, Any]", job_id: bytes, rank: int) -> None:
        self._sync, self._entry = sync, entry_of(job_id, rank)
        self._lock = store.use(self._entry)
        # An earlier start under this id may still be removing its own.
        self._parent = tempfile.mkdtemp(b"", b"", self._entry)
        self._original = store.to_path(sync["top"]).rstrip(b"/")
        self.top = os.path.join(self._parent, os.path.basename(self._original) or b"root")
        self._given: dict[bytes, str] = {}

    def fill(self) -> None:
        """Raises NoTree."""
        tree = self._sync["tree"]
        with store.use(trees.entry_of(tree)):
            if not trees.is_whole(tree):
                raise NoTree
            argv = [b"cp", b"-pPR", trees.files_of(tree), self.top]
            done = subprocess.run(argv, stderr=subprocess.PIPE)
        if done.returncode:
            raise OSError(0, os.fsdecode(done.stderr.strip().rpartition(b": ")[2]))
        self._given = {path: _mark(found) for path, found in store.walk(self.top)}

    def has(self, path: bytes) -> bool:
        """Whether a path of the submitter's is in what was copied."""
        return (path + b"/").startswith(self._original + b"/")

    def place(self, path: bytes) -> bytes:
        """Where such a path is here. Its directory is made, since git may ignore that."""
        placed = self.top + path[len(self._original) :]
        os.makedirs(os.path.dirname(placed), exist_ok=True)
        return placed

    def begin(self, patterns: "list[str]", log: "bytes | None") -> None:
        is_inside = log and log.startswith(self.top + b"/")
        trees.write_marks(self._entry + _GIVEN, self._given)
        record = {
            "version": store.RECORD_VERSION,
            "host": os.uname().nodename,
            "folder": store.to_text(os.path.relpath(self.top, self._entry)),
            "tree": self._sync["tree"],
            "others": self._sync["others"],
            "patterns": patterns,
            "log": store.to_text(os.path.relpath(log, self.top)) if log and is_inside else None,
        }
        with open(self._parent + b".json", "w", encoding="ascii") as file:
            json.dump(record, file)
        os.rename(file.name, self._entry + b"/" + store.RUNNING)

    def results(self) -> "list[bytes]":
        return [
            path for path, found in store.walk(self.top) if _is_result(path, found, self._given)
        ]

    def end(self) -> None:
        with self._lock, suppress(OSError):
            os.utime(self._lock.fileno())
            os.rename(self._entry + b"/" + store.RUNNING, self._entry + b"/" + store.ENDED)

    def keep_only_results(self) -> None:
        """It may be fetched meanwhile."""
        given, self._given, is_done = self._given, {}, True
        for path, found in reversed(list(store.walk(self.top))):
            is_folder = found.is_dir(follow_symlinks=False)
            try:
                if _mark(found) == given.get(path):
                    (os.rmdir if is_folder else os.unlink)(found.path)
            except OSError:
                is_done &= is_folder
        with suppress(OSError):
            if is_done:
                os.unlink(self._entry + _GIVEN)

    def discard(self) -> None:
        store.remove(self._parent)
        self._lock.close()


def _mark(found: "os.DirEntry[bytes]") -> str:
    if found.is_dir(follow_symlinks=False):
        return trees.DIRECTORY
    return trees.signature(found.stat(follow_symlinks=False))


def _is_result(path: bytes, found: "os.DirEntry[bytes]", given: "dict[bytes, str]") -> bool:
    try:
        return _mark(found) not in (trees.DIRECTORY, given.get(path))
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _still_runs(entry: bytes) -> bool:
    with open(entry + b"/lock", "r+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _send_file(send: "Callable[[int, bytes], None]", path: bytes, full: bytes) -> None:
    """A link's data is where it leads."""
    status = os.lstat(full)
    heading = b"%o %d %s" % (status.st_mode, status.st_mtime_ns, path)
    if stat.S_ISLNK(status.st_mode):
        send(frames.FILE, heading)
        send(frames.FILE_DATA, os.readlink(full))
    elif stat.S_ISREG(status.st_mode):
        with open(full, "rb") as file:
            send(frames.FILE, heading)
            for data in iter(lambda: file.read(CHUNK), b""):
                send(frames.FILE_DATA, data)
    else:
        return
    send(frames.FILE_END, b"")


def _send_matching(
    send: "Callable[[int, bytes], None]", entry: bytes, record: "dict[str, Any]", asked: "list[str]"
) -> "dict[str, Any]":
    top, given = entry + b"/" + store.to_path(record["folder"]), trees.read_marks(entry + _GIVEN)
    unmatched, problems, is_all = set(asked) - {"**"}, [], True
    for path, found in store.walk(top):
        # A repository that the job made must not be mixed into the user's.
        if b".git" in path.split(b"/") or store.to_text(path) == record["log"]:
            continue
        matching = {one for one in asked if store.matches(path, one)}
        try:
            if not _is_result(path, found, given):
                if matching and found.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        os.listdir(found.path)
            elif matching:
                unmatched -= matching
                _send_file(send, path, found.path)
            else:
                is_all &= not store.is_asked_for(path, record)
        except OSError as error:
            problems.append((path, error.strerror))
    return {"unmatched": sorted(unmatched), "problems": problems, "is_all": is_all}


def send_results(
    send: "Callable[[int, bytes], None]",
    job_id: bytes,
    rank: int,
    patterns: "list[str] | None",
    is_by_hand: bool,
) -> "dict[str, Any]":
    """Send the record, the results that match, and last the log. None is what was asked for.

    By hand, they are sent even if they have been before, and all are if none were asked for.
    """
    entry = entry_of(job_id, rank)
    state, record = store.read_record(entry)
    if not state or (state == store.FETCHED and not is_by_hand):
        return {"state": "fetched" if state else "missing"}
    if state == store.RUNNING and _still_runs(entry):
        return {"state": "running"}
    asked = record["patterns"] or (["**"] if is_by_hand else []) if patterns is None else patterns
    send(frames.READY, json.dumps(record).encode())
    with store.use(entry):
        answer = dict(_send_matching(send, entry, record, asked), state="sent")
        log = store.to_path(record["log"] or "")
        naming_it = {one for one in asked if log and store.matches(log, one)}
        answer["unmatched"] = [one for one in answer["unmatched"] if one not in naming_it]
        if log and patterns and not naming_it:
            answer["is_all"] = False
        elif log and not answer["problems"]:
            with suppress(FileNotFoundError):
                _send_file(send, log, os.path.join(entry, store.to_path(record["folder"]), log))
    return answer


def note_fetched(job_id: bytes, rank: int) -> None:
    """From now on it is kept only for the usual time."""
    entry = entry_of(job_id, rank)
    state = store.read_record(entry)[0]
    if state == store.ENDED or (state == store.RUNNING and not _still_runs(entry)):
        with store.use(entry):
            os.rename(entry + b"/" + state, entry + b"/" + store.FETCHED)
