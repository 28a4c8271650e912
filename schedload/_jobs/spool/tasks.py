"""The tasks of detached work. Each try is in the spool's entry, on disk, before it can begin."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.backlog import kind_of
from schedload._jobs.batch.job_log import StartEntry, marker_of
from schedload._jobs.batch.line_task import LineTask
from schedload._jobs.job import Job, warn
from schedload._jobs.plans.updates import Updates
from schedload._jobs.spool.collecting import Collected
from schedload._jobs.spool.entry import Journal
from schedload._jobs.spool.finding import Finding
from schedload._jobs.streams import Streams
from schedload._jobs.wrapper.job_io import Log
from schedload._model import keywords
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError, reason_of
from schedload._model.job_ids import try_number

if TYPE_CHECKING:
    from schedload._model.messages import Waiting

_NOT_FOR_ROUNDS = [row.name for row in keywords.TABLE if not row.batch]


class Spooled(Task):
    """Call `keep_in` before it is added."""

    _line_number: int | None = None
    # The size of the entry with the try that is about to begin; 0 if that could not be written.
    _noted_to = 0
    # The last event about it, of an earlier process.
    _event: dict[str, Any] | None = None

    def keep_in(self, journal: Journal, updates: Updates, event: dict[str, Any] | None) -> None:
        self._journal, self._updates, self._event = journal, updates, event
        self.kind = kind_of(self)
        if event:
            self.starts, self.tries = event["starts"], event["tries"]
            self.failures, self.failed_on = event["failures"], event["failed_on"]
            self.recalled = event if event["event"] == "start" else None

    def _note(self, event: str, job_id: str, **more: object) -> bool:
        counts = {"starts": self.starts, "tries": self.tries, "failures": self.failures}
        about = {"event": event, "id": job_id, "line": self._line_number}
        return self._journal.add(about | counts | {"failed_on": self.failed_on} | more)

    def _note_try(self, attempt: Attempt, output: str | None = None) -> None:
        copies = [
            {"host": one.host, "address": one.address, "start": _without_log(one.start)}
            for one in attempt.copies
        ]
        is_noted = self._note(
            "start", attempt.id, starts=self.starts + 1, copies=copies, output=output
        )
        self._noted_to = self._journal.size if is_noted else 0

    def _note_result(self, attempt: Attempt, result: str) -> None:
        starts = try_number(attempt.id, self.request.get("batch"))
        self._note("end", attempt.id, starts=starts, result=result)

    def _sync(self) -> None:
        """One wait for the disk serves all the tries that were confirmed together."""
        error = None if self._noted_to else self._journal.error
        try:
            self._journal.sync(self._noted_to)
        except OSError as at_sync:
            error = at_sync
        if error:
            why = f"cannot write {self._journal.path}: {reason_of(error)}"
            raise RefusedError(why, cause="no_store")


def _without_log(start: Any) -> dict[str, Any]:
    return {key: value for key, value in start.items() if key != "log"}


class SpooledJob(Spooled):
    """Its runner writes its log. The end of its last try is noted as its plan's."""

    # Its last warning, which says why it waits; and whether it has been in line or has started.
    trouble = ""
    has_news = False

    def __init__(self, job: Job, request: dict[str, Any]) -> None:
        super().__init__(job, request)
        self.number = 0
        self.suits_rounds = all(request.get(name) is None for name in _NOT_FOR_ROUNDS)

    def warn(self, message: object) -> None:
        self.trouble = str(message)
        if run := self._updates.listed.get(self.job.id):
            self._updates.changed(run)

    def waits(self, progress: Waiting | None) -> None:
        self.has_news |= bool(progress and "place" in progress)

    def confirming(self, attempt: Attempt) -> None:
        self._note_try(attempt)

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        self._sync()
        return [Streams(None, len, len) for _ in attempt.copies]

    def started(self, attempt: Attempt) -> None:
        self.has_news, self.trouble = True, ""

    def find(self, attempt: Attempt) -> None:
        Finding(attempt, self._updates, None, attempt.found)

    def ended(self, attempt: Attempt) -> None:
        if attempt.is_to_be_retried or not attempt.has_begun:
            self._note_result(attempt, "again")
        elif self.job.has_results_to_fetch:
            self.warn("it has ended, and its results are being fetched")

    def fetched(self, notes: list[str]) -> None:
        """They go into the spool's log, and into its own, which has been fetched too."""
        for note in notes:
            warn(f"{self.job.id}: {note}")
            with suppress(OSError), closing(Log(self.job.log_path(0) or b"")) as log:
                log.note(os.fsencode(note))


class SpooledLine(Spooled, LineTask):
    """Its runner writes its files: in the batch's directory, or else where they are collected."""

    _output = ""
    _collected: Collected

    def keep_in(self, journal: Journal, updates: Updates, event: dict[str, Any] | None) -> None:
        super().keep_in(journal, updates, event)
        self._line_number = self.line.number

    def has_work_left(self) -> bool:
        if not (event := self._event):
            return super().has_work_left()
        self.batch.has_started_any = True
        if event.get("result") == "ok":
            self.batch.note_success(self)
            self.batch.tally.skipped += not self.starts  # In the batch that this one reruns.
        elif event.get("result") == "failed":
            self.batch.give_up(self, None)
        return event.get("result") in (None, "again")

    def confirming(self, attempt: Attempt) -> bytes:
        log = self.batch.log
        self._output = log.next_output(self.line)
        self._note_try(attempt, self._output)
        return os.fsencode(log.absolute_path(self._output) + ".out")

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        self._sync()
        log, stem = self.batch.log, self.batch.log.absolute_path(self._output) + "."
        self._note_start(attempt, self._output)
        attempt.outputs = (
            os.fsencode(marker_of(str(log.folder), self.batch.plan.id)),
            os.fsencode(stem),
        )
        self._collected = Collected(stem, self.job.context.umask)
        self._streams = Streams(None, len, len, open_file=self._collected.open_file)
        return [self._streams]

    def find(self, attempt: Attempt) -> None:
        if self._streams:
            self._collected.drop()
            self._streams = None
        else:
            self._recall(attempt)
        self._collected = Collected(
            self.batch.log.absolute_path(self._output) + ".", self.job.context.umask
        )
        Finding(attempt, self._updates, self._collected, attempt.found)

    def _recall(self, attempt: Attempt) -> None:
        assert self._event
        self._output = self._event["output"]
        start: StartEntry | None = self.batch.log.unseen_try(self.line)
        host = attempt.copies[0].host
        if not start or start.get("id") != attempt.id:
            start = self.batch.log.start_entry(self.line, host, self._output, attempt.id)
        self._start = start
        self.batch.note_running(1)

    def ended(self, attempt: Attempt) -> None:
        collected, ending = self._collected, attempt.copies[0].ending
        collected.error = collected.error or self._close_output()
        collected.finish()
        error = collected.error
        if error:
            attempt.receipt = None  # Its host keeps the output.
            where = f"it is still in ~/.local/state/schedload/kept on {attempt.copies[0].host}"
            error = RefusedError(f"{reason_of(error)}; {where}")
        elif isinstance(ending, Ending) and ending.is_unsaved and not collected.was_sent:
            error = RefusedError(ending.message)
        self._note_end(attempt, error)
        if attempt.has_begun:
            self._note_result(attempt, self._result(attempt))
        if not self.batch.tally.running:
            self.batch.log.close()

    def _result(self, attempt: Attempt) -> str:
        if self.is_ok or self.has_failed:
            return "ok" if self.is_ok else "failed"
        return "again" if attempt.is_to_be_retried else "unfinished"

    def done(self, attempt: Attempt) -> None:
        super().done(attempt)
        if not (attempt.has_begun or self.batch.is_stopping):
            self._note_result(attempt, self._result(attempt))

    def never_starts(self) -> None:
        self._note("end", self.job.id, result="unfinished")
