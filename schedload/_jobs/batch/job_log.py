"""A batch's output directory: each try's outputs, and the log from which a batch resumes."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from schedload._jobs.batch.job_file import Line
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError, UsageError
from schedload._model.stored import IfPresent, OneOf, OrElse, OrNone, read_json_lines
from schedload._system.program import complain

LOG_NAME = "joblog.jsonl"
_HEADER = {"format": "schedload-joblog", "version": 1}
_START = {
    "event": str,
    "time": OrElse(float, 0),
    "line": OrElse(int, 0),
    "command": str,
    "copy": int,
    "host": OrElse(str, ""),
    "output": str,
    "id": IfPresent(str),
    "name": IfPresent(str),
}
_END = {"outcome": str, "status": OrElse(OrNone(int), None), "elapsed": OrElse(OrNone(float), None)}
_ENTRY = OneOf("event", {"start": _START, "end": _START | _END})
# The log is synced at most this often. A job's receipt is deleted only once its end is synced.
_SYNC_SECONDS = 0.25

_warn = partial(complain, "rschedule")


class StartEntry(TypedDict):
    """A line of the log. An `end` entry repeats it, and adds `outcome`, `status` and `elapsed`."""

    event: str
    time: float
    line: int
    command: str
    copy: int
    host: str
    output: str
    id: str
    name: NotRequired[str]


class EarlierTry(NamedTuple):
    outcome: str
    host: str
    output: str
    status: int | None


class JobLog:
    """Only one batch at a time can have it open. Entries are written by `flush`. Close it."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = folder
        self.path = folder / LOG_NAME
        self._ends: dict[tuple[str, int], list[EarlierTry]] = defaultdict(list)
        self._absolute = os.path.join(os.getcwd(), folder)
        self._unsynced: list[str] = []
        self._sync_at = 0.0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = open(self.path, "a+b")  # noqa: SIM115
        except OSError as error:
            raise UsageError(
                f"cannot write {self.path}: {error.strerror}; name another --output-dir"
            ) from None
        try:
            self._lock_and_load(resume=resume)
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        with self._file:
            self._sync_at = 0
            self.flush()

    def flush(self) -> None:
        self._file.flush()
        if self._unsynced and time.monotonic() >= self._sync_at:
            os.fsync(self._file.fileno())
            while self._unsynced:
                with suppress(FileNotFoundError):
                    os.unlink(self.receipt(self._unsynced.pop()))
            self._sync_at = time.monotonic() + _SYNC_SECONDS

    def _lock_and_load(self, *, resume: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(f"another batch is using {self.path}") from None
        self._file.seek(0)
        *rows, torn = self._file.read().split(b"\n")
        if len(rows) > 1 and not resume:
            raise UsageError(
                f"{self.folder} holds an earlier run; add --resume to go on with it,"
                " or remove it to start again"
            )
        unended = self._replay(rows)
        self._file.truncate(self._file.tell() - len(torn))
        if not rows:
            self._append(_HEADER)
        for start in unended:
            self._end_from_receipt(start)
        self.flush()

    def _replay(self, rows: list[bytes]) -> list[StartEntry]:
        """Note how tries ended, and return the start entries that have no end."""
        unended: dict[str, StartEntry] = {}
        try:
            entries = list(read_json_lines(rows, _HEADER, _ENTRY, str(self.path), _warn))
        except UsageError as error:
            raise UsageError(f"cannot read {self.path}: {error}") from None
        for _, entry in entries:
            if entry and entry["event"] == "start":
                unended[entry["output"]] = entry
            elif entry:
                unended.pop(entry["output"], None)
                self._note(entry)
        return list(unended.values())

    def _note(self, end: Mapping[str, Any]) -> None:
        earlier = EarlierTry(end["outcome"], end["host"], end["output"], end["status"])
        self._ends[end["command"], end["copy"]].append(earlier)

    def _end_from_receipt(self, start: StartEntry) -> None:
        path = self.receipt(start["output"])
        try:
            ending = Ending(Path(path).read_bytes())
        except OSError:
            self.ended(start, "interrupted")
        except ValueError:
            _warn(f"the receipt {path} is damaged, so its job counts as interrupted")
            self.ended(start, "interrupted")
            self._unsynced.remove(start["output"])  # Keep the receipt.
        else:
            self.ended(start, ending.outcome, ending)

    def _append(self, entry: Mapping[str, object]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")

    def earlier_ends(self, line: Line) -> list[EarlierTry]:
        return self._ends.get((line.command, line.copy), [])

    def receipt(self, output: str) -> str:
        return f"{self._absolute}/.{os.path.basename(output)}.ended"

    def output_path(self, output: str) -> str:
        return f"{self.folder}/{output}"

    def new_output(self, line: Line) -> str:
        """The name for a try's files. None is ever overwritten, even if lines have moved."""
        names = (f"{line.name or line.number}.{attempt}" for attempt in itertools.count(1))
        return next(name for name in names if not os.path.exists(f"{self.folder}/{name}.out"))

    def open_outputs(self, output: str) -> tuple[int, int]:
        path, flags = self.output_path(output), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        stdout = os.open(path + ".out", flags, 0o666)
        try:
            return stdout, os.open(path + ".err", flags, 0o666)
        except OSError:
            os.close(stdout)
            raise

    def started(self, line: Line, host: str, output: str, job_id: str) -> StartEntry:
        entry = StartEntry(
            event="start",
            time=round(time.time(), 3),
            line=line.number,
            command=line.command,
            copy=line.copy,
            host=host,
            output=output,
            id=job_id,
        )
        if line.name:
            entry["name"] = line.name
        self._append(entry)
        return entry

    def ended(self, start: StartEntry, outcome: str, ending: Ending | None = None) -> None:
        entry = {
            **start,
            "event": "end",
            "time": round(time.time(), 3),
            "outcome": outcome,
            "status": ending and ending.status,
            "elapsed": ending and round(ending.elapsed, 3),
        }
        self._append(entry)
        self._note(entry)
        self._unsynced.append(start["output"])
