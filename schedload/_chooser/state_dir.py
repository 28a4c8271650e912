"""Whether a chooser or a restore may use a state directory, and the marks there that say so."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from schedload._chooser.startup import NotYetError
from schedload._model.errors import UsageError
from schedload._system.files import PRIVATE, sync_path

# A restore moves the old files into this folder, and renames it when it has finished.
BEING_REPLACED = "restore.old"
# The folders in which a backup is made, and in which one is unpacked.
BEING_SAVED, UNPACKED = "backup.tmp", "restore.new"
# This empty file says that the store is in etcd, and that any chooser.db here is out of date.
USES_ETCD = "uses-etcd"


@contextmanager
def locked(folder: Path, how: int) -> Iterator[bool]:
    """Yield False if another process has the lock. Not every file system has such locks."""
    with ExitStack() as cleanups:
        is_free = True
        with suppress(OSError):  # Whoever then writes there says what is wrong.
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            cleanups.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, how | fcntl.LOCK_NB)
            except BlockingIOError:
                is_free = False
        yield is_free


@contextmanager
def used_by_chooser(folder: Path) -> Iterator[None]:
    with locked(folder, fcntl.LOCK_SH) as is_free:
        if not is_free:
            raise NotYetError(f"a backup is being restored into {folder}")
        if os.path.exists(folder / BEING_REPLACED):
            raise UsageError(
                f"a restore into {folder} was cut short; run `slchoosed --restore FILE` again"
            )
        yield


def remove_leftovers(folder: Path) -> None:
    """Remove what a backup or a restore was working on when it was killed."""
    for name in BEING_SAVED, UNPACKED:
        shutil.rmtree(folder / name, ignore_errors=True)


def mark_uses_etcd(folder: Path) -> None:
    if not os.path.exists(folder / USES_ETCD):
        with suppress(OSError):  # With etcd, a chooser serves even if it can write no file.
            (folder / USES_ETCD).touch(PRIVATE)
            sync_path(folder)


def check_needs_no_etcd(folder: Path) -> None:
    if os.path.exists(folder / USES_ETCD):
        raise UsageError(
            "this chooser's store is in etcd, but its configuration names none. Put `etcd:` back;"
            " or leave etcd with `slchoosed --restore FILE --replace`; or remove"
            f" {folder / USES_ETCD} to start without the holds, jobs and bookings in etcd"
        )
