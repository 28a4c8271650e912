"""Keeping choosers and a restore from using one state directory at the same time."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from schedload._chooser.startup import NotYetError
from schedload._model.errors import UsageError

# A restore moves the old files into this folder, and renames it when it has finished.
BEING_REPLACED = "restore.old"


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
