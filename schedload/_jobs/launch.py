"""Getting a hold whose hosts are all ready for a job, and telling the chooser how it went."""

from __future__ import annotations

import os
import threading
from queue import SimpleQueue

from schedload._jobs.job import ConnectionLostError, Ending, StartError
from schedload._jobs.remote_process import RemoteProcess
from schedload._model.errors import Error, NoMatchError, RefusedError
from schedload._model.text import encodable
from schedload._model.units import FOREVER
from schedload._system.program import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from contextlib import AbstractContextManager
    from typing import Any, TypeVar

    from schedload._client.api import ChooserApi
    from schedload._client.owned_hold import OwnedHold
    from schedload._client.rpc import OnWaiting
    from schedload._jobs.job import Job
    from schedload._jobs.ssh_transport import IdleConnections
    from schedload._jobs.streams import Streams
    from schedload._model.messages import JobResult

    Result = TypeVar("Result")

# If a job fails to start on this many hosts, the cause is probably not the hosts.
MAX_FAILED_STARTS = 10
_COMMENT_LENGTH = 200


def warn(message: object) -> None:
    complain("rschedule", message)


def job_request(given: dict[str, Any], command: str) -> dict[str, Any]:
    comment = encodable(command[:_COMMENT_LENGTH])
    defaults = {"wait": FOREVER, "allow_none": True, "comment": comment}
    return defaults | given | {"real": True, "job": os.urandom(8).hex()}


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
    """A job in each slot of a hold. Closing ends them all, and then the hold."""

    def __init__(
        self, api: ChooserApi, job: Job, hold: OwnedHold, idle: IdleConnections | None = None
    ) -> None:
        self._api = api
        self.hold = hold
        self.processes = [
            RemoteProcess(api, job, hold, rank, idle) for rank in range(len(hold.slots))
        ]
        self._has_warned = False

    def __enter__(self) -> Copies:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for process in self.processes:
            process.hang_up()
        for process in self.processes:
            process.close()
        self.release()

    def release(self, result: JobResult | None = None) -> None:
        """End the hold. The `result` of a single copy goes into its host's track record."""
        outcome, elapsed = (result["outcome"], result.get("elapsed")) if result else (None, None)
        self._api.release(self.hold, outcome, elapsed)

    def prepare(self) -> dict[str, StartError]:
        """The hosts that are not ready, and why."""
        processes = self.processes
        results = _in_parallel(lambda rank: processes[rank].prepare(), len(processes), StartError)
        return {
            process.host: result
            for process, result in zip(processes, results, strict=True)
            if isinstance(result, StartError)
        }

    def go(self) -> None:
        for process in self.processes:
            process.go()

    def signal(self, number: int) -> None:
        for process in self.processes:
            process.signal(number)

    def relay(self, streams: Sequence[Streams]) -> list[Ending | Error]:
        def relay_one(rank: int) -> Ending:
            return self.processes[rank].relay(streams[rank], self._check_hold)

        return _in_parallel(relay_one, len(self.processes), ConnectionLostError)

    def _check_hold(self) -> None:
        if self.hold.is_lost and not self._has_warned:
            self._has_warned = True
            warn(f"the hold {self.hold.key} has ended; the job goes on without it")


def result_of(host: str, ending: Ending | Error) -> JobResult:
    if isinstance(ending, Ending):
        return {"host": host, "outcome": ending.outcome, "elapsed": ending.elapsed}
    return {"host": host, "outcome": "failed"}


class Launcher:
    """Takes holds for one job until it can start. Outcomes gather in `results` until `report`.

    Each wait for room is inside `with wait_display as on_waiting`.
    """

    def __init__(
        self,
        api: ChooserApi,
        job: Job,
        request: dict[str, Any],
        wait_display: AbstractContextManager[OnWaiting | None],
    ) -> None:
        self._api = api
        self._job = job
        self._request = request
        self._wait_display = wait_display
        self._unstarted_on: list[str] = []
        self.results: list[JobResult] = []

    def ready(self, *, avoid: Iterable[str] = (), **more: Any) -> Copies:
        """Wait for room, and try other hosts until every copy waits for its go."""
        for _ in range(MAX_FAILED_STARTS):
            hold = self._hold(more | {"avoid": [*avoid, *self._unstarted_on]})
            copies = Copies(self._api, self._job, hold)
            try:
                problems = copies.prepare()
            except BaseException:
                copies.close()
                raise
            if not problems:
                return copies
            copies.close()
            for host, problem in problems.items():
                warn(problem)
                self._unstarted_on.append(host)
                if problem.is_hosts_fault:
                    self.results.append({"host": host, "outcome": "unstarted"})
            # Reporting a failure unpins the group's platform, which a quorum's extra replica needs.
            if not avoid:
                self.report()
        raise RefusedError(f"gave up after {MAX_FAILED_STARTS} tries; the job has not started")

    def _hold(self, more: dict[str, Any]) -> OwnedHold:
        try:
            with self._wait_display as on_waiting:
                return self._api.hold(self._request | more, on_waiting)
        except NoMatchError:
            if not self._unstarted_on:
                raise
            tried = ", ".join(self._unstarted_on)
            raise NoMatchError(
                f"the job could not start on {tried}, and no other will do"
            ) from None

    def report(self, *, replicas: bool = False) -> None:
        results, self.results = self.results, []
        try:
            if results:
                self._api.job_results(self._request["job"], results, replicas=replicas)
        except Error as error:
            warn(f"the job's outcome is not on record: {error}")
