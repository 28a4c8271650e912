"""The library's jobs, each with a future. One thread runs a client's dispatcher.

It ends when nothing is left and the idle logins have closed.
"""

from __future__ import annotations

import os
import resource
import threading
import traceback
from collections.abc import Generator, Sequence
from concurrent import futures
from functools import partial
from typing import Any
from weakref import ref

from schedload._client.api import ChooserApi
from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.backlog import entry_of
from schedload._jobs.dispatch import DESCRIPTORS_A_JOB, Dispatcher
from schedload._jobs.streams import Merged, Streams
from schedload._library.jobs.command import Command, CompletedJob
from schedload._model.endings import Ending
from schedload._model.errors import RefusedError, UsageError

# Half of the descriptors are kept for logins, and these for the program itself.
_SPARE_DESCRIPTORS = 64


class JobFuture(futures.Future[CompletedJob]):
    """It stays pending until its job has ended, so that `cancel` works on a running job too."""

    def __init__(self, job_id: str) -> None:
        super().__init__()
        self.job_id = job_id
        # Known once the job has started.
        self.hostname: str | None = None

    def running(self) -> bool:
        return self.hostname is not None and not self.done()

    def __await__(self) -> Generator[Any, None, CompletedJob]:
        """Its result, under trio or asyncio. Cancelling the wait cancels the job."""
        from schedload._client.awaiting import result_of

        try:
            return (yield from result_of(self).__await__())
        finally:
            self.cancel()  # This does nothing once the job has ended.


class Submission(Task):
    """Its future has a result once its hold is released and its output is written."""

    # Set by `Submitted.add`.
    dispatcher: Dispatcher
    owner: Submitted

    def __init__(self, command: Command, request: dict[str, Any]) -> None:
        super().__init__(command.job, request)
        self.command, self.future = command, JobFuture(command.job.id)
        self._streams: Merged | None = None

    def waits(self, progress: object) -> None:
        self.future.job_id = self.next_id

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        self.future.job_id, self.future.hostname = attempt.id, attempt.copies[0].host
        self._streams = Merged(self.command.streams, len(attempt.copies))
        return self._streams.each

    def done(self, attempt: Attempt) -> None:
        if self._streams:
            self._streams.close(partial(self.dispatcher.loop.post, partial(self.settle, attempt)))
        else:
            self.settle(attempt)

    def _outcome(self, attempt: Attempt) -> CompletedJob:
        if error := self._streams and self._streams.error:
            raise error
        if attempt.has_begun and isinstance((copy := attempt.decisive).ending, Ending):
            if self.fetch_error and not copy.ending.status:
                raise self.fetch_error
            return self.command.result(copy.ending, copy.host, attempt.id, attempt.job)
        raise attempt.error

    def settle(self, attempt: Attempt | BaseException | None) -> None:
        """Only the first call counts. With None, its future has been cancelled."""
        if not self.owner.is_unsettled(self):
            return
        try:
            outcome = self._outcome(attempt) if isinstance(attempt, Attempt) else attempt
        except Exception as error:
            outcome = error
        self.close()
        try:
            if not self.future.set_running_or_notify_cancel():
                pass
            elif isinstance(outcome, CompletedJob):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)
        except BaseException:  # A future catches only the Exceptions of its callbacks.
            traceback.print_exc()
        self.owner.note_settled(self)

    def close(self) -> None:
        self.command.close()


class Submitted:
    """`add`, `wait` and `close` are for any thread."""

    def __init__(self, api: ChooserApi) -> None:
        self.api, self._pid = api, os.getpid()
        self._descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # This guards the rest, and is notified when no job of `submit` is unsettled.
        self._lock = threading.Condition()
        self._files_left = max(0, self._descriptors // 2 - _SPARE_DESCRIPTORS)
        self._unsettled: dict[Submission, None] = {}
        self._with_numbers = self._count = 0
        self._dispatcher: Dispatcher | None = None
        self._is_closed = False

    @property
    def is_inherited(self) -> bool:
        """A forked child has none of its threads."""
        return self._pid != os.getpid()

    def add(self, task: Submission, *, is_numbered: bool = False) -> None:
        """A task that `is_numbered` waits its turn in the backlog. A refused one is closed."""
        try:
            if is_numbered:
                entry_of(task)  # What the backlog could not read is refused now.
            self._accept(task, is_numbered=is_numbered)
        except BaseException:
            task.close()
            raise
        task.future.add_done_callback(partial(self._note_if_cancelled, ref(task)))

    def _accept(self, task: Submission, *, is_numbered: bool) -> None:
        with self._lock:
            if self._is_closed or self.api.choosers.is_closed:
                raise UsageError("this Client is closed")
            is_in_a_callback = (
                self._dispatcher and self._dispatcher.thread is threading.current_thread()
            )
            if is_in_a_callback and not is_numbered:
                raise UsageError("a future's callback cannot wait for a job; use submit")
            if is_numbered and task.command.file_count > self._files_left:
                raise RefusedError(
                    "too many submitted jobs have files open; wait for some, raise `ulimit -n`,"
                    " or have the command open its own"
                )
            if not self._dispatcher:
                at_once = max(1, self._descriptors // DESCRIPTORS_A_JOB)
                self._dispatcher = Dispatcher(self.api, at_once)
                self._dispatcher.thread = threading.Thread(
                    target=self._run, args=(self._dispatcher,), name="schedload jobs", daemon=True
                )
                self._dispatcher.thread.start()
            if is_numbered:
                self._count += 1
                self._with_numbers += 1
                self._files_left -= task.command.file_count
                task.number, task.label = self._count, f"job {task.job.id}: "
            task.dispatcher, task.owner = self._dispatcher, self
            self._unsettled[task] = None
            task.dispatcher.loop.post(partial(task.dispatcher.add, task))

    def wait(self) -> None:
        """Until every job of `submit` has ended, those that callbacks submit included."""
        if not self.is_inherited:
            with self._lock:
                self._lock.wait_for(lambda: not self._with_numbers)

    def close(self) -> None:
        """End every job, and return once they have ended."""
        if self.is_inherited:
            return
        with self._lock:
            self._is_closed, unsettled = True, list(self._unsettled)
            dispatcher = self._dispatcher
        if not dispatcher:
            return
        for task in reversed(unsettled):  # The last first, or it would get the room of another.
            if task.number is None:
                dispatcher.loop.post(partial(dispatcher.stop, task))
            else:
                task.future.cancel()
        dispatcher.loop.post(lambda: None)
        grace = max((task.job.timing.grace for task in unsettled), default=0)
        dispatcher.await_end(None, dispatcher.is_closed, grace)

    def _note_if_cancelled(self, reference: ref[Submission], future: futures.Future[Any]) -> None:
        if future.cancelled() and (task := reference()):
            stop = partial(task.dispatcher.stop, task, partial(task.settle, None))
            task.dispatcher.loop.post(stop)

    # In the dispatcher's thread

    def _run(self, dispatcher: Dispatcher) -> None:
        try:
            dispatcher.run(self._goes_on)
        except BaseException as error:  # Nobody must be left waiting for a thread that has died.
            with self._lock:
                self._is_closed = True
            for task in list(self._unsettled):
                task.settle(error)
            raise
        finally:
            dispatcher.close()

    def _goes_on(self) -> bool:
        with self._lock:
            assert self._dispatcher
            if self._unsettled or (self._dispatcher.logins and not self._is_closed):
                return True
            self._dispatcher = None
            return False

    def is_unsettled(self, task: Submission) -> bool:
        return task in self._unsettled

    def note_settled(self, task: Submission) -> None:
        with self._lock:
            del self._unsettled[task]
            if task.number is not None:
                self._files_left += task.command.file_count
                self._with_numbers -= 1
                if not self._with_numbers:
                    self._lock.notify_all()
