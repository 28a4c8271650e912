"""An owned hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

from schedload._client.api import REPORTER_SECONDS, ChooserApi
from schedload._client.blocking import block, blocking
from schedload._client.owned_hold import OwnedHold
from schedload._library.driven import call, driven
from schedload._model.keywords import parse_outcome

if TYPE_CHECKING:
    from schedload._client.keyword_types import Argv, PopenKeywords, RunKeywords
    from schedload._library.jobs.command import CompletedJob
    from schedload._library.jobs.process import Piped, Process
    from schedload._library.jobs.submitted import Submitted


class HoldCalls:
    """What `Hold` and `AsyncHold` share, in the manner of `calls.py`."""

    __slots__ = ("key", "_api", "_jobs", "_owned")

    def __init__(self, api: ChooserApi, jobs: Callable[[], Submitted], owned: OwnedHold) -> None:
        self.key = owned.key
        self._api, self._jobs = api, jobs
        self._owned = owned

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key} on {' '.join(self.hostnames)}>"

    @property
    def hostname(self) -> str:
        """The host of the first slot."""
        return self._owned.slots[0]["host"]

    @property
    def hostnames(self) -> list[str]:
        """The host of each slot, in the order of the request."""
        return self._owned.hostnames

    @property
    def gpus(self) -> list[list[int]]:
        """The GPU indexes of each slot."""
        return [list(slot.get("gpus", ())) for slot in self._owned.slots]

    @property
    def cpu_sets(self) -> list[list[int]]:
        """The bound CPUs of each slot."""
        return [list(slot.get("cpu_set", ())) for slot in self._owned.slots]

    @call
    async def attach(self, pid: int, *, rank: int = 0) -> None:
        """Name the process, on the host of slot `rank`, that uses this hold.

        The host is then charged the larger of what is held and what that process tree uses,
        not their sum. An unknown PID is a RefusedError.
        """
        request = {"op": "attach", "key": self.key, "pid": pid, "rank": rank}
        answer = await self._api.choosers.call(request, extra_time=REPORTER_SECONDS)
        self._owned.slots[rank].update({"pid": pid, "born": answer["born"]})

    @call
    async def run(self, argv: Argv, **options: Unpack[RunKeywords]) -> CompletedJob:
        """Run a command on the held host, in the manner of `subprocess.run`.

        RefusedError means that the hold has ended, the host could not start the job, or the
        connection to it was lost. The hold stays, and no outcome is recorded until `release`.
        """
        from schedload._library.jobs.calls import run_on_hold

        return await run_on_hold(self._jobs(), self._owned, argv, **options)

    async def _start(self, argv: Argv, options: PopenKeywords) -> Piped:
        from schedload._library.jobs.process import start

        return await start(self._jobs(), self._owned, argv, **options)

    @call
    async def release(self, outcome: str | None = None, elapsed: float | None = None) -> None:
        """End the hold, and first any job that is still running under it.

        A second call does nothing, and no chooser need be answering.
        `outcome` is `ok`, `failed` or `timeout`, and `elapsed` the job's run time in seconds;
        both go into the host's track record for the hold's `app`.
        """
        await self._api.release(self._owned, outcome and parse_outcome(outcome, "outcome"), elapsed)


@driven(blocking)
class Hold(HoldCalls):
    """Room on one or more hosts, kept until it is released or this process ends.

    Get one from `Client.hold` or `Client.schedule`. As a context manager it releases itself.
    """

    __slots__ = ()

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def lost(self) -> bool:
        """Whether it ended other than by `release`. While no chooser answers, it has not.

        It is also true while the primary may have ended it, and only a standby answers.
        """
        return block(self._api.is_lost(self._owned))

    def popen(self, argv: Argv, **options: Unpack[PopenKeywords]) -> Process:
        """Start a command on the held host, in the manner of `subprocess.Popen`. Like `run`."""
        from schedload._library.jobs.process import Process

        return Process(block(self._start(argv, options)))
