"""One job, followed in this thread to its end: for `rschedule run` and `shell`."""

from __future__ import annotations

import os
import resource
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from schedload._client.api import ChooserApi
from schedload._jobs.attempt import Attempt, Task
from schedload._jobs.dispatch import DESCRIPTORS_A_JOB, Dispatcher
from schedload._jobs.job import Job, warn, window_frame
from schedload._jobs.signals import Forwarding, raw_terminal
from schedload._jobs.streams import Merged, Streams, reader, writer
from schedload._jobs.wrapper import frames
from schedload._model.endings import Ending
from schedload._model.units import FOREVER

if TYPE_CHECKING:
    from schedload._jobs.forwarding import Forwards
    from schedload._jobs.shared_input import SharedInput
    from schedload._model.messages import Waiting

Show = Callable[["Waiting | None"], None] | None
_MOST_DESCRIPTORS = 65536


def most_at_once(wanted: float = FOREVER) -> int:
    """For a process of our own, whose limit on descriptors this raises."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, _MOST_DESCRIPTORS if hard < 0 else min(hard, _MOST_DESCRIPTORS))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, int(min(wanted, soft // DESCRIPTORS_A_JOB)))


def own_dispatcher(api: ChooserApi, at_once: float = FOREVER) -> Dispatcher:
    """For a command. Close it."""
    return Dispatcher(api, most_at_once(at_once))


def _say_where(address: str, port: int, host: str) -> None:
    warn(f"{address} leads to port {port} on {host}")


class Single(Task):
    """`show` is given what it waits for, and then None. It has this process's own streams."""

    # Known once `run` has returned: the signal that asked it to end.
    ended_by: int | None
    forwards: Forwards | None = None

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
        self._input: SharedInput | None = None

    def _run_alone(self) -> int | None:
        dispatcher = self._dispatcher
        with Forwarding(dispatcher) as signals:
            dispatcher.add(self)
            dispatcher.run(lambda: dispatcher.tasks)
        return signals.ended_by

    def run(self, carry_out: Callable[[], int | None] | None = None) -> None:
        """Return once its output is written. Raises what kept it from that, or from starting.

        `carry_out` runs it as part of a plan, which may end with no `last` try.
        """
        with self._terminal:
            self.ended_by = (carry_out or self._run_alone)()
            self._finish_writing()
        if error := self._streams and self._streams.error:
            raise error
        if self.last and not (self.last.has_begun or self.ended_by):
            raise self.last.error

    def _finish_writing(self) -> None:
        if self._streams:
            is_written = threading.Event()
            self._streams.close(is_written.set)
            is_written.wait()

    def waits(self, progress: Waiting | None) -> None:
        if self._show:
            self._show(progress)

    def open(self, attempt: Attempt) -> Sequence[Streams]:
        if self.forwards and (first := attempt.copies[0]).start:
            self.forwards.lead_to(first.host, first.address, first.start, _say_where)
        if self.job.window and os.isatty(0):
            self._terminal.enter_context(raw_terminal(self._resize))
        stdin = reader(0) if self.job.has_input else None
        if stdin and self.retries and not os.isatty(0):
            from schedload._jobs.shared_input import SharedInput

            self._input = self._input or self._terminal.enter_context(closing(SharedInput()))
            stdin = self._input.from_the_start()
        self._streams = Merged(
            Streams(stdin, writer(1), writer(2), may_block=True), len(attempt.copies)
        )
        return self._streams.each

    def _resize(self, window: os.terminal_size) -> None:
        dispatcher = self._dispatcher
        dispatcher.loop.post(partial(dispatcher.send, self, frames.WINDOW, window_frame(window)))

    def fetched(self, notes: list[str]) -> None:
        self._finish_writing()
        self._terminal.close()
        super().fetched(notes)

    def ended(self, attempt: Attempt) -> None:
        if attempt.is_to_be_retried:
            self._finish_writing()
            assert self._streams
            self.is_called_off |= bool(self._streams.error)
            self._streams = self._streams if self._streams.error else None
            ending, host = attempt.decisive.ending, attempt.decisive.host
            how = f"status {ending.status} on {host}" if isinstance(ending, Ending) else ending
            self.warn(f"job {self.job.id} will be tried again: {how}")
