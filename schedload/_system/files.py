"""Writing a file so that a crash leaves either the old contents or the new."""

from __future__ import annotations

import itertools
import os
import pwd
from contextlib import suppress
from pathlib import Path

PRIVATE, PUBLIC, PROGRAM = 0o600, 0o644, 0o755


def ids_of(user: str) -> tuple[int, int] | None:
    with suppress(KeyError):
        account = pwd.getpwnam(user)
        return account.pw_uid, account.pw_gid
    return None


def names_a_folder(name: str) -> bool:
    """By its spelling, such as `new/`. A Path drops that ending."""
    return os.path.basename(name) in ("", ".", "..")


def replace_file(
    path: Path, data: bytes, *, mode: int, owner: tuple[int, int] | None = None
) -> None:
    """Write, fsync and rename. The caller makes sure that it is the only writer."""
    draft = path.with_name(path.name + ".new")
    try:
        draft.unlink(missing_ok=True)
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            if owner and os.geteuid() == 0:
                os.fchown(file.fileno(), *owner)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        raise
    sync_path(path.parent)


def sync_path(path: Path | str) -> None:
    """Wait until the disk has a file, or a directory's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unused_bak_path(path: Path) -> Path:
    """Where to keep a copy of a file that is about to be replaced."""
    copies = (Path(f"{path}.{number}.bak") for number in itertools.count(1))
    return next(itertools.filterfalse(os.path.lexists, copies))


def unused_path(path: Path) -> Path:
    """The path itself, or if that exists, the same with a number."""
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(one for one in itertools.chain([path], numbered) if not os.path.lexists(one))
