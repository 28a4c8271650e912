"""Making a tree of a directory as it is now, on this machine."""

from __future__ import annotations

import glob
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice

from schedload._client.api import ChooserApi
from schedload._jobs.job import Context, Sync, current_directory, with_sync
from schedload._jobs.sync.delivery import is_inside, others_path
from schedload._jobs.sync.listing import Listing, list_files
from schedload._jobs.wrapper import store, trees
from schedload._model.errors import RefusedError, UsageError, reason_of
from schedload._model.text import printable
from schedload._model.units import GB, brief

DEFAULT_LIMIT = GB
# Most file systems have a clock that ticks within this.
_TICK_SECONDS = 0.02
_MOST_LOOKED_AT = 50_000
_SWEEP = f"from {store.__name__} import sweep_in_background; sweep_in_background()"


class _InUse:
    """It keeps a tree for as long as a job's context has it."""

    def __init__(self, tree: str) -> None:
        weakref.finalize(self, store.use(trees.entry_of(tree)).close)


_in_use: weakref.WeakValueDictionary[bytes, _InUse] = weakref.WeakValueDictionary()


def _next_tick(top: str) -> int:
    """By the directory's own clock. Earlier changes have a smaller ctime, and later ones do not."""
    try:
        with tempfile.TemporaryFile(dir=top) as file:
            first = now = os.fstat(file.fileno()).st_ctime_ns
            give_up_at = time.monotonic() + _TICK_SECONDS
            while now == first and time.monotonic() < give_up_at:
                time.sleep(0.0005)
                os.utime(file.fileno())
                now = os.fstat(file.fileno()).st_ctime_ns
            return now
    except OSError:  # It is read-only.
        return time.time_ns() - 2 * 10**9


def _marks(listing: Listing, since: int) -> dict[bytes, str]:
    """A file of this very tick could change again and keep its signature, so its mark is new."""
    once = os.urandom(8).hex()
    return {
        path: trees.signature(status) + (once if status.st_ctime_ns >= since else "")
        if status
        else trees.DIRECTORY
        for path, status in listing.items()
    }


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _left_out(top: bytes, patterns: list[str], listing: Listing) -> Listing:
    """Ignored files that results may replace. One that is missed here is never replaced."""
    found: Listing = {}
    for pattern in patterns:
        head = os.fsencode(pattern.partition("**")[0].rstrip("/"))
        for start in glob.glob(head, root_dir=top, include_hidden=True) if head else [b""]:
            inside = (path for path, _ in store.walk(top, os.path.join(start, b"")))
            for path in start, *islice(inside, _MOST_LOOKED_AT):
                if path not in listing and store.matches(path, pattern):
                    with suppress(OSError):
                        found[path] = os.lstat(os.path.join(top, path))
    return found


def _make_tree(tree: str, top: bytes, marks: dict[bytes, str]) -> None:
    with closing(trees.Draft(tree)) as draft:
        for basis in trees.others_like(tree)[:1]:
            theirs = trees.read_index(basis)
            draft.build_on(
                basis, {path: one for path, one in theirs.items() if marks.get(path) == one}
            )
        for path in [path for path in marks if path not in draft.marks]:
            source, target = os.path.join(top, path), os.path.join(draft.folder, path)
            if marks[path] == trees.DIRECTORY:
                os.mkdir(target, 0o755)
            elif not _copy(source, target):
                continue
            draft.marks[path] = marks[path]
        draft.finish()


def _copy(source: bytes, target: bytes) -> bool:
    """Say whether it was still there."""
    try:
        shutil.copy2(source, target, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


def read_patterns(given: Sequence[str], top: str, directory: str) -> list[str]:
    """From the job's `directory`, as the user wrote them; returned from the `top` of the copy."""
    patterns = []
    for text in given:
        path = os.path.join(directory, text)
        is_real = path.startswith(os.path.join(real := os.path.realpath(top), ""))
        pattern = os.path.relpath(path, real if is_real else top)
        if not text or "\0" in text or pattern.split("/")[0] == "..":
            raise UsageError(f"a pattern to fetch must name files in {top}, not {brief(text)}")
        if not is_inside(os.fsencode(os.path.join(top, pattern)), os.fsencode(top)):
            raise UsageError(
                f"{brief(text)} leads out of {top} by a link, and a fetch stays inside"
            )
        patterns.append("**" if pattern == "." else pattern)
    return patterns


def synced(api: ChooserApi, context: Context, fetch: Sequence[str]) -> Context:
    """The same, in a copy of the current directory; or of its own, if that is elsewhere."""
    top = current_directory()
    if not is_inside(os.fsencode(context.cwd), os.fsencode(top)):
        top = context.cwd
    real = os.path.realpath(top)
    directory = os.path.join(top, os.path.relpath(os.path.realpath(context.cwd), real))
    patterns, since = read_patterns(fetch, top, directory), _next_tick(top)
    try:
        listing = list_files(os.fsencode(real), api.config.get("sync_limit", DEFAULT_LIMIT))
        marks = _marks(listing, since)
        tree = f"{_digest((socket.gethostname(), real))[:12]}-{_digest(marks)}"
        keeper = _in_use.get(entry := trees.entry_of(tree)) or _in_use.setdefault(
            entry, _InUse(tree)
        )
        others = _marks(_left_out(os.fsencode(real), patterns, listing), since)
        trees.write_marks(others_path(tree, its_name := _digest(others)), others)
        if not trees.is_whole(tree):
            _make_tree(tree, os.fsencode(real), marks)
    except OSError as error:
        what = os.fsdecode(error.filename2 or error.filename or top)
        raise RefusedError(printable(f"--sync cannot copy {what}: {reason_of(error)}")) from None
    if store.is_time_to_sweep():
        subprocess.run([sys.executable, "-Pc", _SWEEP], stdin=subprocess.DEVNULL, check=False)
    sync = Sync(tree=tree, top=top, others=its_name, patterns=patterns, fetches_here=True)
    return with_sync(context, sync, os.path.normpath(directory))._replace(keeper=keeper)


def resolved_log(sync: Sync, path: str) -> str:
    """With its links followed, so that a host can tell whether it is in the copy."""
    real, top = os.path.realpath(path), os.path.realpath(sync["top"])
    if is_inside(os.fsencode(real), os.fsencode(top)):
        return os.path.join(sync["top"], os.path.relpath(real, top))
    return real if path.startswith(os.path.join(sync["top"], "")) else path


def keep_for(sync: Sync, entry: str) -> None:
    """Keep its tree while this entry of the spool is there. Raises RefusedError and OSError."""
    with store.use(folder := trees.entry_of(sync["tree"])), suppress(FileExistsError):
        if not trees.is_whole(sync["tree"]):
            raise RefusedError(f"its copy of {sync['top']} has been removed; submit it afresh")
        os.symlink(os.fsencode(entry), folder + b"/for-" + os.fsencode(os.path.basename(entry)))
