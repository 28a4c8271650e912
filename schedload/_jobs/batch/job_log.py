"""A batch's output directory: each try's outputs, and the log from which a batch resumes."""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from schedload._jobs.batch.job_file import Line
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError, UsageError

LOG_NAME = "joblog.jsonl"
_HEADER = {"format": "schedload-joblog", "version": 1}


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


class EarlierTry(NamedTuple):
    outcome: str
    host: str


class JobLog:
    """Only one batch at a time can have it open. Close it."""

    def __init__(self, folder: Path, *, resume: bool) -> None:
        self.folder = folder
        self.path = folder / LOG_NAME
        self._ends: dict[tuple[str, int], list[EarlierTry]] = defaultdict(list)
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
        self._file.close()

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

    def _replay(self, rows: list[bytes]) -> list[StartEntry]:
        """Note how tries ended, and return the start entries that have no end."""
        unended: dict[str, StartEntry] = {}
        for number, row in enumerate(rows, 1):
            try:
                entry = json.loads(row)
                if number == 1:
                    written_as = {name: entry[name] for name in _HEADER}
                elif entry["event"] == "start":
                    unended[entry["output"]] = entry
                elif entry["event"] == "end":
                    unended.pop(entry["output"], None)
                    self._note(entry, entry["outcome"])
            except (ValueError, KeyError, TypeError):
                raise UsageError(
                    f"{self.path}, line {number}: damaged; mend or delete that line"
                ) from None
            if written_as != _HEADER:
                raise UsageError(f"{self.path} is in a format that needs a newer schedload")
        return list(unended.values())

    def _note(self, start: StartEntry, outcome: str) -> None:
        self._ends[start["command"], start["copy"]].append(EarlierTry(outcome, start["host"]))

    def _end_from_receipt(self, start: StartEntry) -> None:
        try:
            ending = Ending(self.receipt(start["output"]).read_bytes())
        except (OSError, ValueError):
            self.ended(start, "interrupted")
        else:
            self.ended(start, ending.outcome, ending)

    def _append(self, entry: Mapping[str, object]) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()

    def earlier_ends(self, line: Line) -> list[EarlierTry]:
        return self._ends.get((line.command, line.copy), [])

    def receipt(self, output: str) -> Path:
        return self.folder / f".{os.path.basename(output)}.ended"

    def new_output(self, line: Line) -> str:
        """The name for a try's files. None is ever overwritten, even if lines have moved."""
        names = (f"{line.number}.{attempt}" for attempt in itertools.count(1))
        return next(name for name in names if not (self.folder / f"{name}.out").exists())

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
        os.fsync(self._file.fileno())
        self._note(start, outcome)
        self.receipt(start["output"]).unlink(missing_ok=True)
