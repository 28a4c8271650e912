"""An owned hold."""

from __future__ import annotations

from time import monotonic

from schedload._model.errors import RefusedError, UnavailableError
from schedload._model.keywords import OUTCOMES, one_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Sequence
    from typing import Any

    from schedload._client.client import Client
    from schedload._client.heartbeat import Heartbeat
    from schedload._wire import Message

# Longer than the chooser itself waits for a reporter.
REPORTER_SECONDS = 6

_parse_outcome = one_of(OUTCOMES)


class Hold:
    """Room on one or more hosts, kept until it is released or this process ends.

    Get one from `Client.hold` or `Client.schedule`. As a context manager it releases itself.
    """

    __slots__ = (
        "key", "_client", "_heartbeat", "_options", "_slots", "_is_exclusive", "_granted_at",
        "_renewed_at", "_granted_by", "_is_lost", "_is_released",
    )  # fmt: skip

    def __init__(
        self, client: Client, heartbeat: Heartbeat, options: Message, grant: Message
    ) -> None:
        self.key: str = grant["key"]
        self._client = client
        self._heartbeat = heartbeat
        self._options = options
        self._slots: list[Message] = grant["slots"]
        self._is_exclusive = grant["exclusive"]
        self._granted_at = self._renewed_at = monotonic()
        # The welcome of the chooser that last confirmed it.
        self._granted_by: Message = grant["welcome"]
        self._is_lost = False
        self._is_released = False

    def __repr__(self) -> str:
        return f"<Hold {self.key} on {' '.join(self.hostnames)}>"

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def hostname(self) -> str:
        """The host of the first slot."""
        return str(self._slots[0]["host"])

    @property
    def hostnames(self) -> list[str]:
        """The host of each slot, in the order of the request."""
        return [slot["host"] for slot in self._slots]

    @property
    def gpus(self) -> list[list[int]]:
        """The GPU indexes of each slot."""
        return [list(slot.get("gpus", ())) for slot in self._slots]

    @property
    def cpu_sets(self) -> list[list[int]]:
        """The bound CPUs of each slot."""
        return [list(slot.get("cpu_set", ())) for slot in self._slots]

    @property
    def lost(self) -> bool:
        """Whether it ended other than by `release`. While no chooser answers, it has not."""
        if not self._is_lost and not self._is_released:
            self._heartbeat.await_confirmation()
        return self._is_lost

    def attach(self, pid: int, *, rank: int = 0) -> None:
        """Name the process, on the host of slot `rank`, that uses this hold.

        The host is then charged the larger of what is held and what that process tree uses,
        not their sum. An unknown PID is a RefusedError.
        """
        self._attach(pid, rank, confirm=True)

    def _attach(self, pid: int, rank: int, *, confirm: bool) -> None:
        """Without `confirm`, wait for no reporter, and carry on if no chooser answers."""
        request = {"op": "attach", "key": self.key, "pid": pid, "rank": rank, "confirm": confirm}
        born = None
        try:
            extra_time = REPORTER_SECONDS if confirm else 0
            born = self._client._choosers.call(request, extra_time=extra_time, retry=confirm)[
                "born"
            ]
        except (UnavailableError, RefusedError):
            if confirm:
                raise
        self._slots[rank] |= {"pid": pid, "born": born}

    def run(self, argv: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
        """Run a command on the held host, in the manner of `subprocess.run`."""
        from schedload._jobs.library import run_on_hold

        return run_on_hold(self, argv, **options)

    def release(self, outcome: str | None = None, elapsed: float | None = None) -> None:
        """End the hold. A second call does nothing, and no chooser need be answering.

        `outcome` is `ok`, `failed` or `timeout`, and `elapsed` the job's run time in seconds;
        both go into the host's track record for the hold's `app`.
        """
        self._release(outcome and _parse_outcome(outcome, "outcome"), elapsed)

    def _release(self, outcome: str | None, elapsed: float | None) -> None:
        was_released, self._is_released = self._is_released, True
        if not self._heartbeat.forget(self) and (was_released or not outcome):
            return
        request = {"op": "hold_release", "key": self.key, "session": self._options["session"]}
        if outcome:
            request |= {"outcome": outcome, "elapsed": elapsed}
        try:
            self._client._choosers.call(request, retry=False)
        except UnavailableError:
            pass  # The heartbeat no longer claims it, so it ends when a chooser next hears from us.

    def _renewed(self, hold_time: float | str | None) -> None:
        if hold_time is not None:
            self._options["hold_time"] = hold_time
        self._renewed_at = monotonic()

    def _claim(self) -> Message:
        """What another chooser needs in order to take this hold over."""
        return self._options | {
            "slots": self._slots,
            "exclusive": self._is_exclusive,
            "age": monotonic() - self._granted_at,
            "renewed": monotonic() - self._renewed_at,
            "epoch": self._granted_by["epoch"],
            "store": self._granted_by["store"],
        }
