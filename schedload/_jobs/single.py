"""One job, followed in this thread to its end: for `rschedule run` and `shell`."""

from __future__ import annotations

import os
import resource
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.dispatch import DESCRIPTORS_A_JOB, Dispatcher
from schedload._jobs.job import Job, window_frame
from schedload._jobs.signals import Forwarding, raw_terminal
from schedload._jobs.streams import Merged, Streams, reader, writer
from schedload._jobs.wrapper import frames
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._model.messages import Waiting

Show = Callable[["Waiting | None"], None] | None
_MOST_DESCRIPTORS = 65536


def own_dispatcher(api: ChooserApi, at_once: float = FOREVER) -> Dispatcher:
    """For a command. Close it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return Dispatcher(api, max(1, int(min(at_once, soft // DESCRIPTORS_A_JOB))))


class Single(Task):
    """`show` is given what it waits for, and then None. It has this process's own streams."""

    # Known once `run` has returned: its last try, and the signal that asked it to end.
    attempt: Attempt
    ended_by: int | None

    def __init__(
        self,
        dispatcher: Dispatcher,
        job: Job,
        request: dict[str, Any],
        show: Show,
    ) -> None:
        super().__init__(job, request)
        self._dispatcher, self._show = dispatcher, show
        self._terminal = ExitStack()
        self._streams: Merged | None = None

    def run(self) -> None:
        """Return once its output is written. Raises what kept it from that, or from starting."""
        dispatcher = self._dispatcher
        with self._terminal:
            with Forwarding(dispatcher) as signals:
                dispatcher.add(self)
                dispatcher.run(lambda: dispatcher.tasks)
            self.ended_by = signals.ended_by
            if self._streams:
                is_written = threading.Event()
                self._streams.close(is_written.set)
                is_written.wait()
        if error := self._streams and self._streams.error:
            raise error
        if not (self.attempt.has_begun or self.ended_by):
            raise self.attempt.error

    def waits(self, progress: Waiting | None) -> None:
        if self._show:
            self._show(progress)

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        if self.job.window and os.isatty(0):
            self._terminal.enter_context(raw_terminal(self._resize))
        stdin = reader(0) if self.job.has_input else None
        self._streams = Merged(
            Streams(stdin, writer(1), writer(2), may_block=True), len(attempt.copies)
        )
        return self._streams.each

    def _resize(self, window: os.terminal_size) -> None:
        dispatcher = self._dispatcher
        dispatcher.loop.post(partial(dispatcher.send, self, frames.WINDOW, window_frame(window)))

    def done(self, attempt: Attempt) -> None:
        self.attempt = attempt
