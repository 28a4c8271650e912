"""A replica's own directory, whose files go to its submitter."""

import os
from collections.abc import Iterator

from schedload._jobs.wrapper.frames import CHUNK, FILE, FILE_DATA


def make() -> bytes:
    import tempfile

    return tempfile.mkdtemp(prefix=b"schedload-output-")


def as_frames(top: bytes) -> "Iterator[tuple[int, bytes]]":
    """Each entry has its mode and name. A mode of 0 means that it cannot be sent."""
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders + files):
            is_file = os.path.isfile(path)
            is_folder = os.path.isdir(path) and not os.path.islink(path)
            mode = (
                os.stat(path).st_mode if (is_file or is_folder) and os.access(path, os.R_OK) else 0
            )
            yield FILE, b"%o %s" % (mode, os.path.relpath(path, top))
            if is_file and mode:
                with open(path, "rb") as file:
                    for data in iter(lambda: file.read(CHUNK), b""):
                        yield FILE_DATA, data


def remove(top: bytes) -> None:
    import shutil

    shutil.rmtree(top, ignore_errors=True)
