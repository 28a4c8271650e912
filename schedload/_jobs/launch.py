"""Getting a hold whose hosts are all ready for a job, and telling the chooser how it went."""

from __future__ import annotations

import os
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import steps
from schedload._jobs.copies import Copies
from schedload._jobs.job import HoldLapsed
from schedload._model.endings import Ending
from schedload._model.errors import Error, NoMatchError, RefusedError
from schedload._model.units import FOREVER
from schedload._system.program import complain

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from schedload._client.api import ChooserApi
    from schedload._client.owned_hold import OwnedHold
    from schedload._client.rpc import OnWaiting
    from schedload._jobs.job import Job, StartError
    from schedload._model.messages import JobResult


# If a job fails to start on this many hosts, the cause is probably not the hosts.
MAX_FAILED_STARTS = 10
_COMMENT_LENGTH = 200
_PROGRAM_LENGTH = 60


def warn(message: object) -> None:
    complain("rschedule", message)


def job_request(given: dict[str, Any], command: str, program: str) -> dict[str, Any]:
    """The keywords for every try at a job. Each try adds its `Job.labels`."""
    comment = command[:_COMMENT_LENGTH]
    defaults = {"wait": FOREVER, "allow_none": True, "comment": comment}
    defaults["program"] = os.path.basename(program)[:_PROGRAM_LENGTH] or None
    return defaults | given | {"real": True, "job": os.urandom(8).hex()}


def result_of(host: str, ending: Ending | Error) -> JobResult:
    if isinstance(ending, Ending):
        return {"host": host, "outcome": ending.outcome, "elapsed": ending.elapsed}
    return {"host": host, "outcome": "failed"}


def given_up(tries: int) -> RefusedError:
    return RefusedError(f"gave up after {tries} tries; the job has not started")


def no_other_host(tried: Iterable[str]) -> NoMatchError:
    return NoMatchError(f"the job could not start on {', '.join(tried)}, and no other will do")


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
        self.job = job
        self._request = request
        self._wait_display = wait_display
        self._unstarted_on: dict[str, StartError] = {}
        self.results: list[JobResult] = []

    async def ready(self, *, avoid: Iterable[str] = (), **more: Any) -> Copies:
        """Wait for room, and try other hosts until every copy is confirmed and waits for its go."""
        began, failures = monotonic(), 0
        while failures < MAX_FAILED_STARTS:
            more |= {"avoid": [*avoid, *self._unstarted_on]}
            copies = Copies(self._api, self.job, await self._hold(more))
            try:
                problems = await copies.get_ready()
            except BaseException as error:
                await steps.off_loop(copies.close)
                if not isinstance(error, HoldLapsed):
                    raise
                more |= self._to_ask_again(monotonic() - began)
                continue
            if not problems:
                return copies
            await steps.off_loop(copies.close)
            failures += 1
            for host, problem in problems.items():
                warn(problem)
                self._unstarted_on[host] = problem
                if problem.is_hosts_fault:
                    self.results.append({"host": host, "outcome": "unstarted"})
            # Reporting a failure unpins the group's platform, which a quorum's extra replica needs.
            if not avoid:
                await self.report()
        raise given_up(failures) from self.last_problem

    def _to_ask_again(self, waited: float) -> dict[str, float]:
        """Keep its place in line, and what is left of its patience."""
        return {"waited": waited, "wait": max(0, self._request["wait"] - waited)}

    @property
    def last_problem(self) -> StartError | None:
        return next(reversed(self._unstarted_on.values()), None)

    async def _hold(self, more: dict[str, Any]) -> OwnedHold:
        try:
            with self._wait_display as on_waiting:
                return await self._api.hold(self._request | self.job.labels | more, on_waiting)
        except NoMatchError:
            if not self._unstarted_on:
                raise
            raise no_other_host(self._unstarted_on) from self.last_problem

    async def record(self, copies: Copies, endings: list[Ending | Error]) -> None:
        """Release the hold, with each copy's outcome."""
        hosts = (process.host for process in copies.processes)
        results = list(map(result_of, hosts, endings))
        if len(results) == 1:
            await copies.release(results[0])
            return
        await copies.release()
        # The chooser keeps only the last result for each host, so put failures last.
        self.results += sorted(results, key=lambda result: result["outcome"] != "ok")
        await self.report()

    async def report(self, *, replicas: bool = False) -> None:
        results, self.results = self.results, []
        try:
            if results:
                await self._api.ask(
                    "job_results", job=self._request["job"], results=results, replicas=replicas
                )
        except Error as error:
            warn(f"the job's outcome is not on record: {error}")
