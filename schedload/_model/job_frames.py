"""Checking what runners, submitters and reporters say about a job."""

from __future__ import annotations

import re
from typing import Any, cast

from schedload._model import keywords
from schedload._model.endings import REASONS
from schedload._model.errors import UsageError
from schedload._model.messages import CopyEnding, CopyStart, JobStart, PlanEnding, PlanUpdate
from schedload._model.text import MAX_TEXT, parse_name, parse_text
from schedload._model.units import brief, parse_count, parse_duration, parse_switch

# The most jobs that a reporter follows, and that a chooser takes from one host.
MAX_JOBS = 10_000
# The most plans that a chooser lists for one user. A batch is one.
MAX_PLANS = 200_000


def parse_signal_name(value: object, what: str) -> str:
    """Only the form is checked, since the job's host may have signals that this machine lacks."""
    if not isinstance(value, str) or not re.fullmatch(r"SIG[A-Z0-9+-]{1,12}", value):
        raise UsageError(f"{what} must be a name such as SIGUSR1, not {brief(value)}")
    return value


def _parse_ended_log(value: object, what: str) -> dict[str, Any]:
    readers = keywords.LOG | dict.fromkeys(("end", "sum"), parse_count)
    return keywords.read_map(value, what, readers, *keywords.LOG)


def _parse_message(value: object, what: str) -> str:
    """One that is too long is cut short, so that it cannot cost a job its status."""
    return parse_text(value[:MAX_TEXT] if isinstance(value, str) else value, what)


_PID = keywords.bounded(1, 2**31 - 1)
PROCESSES: dict[str, keywords.Parser] = {
    "namespace": parse_name,
    "pid": _PID,
    "session": _PID,
    **dict.fromkeys(("uid", "born", "session_born"), parse_count),
}
_COPY: dict[str, keywords.Parser] = {
    **PROCESSES,
    "rank": parse_count,
    "log": keywords.parse_log,
    "grace": parse_duration,
}
_ENDING: dict[str, keywords.Parser] = {
    "reason": keywords.Choice(REASONS),
    "status": keywords.bounded(0, 255),
    **dict.fromkeys(("elapsed", "cpu_time"), parse_duration),
    **dict.fromkeys(("peak_mem", "log_end", "log_sum"), parse_count),
    "message": _parse_message,
}


def read_ending(value: object) -> CopyEnding:
    return cast(CopyEnding, keywords.read_map(value, "an ending", _ENDING, "reason"))


def _read_copies(value: object, what: str) -> list[CopyStart]:
    if not isinstance(value, list) or not 1 <= len(value) <= keywords.MAX_SLOTS:
        raise UsageError(f"{what} must be a list of 1 to {keywords.MAX_SLOTS}")
    return value  # Each is checked by `read_copy`, since all at once would take too long.


def read_copy(value: object) -> CopyStart:
    return cast(CopyStart, keywords.read_map(value, "a copy", _COPY, "rank", *PROCESSES))


_START: dict[str, keywords.Parser] = {
    "id": keywords.parse_job_id,
    "command": parse_text,
    "serial": parse_count,
    **dict.fromkeys(("detached", "fail_fast"), parse_switch),
    **dict.fromkeys(("age", "time_limit"), parse_duration),
    "output": keywords.LOG["path"],
    "copies": _read_copies,
}


def read_start(value: object, what: str = "job") -> JobStart:
    start = keywords.read_map(value, what, _START, "id", "command", "serial", "copies")
    return cast(JobStart, start)


def _parse_span(value: object, what: str) -> list[int]:
    if not isinstance(value, list) or len(value) != 2:
        raise UsageError(f"{what} must be a list of 2")
    return [parse_count(one, what) for one in value]


_PROGRESS = dict.fromkeys(("jobs", "ok", "failed", "running", "waiting"), parse_count)
_PLAN: dict[str, keywords.Parser] = {
    "id": keywords.parse_job_id,
    "reason": _parse_message,
    "request": lambda value, what: value,  # It is read as any request is.
    "current": keywords.bounded(1, 2**31),
    **dict.fromkeys(("may_retry", "fetches"), parse_switch),
    "progress": lambda value, what: keywords.read_map(value, what, _PROGRESS, *_PROGRESS),
    "log": keywords.parse_log,
    "numbers": _parse_span,
}
_PLAN_ENDING: dict[str, keywords.Parser] = {
    **dict.fromkeys(("id", "last", "batch"), keywords.parse_job_id),
    **{name: _ENDING[name] for name in ("reason", "status", "message")},
    "command": parse_text,
    "log": _parse_ended_log,
}


def read_plan(value: object) -> PlanUpdate:
    return cast(PlanUpdate, keywords.read_map(value, "a plan", _PLAN, "id", "reason", "request"))


def read_plan_ending(value: object) -> PlanEnding:
    return cast(PlanEnding, keywords.read_map(value, "a plan's ending", _PLAN_ENDING, "id"))
