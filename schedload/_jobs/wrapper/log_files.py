"""Finding a job's output on this machine, and reading it. A `place` is a `LogPlace`."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from schedload._jobs.wrapper import kept
from schedload._jobs.wrapper.frames import CHUNK, ErrandFailed
from schedload._jobs.wrapper.job_io import log_sum

JOB_LOG = "joblog.jsonl"


def _gone(path: bytes) -> ErrandFailed:
    return ErrandFailed(
        f"the log {os.fsdecode(path)} has gone: it was deleted, moved or overwritten"
    )


@contextmanager
def _opened(path: bytes) -> "Iterator[IO[bytes]]":
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            yield file
    except FileNotFoundError:
        raise _gone(path) from None
    except OSError as error:
        raise ErrandFailed(f"cannot read {os.fsdecode(path)}: {error.strerror}") from None


def read_log(place: "dict[str, Any]", offset: int) -> bytes:
    """The next bytes, if there are any."""
    path, end = place["path"], place["end"]
    with _opened(path) as file:
        if "sum" in place:  # A file that is made after a deletion may get the same inode.
            is_same = log_sum(path, place["offset"], end) == place["sum"]
        else:
            is_same = str(os.fstat(file.fileno()).st_ino) == place["inode"]
        if not is_same:
            raise _gone(path)
        size = 16 * CHUNK if end is None else max(0, min(16 * CHUNK, end - offset))
        return os.pread(file.fileno(), size, offset) if os.path.isfile(path) else b""


def tail_offset(place: "dict[str, Any]", lines: int) -> int:
    """Where the last lines begin."""
    start: int = place["offset"]
    read_log(place, start)
    with _opened(place["path"]) as file:
        end: int = os.fstat(file.fileno()).st_size if place["end"] is None else place["end"]
        if not lines:
            return max(start, end)
        end -= 1  # A last line need not have its newline.
        while end > start:
            begins = max(start, end - CHUNK)
            pieces = os.pread(file.fileno(), end - begins, begins).rsplit(b"\n", lines)
            if len(pieces) > lines:
                return begins + len(pieces[0]) + 1
            lines, end = lines - len(pieces) + 1, begins
    return start


def _entries_of(job_id: str, folder: bytes) -> "list[dict[str, Any]]":
    wanted, path = f'"id": "{job_id}"'.encode(), os.path.join(folder, JOB_LOG.encode())
    if not os.path.exists(path):
        return []
    with _opened(path) as file:
        try:
            return [json.loads(line) for line in file if wanted in line and line.endswith(b"\n")]
        except ValueError:
            raise ErrandFailed(f"{os.fsdecode(path)} is damaged") from None


def batch_outputs(place: "dict[str, Any]", job_id: str) -> "tuple[list[dict[str, Any]], bool]":
    """The places of a batch's job's stdout and stderr, and whether they are whole.

    Only a job log can tell, since `--restart` moves the files, and gives their names to others.
    """
    uncollected = kept.output_places(job_id.encode()) if "kept_on" in place else []
    if uncollected:
        return uncollected, False
    folder = os.path.dirname(place["path"])
    for one in [folder, *glob.glob(glob.escape(folder) + b"/earlier.*")]:
        entries = _entries_of(job_id, one)
        if entries:
            stem = os.path.join(one, os.fsencode(os.path.basename(entries[0]["output"])))
            places, has_errors = [], os.path.exists(stem + b".err")  # People delete empty ones.
            for path in [stem + b".out", stem + b".err"][: 1 + has_errors]:
                with _opened(path) as file:
                    places.append(dict(place, path=path, inode=str(os.fstat(file.fileno()).st_ino)))
            return places, entries[-1]["event"] == "end"
    job_log = os.path.join(folder, JOB_LOG.encode())
    raise _gone(place["path"] if os.path.exists(job_log) else job_log)
