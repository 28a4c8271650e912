"""What `--sync` takes of a directory: all that git does not ignore, within a limit."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from schedload._jobs.wrapper import kept
from schedload._model.errors import UsageError
from schedload._model.text import counted, printable
from schedload._model.units import format_size

MOST_FILES = 200_000
_PARTS_NAMED = 5
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")

# By path. A directory has None, and comes before what is in it.
Listing = dict[bytes, os.stat_result | None]


def _git(folder: bytes, *words: str) -> subprocess.CompletedProcess[bytes]:
    # Inside a git hook, these name a repository by a relative path.
    located = "GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"
    env = {name: value for name, value in os.environ.items() if name not in located}
    try:
        argv = ["git", *words]
        return subprocess.run(argv, cwd=folder, env=env, input=b"", capture_output=True)
    except FileNotFoundError:
        raise UsageError("--sync needs git here, to tell which files it ignores") from None


def _ignored_in(folder: bytes, *options: str) -> set[bytes]:
    done = _git(folder, *options, *_LIST_IGNORED)
    if done.returncode:
        said = printable(os.fsdecode(done.stderr).partition("\n")[0])
        raise UsageError(f"git cannot tell --sync what it ignores in {os.fsdecode(folder)}: {said}")
    paths = [path.rstrip(b"/") for path in done.stdout.split(b"\0")[:-1]]
    # git also lists a directory that has only ignored files, and then those. A job may need it.
    return set(paths).difference(map(os.path.dirname, paths))


def _ignored_without_a_repository(folder: bytes) -> set[bytes]:
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "--bare", "--template=", empty)
        return _ignored_in(folder, f"--git-dir={empty}", "--work-tree=.")


def _is_inside_a_repository(top: bytes) -> bool:
    """Not if that one ignores all of it, as one for the dot files of a home does."""
    if not any((folder / ".git").exists() for folder in Path(os.fsdecode(top)).parents):
        return False
    return _git(top, "check-ignore", "--quiet", ".").returncode != 0


def list_files(top: bytes, most_bytes: float) -> Listing:
    """`top` has no link in it. Raises UsageError and OSError."""
    listing: Listing = {}
    own_state = os.path.realpath(kept.state_places(b"")[0])  # It has the trees, and tokens.
    # Each with the paths that git ignores, if git has been asked about it.
    folders = [(b"", _ignored_in(top) if _is_inside_a_repository(top) else None)]
    while folders and len(listing) <= MOST_FILES:
        below, ignored = folders.pop()
        folder = os.path.join(top, below)
        entries = {entry.name: entry for entry in os.scandir(folder)}
        if entries.pop(b".git", None):
            ignored = {below + path for path in _ignored_in(folder)}
        elif ignored is None and b".gitignore" in entries:
            ignored = {below + path for path in _ignored_without_a_repository(folder)}
        for name, entry in entries.items():
            path = below + name
            if (ignored and path in ignored) or entry.path == own_state:
                continue
            if entry.is_dir(follow_symlinks=False):
                listing[path] = None
                folders.append((path + b"/", ignored))
            elif entry.is_symlink() or entry.is_file():
                try:
                    listing[path] = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
    _check_size(top, listing, most_bytes)
    return listing


def _check_size(top: bytes, listing: Listing, most_bytes: float) -> None:
    def largest(amounts: dict[bytes, int], shown: Callable[[int], str]) -> str:
        parts: Counter[bytes] = Counter()
        for path, amount in amounts.items():
            parts[b"".join(path.partition(b"/")[:2])] += amount
        named = (f"{os.fsdecode(one)} ({shown(n)})" for one, n in parts.most_common(_PARTS_NAMED))
        return f"Its largest parts are {', '.join(named)}. List some in .gitignore"

    sizes = {path: status.st_size for path, status in listing.items() if status}
    if len(listing) > MOST_FILES:
        parts = largest(dict.fromkeys(listing, 1), lambda count: counted(count, "file"))
        problem = f"over {MOST_FILES:,} files, which is the most that --sync takes. {parts}"
    elif (total := sum(sizes.values())) > most_bytes:
        problem = (
            f"{format_size(total)}, and --sync takes at most {format_size(most_bytes)}."
            f" {largest(sizes, format_size)}, or raise sync_limit in client.yaml"
        )
    else:
        return
    raise UsageError(printable(f"{os.fsdecode(top)} has {problem}"))
