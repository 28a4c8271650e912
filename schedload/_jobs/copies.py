"""A job under its hold: a copy in each slot, from getting their hosts ready to their ends."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from schedload._client import starting, steps
from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.owned_hold import OwnedHold, OwnedJob
from schedload._jobs.job import ConnectionLostError, HoldLapsed, StartError
from schedload._jobs.preparing import overridden
from schedload._jobs.remote_process import RemoteProcess
from schedload._jobs.streams import Streams, WholeLines
from schedload._model.endings import CANCELLED, UNSTARTED, Ending
from schedload._model.errors import Error
from schedload._system.program import complain

if TYPE_CHECKING:
    from schedload._jobs.job import Job
    from schedload._model.messages import CopyEnding, JobResult


Result = TypeVar("Result")


# TERM and KILL take 2 s. Past this the link is given up, and the wrapper ends the job by itself.
_STOP_SECONDS = 10


def _in_parallel(
    task: Callable[[int], Result], count: int, expected: type[Error]
) -> list[Result | Error]:
    """Each rank's result or expected error. Any other error is raised as soon as it happens."""
    results: dict[int, Result | Error] = {}
    finished: SimpleQueue[Exception | None] = SimpleQueue()

    def attempt(rank: int) -> None:
        try:
            results[rank] = task(rank)
        except expected as error:
            results[rank] = error
        except Exception as error:
            finished.put(error)
        finished.put(None)

    for rank in range(count):
        threading.Thread(target=attempt, args=(rank,), daemon=True).start()
    for _ in range(count):
        if unexpected := finished.get():
            raise unexpected
    return [results[rank] for rank in range(count)]


class Copies:
    """Await `get_ready`; then call `go`, and `relay` or `leave_running`. Closing ends them all.

    With no `rank` the hold is this job's own: it uses every slot, and closing releases it.
    """

    def __init__(
        self, api: ChooserApi, job: Job, hold: OwnedHold, *, rank: int | None = None
    ) -> None:
        self._api = api
        self.job = job
        self.hold = hold
        self._has_own_hold = rank is None
        ranks = range(len(hold.slots)) if rank is None else [rank]
        self.processes = [RemoteProcess(job, hold, one, api.here) for one in ranks]
        self._owned: OwnedJob | None = None
        self._has_gone = self._has_warned = False
        # The thread that would set `_is_over`, unless it is yet to be started.
        self.thread: threading.Thread | None = threading.current_thread()
        self._is_over = threading.Event()
        self.on_stop: Callable[[], None] = lambda: None

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._has_gone:  # First, or the reporter would see a job vanish.
            self._report_end()
        for process in self.processes:
            process.hang_up()
        for process in self.processes:
            process.close()
        self._report_end()
        block(self.release())

    async def release(self, result: JobResult | None = None) -> None:
        """End the hold. The `result` of a single copy goes into its host's track record."""
        outcome, elapsed = (result["outcome"], result.get("elapsed")) if result else (None, None)
        if self._has_own_hold:
            await self._api.release(self.hold, outcome, elapsed)

    async def get_ready(self) -> dict[str, StartError]:
        """Have the chooser charge the hold to this job, or say which hosts are not ready, and why.

        Raises HoldLapsed.
        """
        return await steps.off_loop(self._prepare) or await self._confirm()

    def _prepare(self) -> dict[str, StartError]:
        processes = self.processes
        results = _in_parallel(lambda rank: processes[rank].prepare(), len(processes), StartError)
        return {
            process.host: result
            for process, result in zip(processes, results, strict=True)
            if isinstance(result, StartError)
        }

    async def _confirm(self) -> dict[str, StartError]:
        start = self.job.start([process.start for process in self.processes])
        self._owned = OwnedJob(start, self.stop)
        started = await starting.start_job(self._api, self.hold, self._owned)
        if started["state"] == "unsupervised":
            problem = "the reporter of {} cannot see its jobs, which --detach needs"
            return {
                host: StartError(problem.format(host), is_hosts_fault=False)
                for host in started["hosts"]
            }
        if started["state"] != "started":
            raise HoldLapsed(f"the hold {self.hold.key} has ended; take another")
        for process, reporter in zip(self.processes, started["reporters"], strict=True):
            process.report_to(reporter)
        return {}

    def go(self) -> None:
        self._has_gone = True
        for warning in overridden(self.job, self.hold, self.processes[0].rank):
            complain("rschedule", warning)
        for process in self.processes:
            process.go()

    def signal(self, number: int) -> None:
        for process in self.processes:
            process.signal(number)

    def stop(self) -> None:
        """End the job, from any thread, and return once it has ended."""
        self.on_stop()
        for process in self.processes:
            process.stop()
        # A signal handler may have called this in the thread that would set the event.
        if threading.current_thread() is self.thread or not self._is_over.wait(_STOP_SECONDS):
            for process in self.processes:
                process.hang_up()

    def relay(self, streams: Sequence[Streams]) -> list[Ending | Error]:
        def relay_one(rank: int) -> Ending:
            return self.processes[rank].relay(streams[rank], self._check_hold)

        self.thread = threading.current_thread()
        endings = _in_parallel(relay_one, len(self.processes), ConnectionLostError)
        self._report_end()
        return endings

    def relay_merged(self, streams: Streams) -> list[Ending | Error]:
        """Rank 0 has the input, and the copies' output is merged a whole line at a time."""
        if len(self.processes) == 1:
            return self.relay([streams])
        outputs = [(WholeLines(streams.stdout), WholeLines(streams.stderr)) for _ in self.processes]
        endings = self.relay(
            [Streams(None if rank else streams.stdin, *pair) for rank, pair in enumerate(outputs)]
        )
        for stdout, stderr in outputs:
            with suppress(BrokenPipeError):
                stderr.flush()
                stdout.flush()
        return endings

    @property
    def was_cancelled(self) -> bool:
        return any(one.ending and one.ending.reason == CANCELLED for one in self.processes)

    def leave_running(self) -> None:
        for process in self.processes:
            process.await_detaching()
        self._report_end()

    def _report_end(self) -> None:
        owned, self._owned = self._owned, None
        if owned:
            endings: dict[int, CopyEnding] = {}
            for process in self.processes:
                if process.ending:
                    endings[process.start["rank"]] = process.ending.record()
                elif not self._has_gone:
                    endings[process.start["rank"]] = {"reason": UNSTARTED}
            block(starting.end_job(self._api, self.hold, owned, endings))
            self._is_over.set()

    def _check_hold(self) -> None:
        if self.hold.is_lost and self._has_own_hold and not self._has_warned:
            self._has_warned = True
            warn_of_lost_hold(self._api, self.hold, self.job)


def warn_of_lost_hold(api: ChooserApi, hold: OwnedHold, job: Job) -> None:
    # The hold also ends with the job, whose last output may still be on its way.
    if block(api.ending_of(job.id)).get("status") is None:
        complain("rschedule", f"the hold {hold.key} has ended; the job goes on")
