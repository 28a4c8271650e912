"""An owned hold."""

from __future__ import annotations

from schedload._model.keywords import parse_outcome

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Sequence
    from typing import Any, Unpack

    from schedload._client.api import ChooserApi
    from schedload._client.keyword_types import PathOrText, RunKeywords
    from schedload._client.owned_hold import OwnedHold


class Hold:
    """Room on one or more hosts, kept until it is released or this process ends.

    Get one from `Client.hold` or `Client.schedule`. As a context manager it releases itself.
    """

    __slots__ = ("key", "_api", "_owned")

    def __init__(self, api: ChooserApi, owned: OwnedHold) -> None:
        self.key = owned.key
        self._api = api
        self._owned = owned

    def __repr__(self) -> str:
        return f"<Hold {self.key} on {' '.join(self.hostnames)}>"

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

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

    @property
    def lost(self) -> bool:
        """Whether it ended other than by `release`. While no chooser answers, it has not."""
        return self._api.is_lost(self._owned)

    def attach(self, pid: int, *, rank: int = 0) -> None:
        """Name the process, on the host of slot `rank`, that uses this hold.

        The host is then charged the larger of what is held and what that process tree uses,
        not their sum. An unknown PID is a RefusedError.
        """
        self._api.attach(self._owned, pid, rank)

    def run(
        self, argv: PathOrText | Sequence[PathOrText], **options: Unpack[RunKeywords]
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command on the held host, in the manner of `subprocess.run`.

        RefusedError means that the hold has ended, the host could not start the job, or the
        connection to it was lost. The hold stays, and no outcome is recorded until `release`.
        """
        from schedload._jobs.library import run_on_hold

        return run_on_hold(self._api, self._owned, argv, **options)

    def release(self, outcome: str | None = None, elapsed: float | None = None) -> None:
        """End the hold, and first any job that `run` has running under it in another thread.

        A second call does nothing, and no chooser need be answering.
        `outcome` is `ok`, `failed` or `timeout`, and `elapsed` the job's run time in seconds;
        both go into the host's track record for the hold's `app`.
        """
        self._api.release(self._owned, outcome and parse_outcome(outcome, "outcome"), elapsed)
