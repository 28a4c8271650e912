"""Making a tree from an earlier one of the same directory, whose unchanged files it shares.

Its *index* gives each path a mark. Where two trees have the same mark, they have the same file.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from typing import Any

from schedload._jobs.wrapper import store
from schedload._jobs.wrapper.frames import ErrandFailed

DIRECTORY = "d"
INDEX_VERSION = 1
_SYNCS_AT_ONCE = 32


def entry_of(tree: str) -> bytes:
    return store.entry_path(store.TREES, tree.encode())


def files_of(tree: str) -> bytes:
    return entry_of(tree) + b"/files"


def is_whole(tree: str) -> bool:
    return os.path.isdir(files_of(tree))


def others_like(tree: str) -> "list[str]":
    """The whole trees of the same directory, last used first."""
    names = map(store.to_text, store.names_in(store.entry_path(store.TREES)))
    alike = [one for one in names if one.split("-")[0] == tree.split("-")[0] and is_whole(one)]
    return sorted(alike, key=lambda one: -store.last_use(entry_of(one)))


def read_marks(path: bytes) -> "dict[bytes, str]":
    """A path comes before those in it. A file that is missing or damaged has none."""
    with suppress(OSError, *store.DAMAGE), open(path, "rb") as file:
        index = json.load(file)
        if index["version"] == INDEX_VERSION:
            return {store.to_path(name): mark for name, mark in index["marks"].items()}
    return {}


def write_marks(path: bytes, marks: "dict[bytes, str]") -> None:
    texts = {store.to_text(name): mark for name, mark in marks.items()}
    with open(path + b".%s.part" % os.urandom(4).hex().encode(), "w", encoding="ascii") as file:
        file.write(json.dumps({"version": INDEX_VERSION, "marks": texts}))
    os.rename(file.name, path)


def read_index(tree: str) -> "dict[bytes, str]":
    return read_marks(entry_of(tree) + b"/index")


def signature(status: os.stat_result) -> str:
    """Any write, rename or change of mode alters it, since nobody can set a ctime."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _wait_for_disk(path: bytes) -> None:
    if not os.path.islink(path):
        with open(path, "rb", 0) as file:
            os.fsync(file.fileno())


class Draft:
    """A tree that is being made in `folder`. Close it. Its methods raise OSError."""

    def __init__(self, tree: str) -> None:
        self._tree, self._locks = tree, [store.use(entry_of(tree))]
        self.folder = tempfile.mkdtemp(b".part", b"", entry_of(tree))
        self.marks: dict[bytes, str] = {}
        self._linked: set[bytes] = set()

    def build_on(self, basis: str, marks: "dict[bytes, str]") -> None:
        """Take over these paths of another tree."""
        self._locks.append(store.use(entry_of(basis)))
        source, target = files_of(basis) + b"/", self.folder + b"/"
        for path, mark in marks.items():
            if mark == DIRECTORY:
                os.mkdir(target + path, 0o755)
                continue
            try:
                os.link(source + path, target + path, follow_symlinks=False)
                self._linked.add(path)
            except (OSError, NotImplementedError):  # Some file systems have no links.
                shutil.copy2(source + path, target + path, follow_symlinks=False)
        self.marks.update(marks)

    def finish(self) -> None:
        """Another process may finish the same tree first."""
        from concurrent.futures import ThreadPoolExecutor

        # A file that a power cut had emptied would pass from this tree to every later one.
        new = [self.folder + b"/" + path for path in self.marks.keys() - self._linked]
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
            list(pool.map(_wait_for_disk, filter(os.path.isfile, new)))
        write_marks(entry_of(self._tree) + b"/index", self.marks)
        os.utime(self._locks[0].fileno())  # It is to be the next one's basis.
        try:
            os.rename(self.folder, files_of(self._tree))
        except OSError:
            if not is_whole(self._tree):
                raise

    def close(self) -> None:
        store.remove(self.folder)
        for lock in self._locks:
            lock.close()


class Arrival:
    """The receiving end of a tree. rsync fills its draft between `begin` and `finish`."""

    _draft: "Draft | None" = None

    def offer(self, tree: str) -> "list[str] | None":
        """The trees that could be its basis, or None if it is here."""
        store.use(entry_of(tree)).close()
        if is_whole(tree):
            return None
        if not shutil.which("rsync"):
            raise ErrandFailed("there is no rsync, which --sync needs")
        return others_like(tree)

    def begin(self, tree: str, basis: str, outdated: "list[bytes] | None") -> "dict[str, Any]":
        """Take all of `basis` that is not `outdated`. With None, the sender cannot tell."""
        self._tree, self._draft = tree, Draft(tree)
        if basis:
            marks = {} if outdated is None else read_index(basis)
            if outdated is not None and not marks:
                store.remove(entry_of(basis))
                raise ErrandFailed("an earlier copy was damaged, and has been removed; try again")
            for path in outdated or ():
                marks.pop(path, None)
            self._draft.build_on(basis, marks)
        trees = store.entry_path(store.TREES)
        return {"trees": trees, "draft": os.path.relpath(self._draft.folder, trees)}

    def finish(self) -> None:
        assert self._draft
        for path, found in store.walk(self._draft.folder):
            is_folder = found.is_dir(follow_symlinks=False)
            self._draft.marks.setdefault(path, DIRECTORY if is_folder else self._tree)
        self._draft.finish()

    def close(self) -> None:
        if self._draft:
            self._draft.close()
