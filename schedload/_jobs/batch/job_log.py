"""A batch's output directory: each try's outputs, and the log from which a batch resumes."""

from __future__ import annotations

import fcntl
import io
import itertools
import json
import os
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from schedload._jobs.attempt import Place
from schedload._jobs.batch.job_file import Line
from schedload._jobs.job import warn
from schedload._jobs.streams import writer
from schedload._jobs.wrapper.log_files import JOB_LOG
from schedload._model.endings import INTERRUPTED, Ending
from schedload._model.errors import RefusedError, UsageError
from schedload._model.stored import IfPresent, OneOf, OrElse, OrNone, read_json_lines

# A detached batch's messages.
MESSAGES = "batch.log"
_MARKER = ".detached-"
_HEADER = {"format": "schedload-joblog", "version": 1}
_RUNNER = {"namespace": str, "uid": int, "pid": int, "born": int, "address": OrNone(str)}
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
    "runner": IfPresent(_RUNNER),
}
_END = {
    "outcome": str,
    "status": OrElse(OrNone(int), None),
    "elapsed": OrElse(OrNone(float), None),
    "sizes": IfPresent([int]),
}
_ENTRY = OneOf("event", {"start": _START, "end": _START | _END})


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
    runner: NotRequired[dict[str, Any]]


class EarlierTry(NamedTuple):
    outcome: str
    host: str
    output: str
    status: int | None
    # A log of the first release has no ids.
    id: str | None
    address: str | None


def _identity(command: str, copy: int, name: str | None) -> Hashable:
    """What tells a job from the others, wherever its line is moved."""
    return command, name or copy


def _identity_of(entry: Mapping[str, Any]) -> Hashable:
    return _identity(entry["command"], entry["copy"], entry.get("name"))


def marker_of(folder: str, batch: str) -> str:
    """A file that shows that a detached batch has the folder, and which hosts share it."""
    return os.path.join(folder, _MARKER + batch)


def batches_marked_in(folder: str) -> list[str]:
    return [path.name.removeprefix(_MARKER) for path in Path(folder).glob(_MARKER + "*")]


class JobLog:
    """Only one batch at a time can have it open. Close it. Its methods may raise OSError."""

    def __init__(self, folder: Path, *, resume: bool = False, restart: bool = False) -> None:
        self.folder, self.path = folder, folder / JOB_LOG
        self._absolute = os.path.join(os.getcwd(), folder)
        self._ends: dict[Hashable, list[EarlierTry]] = defaultdict(list)
        # For each job, its last try if nobody has seen that end.
        self._unseen: dict[Hashable, StartEntry] = {}
        self._error: OSError | None = None
        # Where `restart` has put the earlier run.
        self.set_aside: Path | None = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not self.path.is_file():  # Reading it might never end.
                raise UsageError(f"{self.path} is not a regular file; name another --output-dir")
            self._file = open(self.path, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UsageError(
                f"cannot write {self.path}: {error.strerror}; name another --output-dir"
            ) from None
        try:
            self._lock_and_load(resume=resume, restart=restart)
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        """A later entry opens it again, with no lock. A spool may have very many batches."""
        self._file.close()

    def _lock_and_load(self, *, resume: bool, restart: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RefusedError(f"another batch is using {self.path}") from None
        self._file.seek(0)
        text = self._file.read()
        *rows, torn = text.split(b"\n")
        if len(rows) > 1 and not (resume or restart):
            raise UsageError(
                f"{self.folder} holds an earlier run; add --resume to skip the jobs that it"
                " finished, or --restart to run them all afresh"
            )
        outputs = self._replay(rows)
        if restart and len(rows) > 1:
            self._set_aside(text, outputs)
            rows, torn = [], text
        self._file.truncate(len(text) - len(torn))
        if not rows:
            self._append(_HEADER)
            # After a restart these may still run. Their results are not this run's.
            for start in list(self._unseen.values()):
                self.ended(start, INTERRUPTED)
        for start in list(self._unseen.values()):
            if start["event"] == "start" and os.path.exists(self.receipt(start["output"])):
                self.settle(start)

    def _replay(self, rows: list[bytes]) -> set[str]:
        """Note how tries ended, and return the names of their outputs."""
        try:
            entries = list(read_json_lines(rows, _HEADER, _ENTRY, str(self.path), warn))
        except UsageError as error:
            raise UsageError(f"cannot read {self.path}: {error}") from None
        for entry in filter(None, (entry for _, entry in entries)):
            if "sizes" in entry and self._was_cut_short(entry):
                entry["outcome"] = INTERRUPTED
            self._note(entry)
        return {entry["output"] for _, entry in entries if entry}

    def _was_cut_short(self, end: Mapping[str, Any]) -> bool:
        """As when the machine has crashed. A file that was changed or removed later was not."""
        for size, path in zip(end["sizes"], self._files(end["output"]), strict=False):
            with suppress(OSError):
                status = os.stat(path)
                if status.st_size < size and status.st_mtime <= end["time"] + 0.001:
                    return True
        return False

    def _files(self, output: str) -> list[str]:
        return [f"{self.output_path(output)}.{kind}" for kind in ("out", "err")]

    def _note(self, entry: Any) -> None:
        job = _identity_of(entry)
        if entry.get("status") is None:
            self._unseen[job] = entry
        else:
            self._unseen.pop(job, None)
        if entry["event"] == "end":
            # A try with no status lost its link, whatever its outcome was called.
            is_lost = entry["status"] is None and entry["outcome"] == "failed"
            outcome = INTERRUPTED if is_lost else entry["outcome"]
            place = entry.get("id"), entry.get("runner", {}).get("address")
            self._ends[job].append(
                EarlierTry(outcome, entry["host"], entry["output"], entry["status"], *place)
            )

    def _set_aside(self, text: bytes, outputs: set[str]) -> None:
        """The folder may hold other files too. The log is copied, since its file has our lock."""
        places = (self.folder / f"earlier.{number}" for number in itertools.count(1))
        self.set_aside = aside = next(place for place in places if not place.exists())
        aside.mkdir()
        (aside / JOB_LOG).write_bytes(text)
        names = [f"{os.path.basename(one)}.{kind}" for one in outputs for kind in ("out", "err")]
        for name in [*names, MESSAGES, *(f".{os.path.basename(one)}.ended" for one in outputs)]:
            with suppress(FileNotFoundError):
                os.rename(self.folder / name, aside / name)
        self._ends.clear()

    def settle(self, start: StartEntry) -> None:
        """A try that was not seen to end has gone. It counts only if all its output arrived."""
        path = self.receipt(start["output"])
        try:
            if start["event"] == "start":
                self._end_by_receipt(start, path)
        except ValueError:
            warn(f"the receipt {path} is damaged, so its job counts as interrupted")
            self.ended(start, INTERRUPTED)
        else:
            Path(path).unlink(missing_ok=True)
        self._unseen.pop(_identity_of(start), None)

    def _end_by_receipt(self, start: StartEntry, path: str) -> None:
        try:
            ending = Ending(Path(path).read_bytes())
            sizes = zip(ending.sizes, self._files(start["output"]), strict=False)
            is_whole = all(size <= os.path.getsize(file) for size, file in sizes)
        except OSError:
            self.ended(start, INTERRUPTED)
        else:
            self.ended(start, ending.outcome if is_whole else INTERRUPTED, ending)

    def _append(self, entry: Mapping[str, object]) -> None:
        """After a failure nothing more is written, so that only the last line can be torn."""
        if self._error:
            raise self._error
        try:
            if self._file.closed:
                self._file = io.FileIO(self.absolute_path(JOB_LOG), "a")
            writer(self._file)(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            error.filename, self._error = str(self.path), error
            raise

    def earlier_ends(self, line: Line) -> list[EarlierTry]:
        return self._ends.get(_identity(line.command, line.copy, line.name), [])

    def places(self, line: Line) -> list[Place]:
        """Of its tries that have ended."""
        return [
            Place(end.id, 0, end.host, end.address) for end in self.earlier_ends(line) if end.id
        ]

    def unseen_try(self, line: Line) -> StartEntry | None:
        """One that may still run. Once it has gone, `settle` it."""
        return self._unseen.get(_identity(line.command, line.copy, line.name))

    def receipt(self, output: str) -> str:
        return f"{self._absolute}/.{os.path.basename(output)}.ended"

    def output_path(self, output: str) -> str:
        return f"{self.folder}/{output}"

    def absolute_path(self, name: str) -> str:
        return f"{self._absolute}/{name}"

    def next_output(self, line: Line) -> str:
        """The name that `open_outputs` is likely to use."""
        names = (f"{line.name or line.number}.{number}" for number in itertools.count(1))
        return next(
            one for one in names if not os.access(self.absolute_path(one + ".out"), os.F_OK)
        )

    def open_outputs(self, line: Line) -> tuple[str, io.FileIO, io.FileIO]:
        """The name for a try's files, and those. None is overwritten, even if lines have moved."""
        for number in itertools.count(1):
            output = f"{line.name or line.number}.{number}"
            with suppress(FileExistsError):
                stdout = io.FileIO(self.output_path(output) + ".out", "x")
                break
        try:
            return output, stdout, io.FileIO(self.output_path(output) + ".err", "w")
        except OSError:
            stdout.close()
            raise

    def start_entry(self, line: Line, host: str, output: str, job_id: str) -> StartEntry:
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
        return entry

    def started(
        self, line: Line, host: str, output: str, job_id: str, runner: dict[str, Any] | None = None
    ) -> StartEntry:
        entry = self.start_entry(line, host, output, job_id)
        if runner:
            entry["runner"] = {name: runner.get(name) for name in _RUNNER}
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
        if ending and any(ending.sizes):
            entry["sizes"] = ending.sizes
        self._append(entry)
        self._note(entry)
