"""`Client.submit`: a batch that grows while it runs, with a future for each job.

One thread dispatches. It ends when nothing is left and the idle logins have closed.
"""

from __future__ import annotations

import heapq
import itertools
import os
import resource
import subprocess
import threading
import traceback
from collections.abc import Mapping
from concurrent import futures
from copy import copy
from functools import partial
from time import monotonic
from types import FunctionType
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._client.requests import check_names
from schedload._jobs.batch.attempt import Attempt
from schedload._jobs.batch.backlog import Task
from schedload._jobs.batch.dispatch import Dispatcher
from schedload._jobs.batch.logins import Opened
from schedload._jobs.command import Command, CompletedJob
from schedload._jobs.job import Context
from schedload._jobs.launch import MAX_FAILED_STARTS, given_up, no_other_host
from schedload._jobs.library import JOB_KEYWORDS, read_job
from schedload._jobs.streams import Streams
from schedload._model import keywords
from schedload._model.errors import Error, NoHostError, RefusedError, UnavailableError, UsageError
from schedload._model.units import FOREVER
from schedload._system.ids import new_id

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv
    from schedload._jobs.streams import Sink


_NOT_FOR_SUBMIT = {"max_jobs", *(row.name for row in keywords.TABLE if not row.batch)}
# The other keywords may decide whether a job fits. The backlog reads those that shape it.
_NO_BEARING = {
    *("comment", "program", "job", "wait", "priority", "size"),
    *(row.name for row in keywords.TABLE if row.shapes),
}
# A job on a host of its own costs three pipes. Half of the descriptors are kept for those.
_DESCRIPTORS_A_JOB = 8
_SPARE_DESCRIPTORS = 64
# TERM and KILL take 2 s. A job on a silent host is not waited for.
_CLOSING_SECONDS = 10


def check_keywords(given: Mapping[str, Any]) -> None:
    check_names(given, JOB_KEYWORDS)
    for name in _NOT_FOR_SUBMIT.intersection(given):
        if given[name] is not None:
            raise UsageError(f"{name} is not for a submitted job; Client.run takes it")


def _likeness(value: object) -> object:
    """A lambda in a loop is a new function each time, but mostly the same one."""
    if not isinstance(value, FunctionType):
        return value
    return id(value.__code__), value.__defaults__, list(map(id, value.__closure__ or ()))


class JobFuture(futures.Future[CompletedJob]):
    """It stays pending until its job has ended, so that `cancel` works on a running job too."""

    def __init__(self, job_id: str) -> None:
        super().__init__()
        self.job_id = job_id
        # Known once the job has started.
        self.hostname: str | None = None

    def running(self) -> bool:
        return self.hostname is not None and not self.done()


class _Submission:
    def __init__(self, command: Command, request: dict[str, Any]) -> None:
        self.command = command
        kind = [(name, _likeness(request[name])) for name in sorted(request.keys() - _NO_BEARING)]
        self.kind = repr(kind), command.job.timeout
        self.future = JobFuture(command.job.id)
        self.deadline = monotonic() + request["wait"]
        # The latest try at it.
        self.attempt: Attempt | None = None
        # Why its output could not be written.
        self.error: OSError | None = None


class Submitted(Dispatcher):
    """`add`, `wait` and `close` are for any thread."""

    def __init__(self, api: ChooserApi) -> None:
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        super().__init__(api, max(1, descriptors // _DESCRIPTORS_A_JOB))
        self._files_left = max(0, descriptors // 2 - _SPARE_DESCRIPTORS)
        self._api, self._pid = api, os.getpid()
        self._numbers = itertools.count()
        self._context: Context | None = None
        # This guards `_files_left` and the next three, and is notified when nothing is unsettled.
        self._lock = threading.Condition()
        self._unsettled: dict[Task, _Submission] = {}
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self._cancelled: set[Task] = set()
        self._deadlines: list[tuple[float, Task]] = []

    @property
    def is_inherited(self) -> bool:
        """A forked child has none of its threads."""
        return self._pid != os.getpid()

    def add(self, argv: Argv, given: Mapping[str, Any]) -> JobFuture:
        check_keywords(given)
        has_input = given.get("stdin") is not None or given.get("input") is not None
        given = given if has_input else {**given, "stdin": subprocess.DEVNULL}
        command, request = read_job(self._api, argv, given)
        job, submission = command.job, _Submission(command, request)
        job.has_input = command.streams.stdin is not None
        last = self._context  # Read once, since another thread may replace it.
        if last and last == job.context:  # Thousands may wait, so keep one copy.
            job.context = last
        self._context = job.context
        task = Task(next(self._numbers), request, submission.kind)
        try:
            task.check()
            with self._lock:
                if self._is_closed or self._api.choosers.is_closed:
                    raise UsageError("this Client is closed")
                if command.file_count > self._files_left:
                    raise RefusedError(
                        "too many submitted jobs have files open; wait for some, raise `ulimit -n`,"
                        " or have the command open its own"
                    )
                self._files_left -= command.file_count
                self._unsettled[task] = submission
                self._events.put(partial(self._admit, task))
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._run, name="schedload submit", daemon=True
                    )
                    self._thread.start()
        except Error:
            command.close()
            raise
        submission.future.add_done_callback(partial(self._note_if_cancelled, task))
        return submission.future

    def wait(self) -> None:
        """Until every job has ended, those that the futures' callbacks submit included."""
        if not self.is_inherited:
            with self._lock:
                self._lock.wait_for(lambda: not self._unsettled)

    def close(self) -> None:
        """Cancel every job, and return once they have ended."""
        if self.is_inherited:
            return
        with self._lock:
            self._is_closed, thread, unsettled = True, self._thread, list(self._unsettled.values())
        for submission in reversed(unsettled):  # Or each would make way for the next.
            submission.future.cancel()
        self._events.put(lambda: None)
        if thread and thread is not threading.current_thread():
            thread.join(_CLOSING_SECONDS)

    def _note_if_cancelled(self, task: Task, future: futures.Future[Any]) -> None:
        if future.cancelled():
            self._events.put(partial(self._cancelled.add, task))

    # In the dispatcher's thread

    def _run(self) -> None:
        try:
            while self._goes_on():
                self._cancelled.intersection_update([*filter(self._call_off, self._cancelled)])
                seconds = min(self._hurry_overdue(), self._holds.keep_up())
                self._logins.flush()
                self._take_events(seconds)
        except BaseException as error:  # Nobody must be left waiting for a thread that has died.
            with self._lock:
                self._is_closed = True
            self._logins.close()
            self._holds.stop()
            for attempt in self._holds.holding:
                attempt.release(self._api)
            for task in list(self._unsettled):
                self._settle(task, error)
            raise

    def _goes_on(self) -> bool:
        with self._lock:
            if self._unsettled or (self._logins.are_open and not self._is_closed):
                return True
            self._holds.close()
            self._logins.close()
            self._deadlines.clear()
            self._thread = None
            return False

    def _admit(self, task: Task) -> None:
        self._backlog.add(task)
        if (deadline := self._unsettled[task].deadline) < FOREVER:
            heapq.heappush(self._deadlines, (deadline, task))

    def _hurry_overdue(self) -> float:
        """One whose `wait` ends in the backlog asks at once. Return the seconds until the next."""
        while self._deadlines and self._deadlines[0][0] <= monotonic():
            task = heapq.heappop(self._deadlines)[1]
            if task not in self._backlog:
                continue
            self._holds.take_back(task)
            if self._holds.is_full:
                problem = "its wait ended while too many of this client's jobs waited or ran"
                self._settle(task, NoHostError(problem))
            else:
                task.kind = self._unsettled[task].kind, "overdue"
                self._backlog.add(task)
                heapq.heappush(self._deadlines, (monotonic() + 1, task))
        return max(0, self._deadlines[0][0] - monotonic()) if self._deadlines else FOREVER

    def _call_off(self, task: Task) -> bool:
        """Do what can be done now to end it. Say whether it is still there."""
        if task not in self._unsettled:
            return False
        attempt = self._unsettled[task].attempt
        if task in self._backlog:
            self._holds.take_back(task)
            self._settle(task, None)
        elif attempt in self._holds.waiting:
            self._holds.end_wait(attempt)
        elif attempt and attempt.has_started:
            self._logins.stop(attempt)
            return False
        elif attempt in self._holds.holding:
            self._close_if_unprepared(attempt)
        return task in self._unsettled

    def _settle(self, task: Task, outcome: CompletedJob | BaseException | None) -> None:
        submission, future = self._unsettled[task], self._unsettled[task].future
        submission.command.close()
        try:
            if not future.set_running_or_notify_cancel():
                pass
            elif isinstance(outcome, CompletedJob):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)
        except BaseException:  # A future catches only the Exceptions of its callbacks.
            traceback.print_exc()
        with self._lock:
            del self._unsettled[task]
            self._files_left += submission.command.file_count
            if not self._unsettled:
                self._lock.notify_all()

    def _new_attempt(self, task: Task) -> Attempt:
        submission = self._unsettled[task]
        job = submission.command.job
        if task.starts:  # The chooser may have a record of its last id.
            job = submission.command.job = copy(job)
            job.id = submission.future.job_id = new_id()
        task.request["wait"] = max(0, submission.deadline - monotonic())
        submission.attempt = Attempt(task, job)
        return submission.attempt

    def _is_wanted(self, task: Task) -> bool:
        return not self._unsettled[task].future.cancelled()

    def _open(self, attempt: Attempt) -> Opened:
        submission = self._unsettled[attempt.task]
        submission.future.hostname, streams = attempt.host, submission.command.streams

        def write(sink: Sink, data: bytes) -> None:
            """A file that cannot be written ends its own job, and no other on that login."""
            try:
                if not submission.error:
                    sink(data)
            except BrokenPipeError:
                raise
            except OSError as error:
                submission.error = error
                self._events.put(partial(self._logins.stop, attempt))

        sinks = partial(write, streams.stdout), partial(write, streams.stderr)
        return Opened(Streams(streams.stdin, *sinks), submission.command.close)

    def _record(self, attempt: Attempt) -> None:
        """The result waits for the release, so that whoever sees it finds the room free."""

    def _conclude(self, attempt: Attempt) -> None:
        task, submission = attempt.task, self._unsettled[attempt.task]
        outcome: CompletedJob | Exception | None = submission.error or attempt.problem
        if attempt.ending and not submission.error:
            try:
                outcome = submission.command.result(attempt.ending, attempt.host)
            except Exception as error:
                outcome = error
        self._settle(task, outcome)
        if isinstance(outcome, UnavailableError) and not self.is_in_line:
            for other in [one for one in list(self._unsettled) if one in self._backlog]:
                self._holds.take_back(other)  # Each would spend as long finding the same.
                self._settle(other, UnavailableError(*outcome.args))

    def _is_transient(self, problem: Exception | None, task: Task) -> bool:
        is_late = monotonic() >= self._unsettled[task].deadline
        return self.is_in_line and not is_late and super()._is_transient(problem, task)

    def _give_up_starting(self, task: Task) -> None:
        tries = len(task.unstarted_on)
        error = no_other_host(task.unstarted_on) if tries < MAX_FAILED_STARTS else given_up(tries)
        error.__cause__ = task.start_errors[-1]
        self._settle(task, error)

    def _name(self, attempt: Attempt) -> str:
        return f"job {attempt.job.id}"
