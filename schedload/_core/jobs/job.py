"""A job that has started: one copy, under a runner, in each slot that it uses."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from schedload._core.jobs import gpu_use
from schedload._core.jobs.gpu_use import GpuUse
from schedload._model.endings import (
    CANCELLED,
    INTERRUPTED,
    LOST,
    MEMORY,
    REASONS,
    STOPPED,
    TIMED_OUT,
    TIMEOUT,
    UNSTARTED,
    first_failure,
)
from schedload._model.messages import (
    Copies,
    CopyEnding,
    CopyStart,
    CopyState,
    GpuFigures,
    HistoryRow,
    JobFacts,
    KeptOn,
    LogPlace,
)

# A job that did not run to its end is never a success. These take the place of its status 0.
_INSTEAD_OF_SUCCESS = {
    **dict.fromkeys((CANCELLED, INTERRUPTED, MEMORY), STOPPED),
    TIMEOUT: TIMED_OUT,
    LOST: None,
}


@dataclass(slots=True, eq=False)
class Copy:
    host: str
    address: str | None
    start: CopyStart
    # Whether the host's reporter will say when it ends. If not, only the submitter can.
    is_supervised: bool
    ending: CopyEnding | None = None
    # Whether `ending` says only that it could not be seen for too long.
    is_unseen: bool = False
    # The most memory that a report has shown it to use.
    peak_mem: int = 0
    # Whether its hold was forced or its host forgotten, so that a guess at its end is final.
    is_written_off: bool = False
    gpu_use: GpuUse | None = None

    @property
    def is_unknown(self) -> bool:
        return self.ending is None or self.ending["reason"] == LOST

    @property
    def may_run(self) -> bool:
        is_guess = self.is_unseen or (self.is_unknown and not self.is_supervised)
        return self.ending is None or (is_guess and not self.is_written_off)

    @property
    def takes_signals(self) -> bool:
        """False for a job that an earlier release started."""
        return self.is_supervised and "grace" in self.start

    def log_place(self) -> LogPlace:
        place: LogPlace = {
            "host": self.host,
            "address": self.address,
            "end": None,
            **self.start["log"],
            **KeptOn(),
        }
        if self.ending:
            place["end"] = self.ending.get("log_end")
            if "log_sum" in self.ending:
                place["sum"] = self.ending["log_sum"]
        return place

    def record(self) -> dict[str, Any]:
        use = self.gpu_use
        return {
            "host": self.host,
            "address": self.address,
            "start": self.start,
            "is_supervised": self.is_supervised,
            "ending": self.ending,
            "is_unseen": self.is_unseen,
            "peak_mem": self.peak_mem,
            **({"is_written_off": True} if self.is_written_off else {}),
            **({"gpu_use": [use.peak_mem, use.seconds, use.percent_seconds]} if use else {}),
        }


@dataclass(slots=True, eq=False)
class TrackedJob:
    facts: JobFacts
    # By the wall clock.
    started: float
    # Its hold's key and owner, and the owner's number for this start.
    key: str
    session: str
    serial: int
    is_detached: bool
    copies: list[Copy]
    # False once its hold has been forced, or it was given up as lost.
    is_charged: bool = True
    cancelled_by: str | None = None
    # The seconds from TERM to KILL, if a cancel gave them.
    cancel_grace: float | None = None
    # Whether its submitter has stopped following it.
    is_abandoned: bool = False
    # The record of a hold that was freed only because the job could not be seen.
    freed_hold: dict[str, Any] | None = None
    # For a batch's job: the `path` of its stdout, on the submitter's `host`.
    output: dict[str, Any] | None = None
    fails_fast: bool = False
    # Whether its other copies have been told to end, because one has failed.
    is_failing: bool = False

    @property
    def id(self) -> str:
        return self.facts["id"]

    @property
    def user(self) -> str:
        return self.facts["user"]

    @property
    def running(self) -> list[Copy]:
        return [copy for copy in self.copies if copy.ending is None]

    @property
    def unended(self) -> list[Copy]:
        """The copies that run, and those that may."""
        return [copy for copy in self.copies if copy.ending is None or copy.is_unseen]

    @property
    def is_supervised(self) -> bool:
        return any(copy.is_supervised and copy.ending is None for copy in self.copies)

    @property
    def logs(self) -> list[LogPlace]:
        if self.output:
            host, path = self.output["host"], self.output["path"]
            spool, copy = self.facts.get("spool"), self.copies[0]
            address = None if spool == host else spool
            place = LogPlace(host=host, address=address, end=None, path=path, inode="", offset=0)
            return [place | {"kept_on": (copy.host, copy.address)} if spool else place]
        return [copy.log_place() for copy in self.copies if "log" in copy.start]

    @property
    def culprit(self) -> CopyEnding | None:
        """The failure for which its other copies are ended."""
        endings = [copy.ending for copy in self.copies] if self.fails_fast else []
        at = first_failure(endings)
        return None if at is None else endings[at]

    @property
    def copy_states(self) -> Copies:
        if len(self.copies) < 2:
            return {}
        states: list[CopyState] = [
            {"state": one.ending["reason"], "status": one.ending.get("status")}
            if one.ending
            else {"state": "running", "status": None}
            for one in self.copies
        ]
        return {"copies": states}

    def name_at_runner(self, copy: Copy) -> str:
        """The name depends on the user, so that one user cannot name another's job."""
        return f"{self.id}/{_digest(self.user)}/{self.serial}/{copy.start['rank']}"

    def name_at_reporter(self, copy: Copy) -> str:
        return f"{copy.start['uid']}/{self.name_at_runner(copy)}"

    @property
    def gpu_figures(self) -> GpuFigures:
        uses = [copy.gpu_use for copy in self.copies if copy.gpu_use]
        return gpu_use.figures(uses, has_ended=not self.running) if uses else {}

    def history_row(self, wall: float) -> HistoryRow:
        """The row of a job whose copies have all ended. `wall` is the time of day."""
        endings = [copy.ending for copy in self.copies if copy.ending]
        reason = min((ending["reason"] for ending in endings), key=REASONS.index)
        if self.cancelled_by and reason in (LOST, UNSTARTED):
            reason = CANCELLED
        statuses = [ending.get("status") for ending in endings]
        is_known = None not in statuses
        status = next(filter(None, statuses), 0 if is_known else None)
        if (culprit := self.culprit) and culprit.get("status") and not self.cancelled_by:
            reason, status = culprit["reason"], culprit["status"]
        elapsed = max(0, wall - self.started)
        if is_known:
            elapsed = max(ending.get("elapsed", 0) for ending in endings)
        peaks = [
            max(copy.peak_mem, ending.get("peak_mem", 0))
            for copy, ending in zip(self.copies, endings, strict=True)
        ]
        return {
            **self.facts,
            "started": self.started,
            "ended": min(wall, self.started + elapsed),
            "elapsed": elapsed,
            "status": _INSTEAD_OF_SUCCESS.get(reason, 0) if status == 0 else status,
            "reason": reason,
            "cancelled_by": (self.cancelled_by or self.user) if reason == CANCELLED else None,
            "cpu_time": sum(ending.get("cpu_time", 0) for ending in endings) if is_known else None,
            "peak_mem": sum(peaks) or None,
            "message": next((one["message"] for one in endings if one.get("message")), None),
            "logs": self.logs,
            **self.gpu_figures,
            **self.copy_states,
        }

    def record(self) -> dict[str, Any]:
        return {
            "facts": self.facts,
            "started": self.started,
            "key": self.key,
            "session": self.session,
            "serial": self.serial,
            "is_detached": self.is_detached,
            "copies": [copy.record() for copy in self.copies],
            "is_charged": self.is_charged,
            "cancelled_by": self.cancelled_by,
            **({} if self.cancel_grace is None else {"cancel_grace": self.cancel_grace}),
            "is_abandoned": self.is_abandoned,
            "freed_hold": self.freed_hold,
            **({"output": self.output} if self.output else {}),
            **({"fails_fast": True} if self.fails_fast else {}),
        }


@lru_cache(maxsize=1024)
def _digest(user: str) -> str:
    return hashlib.sha256(user.encode()).hexdigest()[:16]


def _read_copy(record: dict[str, Any]) -> Copy:
    return Copy(
        host=record["host"],
        address=record["address"],
        start=record["start"],
        is_supervised=record["is_supervised"],
        ending=record["ending"],
        is_unseen=record["is_unseen"],
        peak_mem=record["peak_mem"],
        is_written_off=record.get("is_written_off", False),
        gpu_use=GpuUse(*record["gpu_use"]) if "gpu_use" in record else None,
    )


def read_job(record: dict[str, Any]) -> TrackedJob:
    job = TrackedJob(
        facts=record["facts"],
        started=record["started"],
        key=record["key"],
        session=record["session"],
        serial=record["serial"],
        is_detached=record["is_detached"],
        copies=[_read_copy(copy) for copy in record["copies"]],
        is_charged=record["is_charged"],
        cancelled_by=record["cancelled_by"],
        cancel_grace=record.get("cancel_grace"),
        is_abandoned=record["is_abandoned"],
        freed_hold=record["freed_hold"],
        output=record.get("output"),
        fails_fast=record.get("fails_fast", False),
    )
    job.is_failing = bool(job.culprit)
    return job
