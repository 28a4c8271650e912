"""Putting one job's results into a directory of this machine, so that nothing else is lost."""

from __future__ import annotations

import atexit
import fcntl
import filecmp
import io
import itertools
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from mmap import PROT_READ, mmap

from schedload._jobs.streams import writer
from schedload._jobs.wrapper import frames, store, trees
from schedload._model.errors import reason_of

_LONGEST_NAME = 255
_drafts: set[bytes] = set()


@atexit.register
def _remove_drafts() -> None:
    """A Ctrl-C abandons the threads that write them."""
    for path in [*_drafts]:
        with suppress(OSError):
            os.unlink(path)


os.register_at_fork(after_in_child=_drafts.clear)


def others_path(tree: str, others: str) -> bytes:
    return trees.entry_of(tree) + b"/others-" + others.encode()


@lru_cache(maxsize=4)
def _as_submitted(tree: str, others: str) -> dict[bytes, str]:
    """The signatures that files had. There are none on another machine, or after some days."""
    if not re.fullmatch("[0-9a-f-]+", tree + others):
        return {}
    return trees.read_index(tree) | trees.read_marks(others_path(tree, others))


def _has(path: bytes, part: bytes) -> bool:
    """Whether one file has all of another, which is not empty."""
    with open(path, "rb") as whole, open(part, "rb") as file:
        if not os.path.getsize(path):
            return False
        with (
            mmap(whole.fileno(), 0, prot=PROT_READ) as text,
            mmap(file.fileno(), 0, prot=PROT_READ) as piece,
        ):
            return text.find(piece) >= 0


def is_inside(path: bytes, top: bytes) -> bool:
    """Once its links have been followed."""
    return os.path.join(os.path.realpath(path), b"").startswith(
        os.path.join(os.path.realpath(top), b"")
    )


def _is_same(one: bytes, other: bytes) -> bool:
    if os.path.islink(one) or os.path.islink(other):
        return os.path.islink(one) == os.path.islink(other) and os.readlink(one) == os.readlink(
            other
        )
    return filecmp.cmp(one, other, shallow=False)


class Delivery:
    """Give it the frames of a FETCH, and close it. `suffix` sets this job's files apart."""

    def __init__(self, top: str, suffix: str, *, may_repeat: bool = False) -> None:
        """If it `may_repeat` an earlier fetch, a log that is here already is not added again."""
        self._may_repeat, self._log = may_repeat, b""
        self._top, self._suffix = os.fsencode(top), os.fsencode(suffix)
        self._submitted: dict[bytes, str] = {}
        # Of the file that is arriving. It has no draft once it has failed.
        self._path = self._draft = self._link = b""
        self._mode = self._mtime = 0
        self._file: io.FileIO | None = None
        # Where the results are now; and what became of those that found another in their place.
        self.paths: list[str] = []
        self.replaced: list[str] = []
        self.set_beside: list[str] = []
        self.problems: list[tuple[bytes, str]] = []

    def take(self, kind: int, body: bytes) -> None:
        try:
            if kind == frames.READY:
                record = json.loads(body)
                self._submitted = _as_submitted(record["tree"], record["others"])
                self._log = store.to_path(record["log"] or "")
            elif kind == frames.FILE:
                self._begin(*body.split(b" ", 2))
            elif kind == frames.FILE_DATA and self._file:
                writer(self._file)(body)
            elif kind == frames.FILE_DATA:
                self._link = body
            elif self._draft:
                self._finish()
        except OSError as error:
            self.problems.append((self._path, reason_of(error)))
            self.close()

    def _begin(self, mode: bytes, mtime: bytes, path: bytes) -> None:
        self.close()
        self._path, self._mode, self._mtime = path, int(mode, 8), int(mtime)
        folder = os.path.dirname(os.path.join(self._top, path))
        os.stat(self._top)  # If it has been moved, another must not be made.
        names = os.path.relpath(os.path.realpath(folder), os.path.realpath(self._top)).split(b"/")
        if {b"", b".", b"..", b".git"} & {*path.split(b"/")} or {b"..", b".git"} & {*names}:
            raise OSError(0, "it would be outside this directory, or in a .git")
        os.makedirs(folder, exist_ok=True)
        self._draft = os.path.join(folder, b".schedload-" + os.urandom(6).hex().encode())
        _drafts.add(self._draft)
        if not stat.S_ISLNK(self._mode):
            self._file = io.FileIO(self._draft, "x")
            with suppress(PermissionError):  # Some file systems have no modes.
                os.fchmod(self._file.fileno(), self._mode & 0o777)

    def _finish(self) -> None:
        if self._file:
            self._file.close()
            os.utime(self._draft, ns=(self._mtime, self._mtime))
        else:
            os.symlink(self._link, self._draft)
        with self._turn():
            if self._path != self._log:
                self._put_in_place()
            elif not self.problems:  # Otherwise it will come again.
                self._add_to_log()
        self.close()

    def _add_to_log(self) -> None:
        target = os.path.join(self._top, self._path)
        if os.path.islink(self._draft) or os.path.islink(target) or not os.path.isfile(target):
            return self._put_in_place()
        if os.path.getsize(self._draft) and not (self._may_repeat and _has(target, self._draft)):
            with open(self._draft, "rb") as source, open(target, "ab") as log:
                shutil.copyfileobj(source, log)
        self.paths.append(os.fsdecode(self._path))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Other threads and processes may be delivering a file of the same name."""
        descriptor = os.open(self._top, os.O_RDONLY)
        try:
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _names(self) -> Iterator[bytes]:
        yield self._path
        folder, name = os.path.split(self._path)
        for number in itertools.count(1):
            ending = b"." + self._suffix + (b".copy%d" % number if number > 1 else b"")
            yield os.path.join(folder, name[: _LONGEST_NAME - len(ending)] + ending)

    def _put_in_place(self) -> None:
        for path in self._names():
            target = os.path.join(self._top, path)
            if not os.path.lexists(target):
                self.set_beside += [os.fsdecode(path)] if path != self._path else []
            elif _is_same(self._draft, target):
                return self.paths.append(os.fsdecode(path))
            elif path == self._path and self._may_replace(os.lstat(target)):
                self.replaced.append(os.fsdecode(path))
            else:
                continue
            os.rename(self._draft, target)
            return self.paths.append(os.fsdecode(path))

    def _may_replace(self, old: os.stat_result) -> bool:
        is_alike = stat.S_IFMT(old.st_mode) == stat.S_IFMT(self._mode)
        return is_alike and trees.signature(old) == self._submitted.get(self._path)

    def close(self) -> None:
        """Drop a file that is not whole."""
        with suppress(OSError):
            if self._file:
                self._file.close()
        with suppress(OSError):
            os.unlink(self._draft)
        _drafts.discard(self._draft)
        self._file, self._draft = None, b""
