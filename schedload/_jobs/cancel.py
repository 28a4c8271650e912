"""Cancelling jobs: through the chooser, and where that cannot be done, by a login on their host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from schedload._client import steps
from schedload._client.api import ChooserApi, each_chooser
from schedload._jobs.connection import Errands
from schedload._jobs.following import locate, state_of, unknown
from schedload._jobs.job import parse_signal
from schedload._jobs.wrapper import frames
from schedload._model.errors import (
    AuthError,
    Error,
    RefusedError,
    UnavailableError,
    UsageError,
    recast,
)
from schedload._model.units import parse_duration

if TYPE_CHECKING:
    from schedload._jobs.attempt import Task
    from schedload._model.messages import CancelRow

# A job that outlasts its grace by this much has a runner that is stopped, or no reporter.
_LATE_SECONDS = 2
# The grace of a job whose record has none.
_UNSTATED_GRACE = 2
# After a login has been tried, the chooser gets this long to hear that the job has ended.
_SETTLING_SECONDS = 3
_LOGINS_AT_ONCE = 8
# While an earlier try may still run, a login on its host is tried this often.
_LOGIN_SECONDS = 15
_OBSTACLES = {
    "unsupervised": "the reporter there cannot see its processes",
    "silent_host": "the reporter there is silent, and will pass this on when it returns",
    None: "its runner does not answer",
}

_Copy = tuple[str, int]


def _copy(row: CancelRow) -> _Copy:
    return row["id"], row["rank"]


def _end_by_login(
    api: ChooserApi, ssh: Sequence[str], copies: Sequence[Mapping[str, Any]]
) -> str | None:
    """Carry out the orders for copies on one host. Return why that failed, if it did."""
    try:
        with closing(Errands(ssh, copies[0]["host"], copies[0]["address"], api.here)) as errands:
            errands.ask(frames.CANCEL, copies, max(copy["grace"] for copy in copies))
    except Error as error:
        return f"and a login failed: {error}"
    return None


def _orders(row: CancelRow, how: Mapping[str, Any]) -> dict[str, Any]:
    return {"verb": "cancel", "signal": None, "grace": _UNSTATED_GRACE, **row, **how}


def _try_logins(
    api: ChooserApi, ssh: list[str] | None, rows: list[CancelRow], how: Mapping[str, Any]
) -> dict[_Copy, str | None]:
    if ssh is None:
        return dict.fromkeys(map(_copy, rows), "`rschedule cancel` can try a login")
    by_host = defaultdict(list)
    for row in rows:
        by_host[row["host"]].append(_orders(row, how))
    with ThreadPoolExecutor(_LOGINS_AT_ONCE) as pool:
        failures = pool.map(lambda its: _end_by_login(api, ssh, its), by_host.values())
        by_name = dict(zip(by_host, failures, strict=True))
    return {_copy(row): by_name[row["host"]] for row in rows}


def _raise_failure(rows: list[CancelRow], failures: Mapping[_Copy, str | None], what: str) -> None:
    for row in rows:
        if failure := failures[_copy(row)]:
            raise RefusedError(
                f"job {row['id']} {what} on {row['host']}: {_OBSTACLES[row['obstacle']]}; {failure}"
            )


async def _signal(api: ChooserApi, name: str, ssh: list[str] | None, how: dict[str, Any]) -> None:
    if not (rows := await api.cancel(name, **how)):
        raise RefusedError(f"{name} is not running, so it has not been signalled")
    rows = [row for row in rows if row["obstacle"]]
    failures = await steps.off_loop(partial(_try_logins, api, ssh, rows, how))
    _raise_failure(rows, failures, "has not been signalled")


def _patience(row: CancelRow, how: Mapping[str, Any]) -> float:
    """How long the reporter gets before a login is tried. One that is silent may be restarting."""
    if row["obstacle"]:
        return 2 * _LATE_SECONDS if row["obstacle"] == "silent_host" else 0
    return float(_orders(row, how)["grace"]) + _LATE_SECONDS


async def _await_end(
    api: ChooserApi, name: str, ssh: list[str] | None, how: dict[str, Any], began: float
) -> None:
    # For each copy for which a login has been tried, why it failed.
    failures: dict[_Copy, str | None] = {}
    rows, tried_at = await api.cancel(name, **how), began
    while rows:
        waited = monotonic() - began
        untried = [
            row for row in rows if _copy(row) not in failures and waited >= _patience(row, how)
        ]
        if untried:
            failures |= await steps.off_loop(partial(_try_logins, api, ssh, untried, how))
            tried_at = monotonic()
        elif all(_copy(row) in failures for row in rows):
            is_hopeless = all(row["obstacle"] and failures[_copy(row)] for row in rows)
            if is_hopeless or monotonic() > tried_at + _SETTLING_SECONDS:
                break
        rows = await api.cancel(name, 0.25, **how)
    _raise_failure(rows, failures, "may still run")


async def _tell_the_others(api: ChooserApi, name: str) -> None:
    """A spool that is away may come back to any of the choosers."""
    with each_chooser(api) as choosers:
        for chooser in choosers:
            with suppress(Error):
                await chooser.cancel(name, ahead=True)


async def cancel(
    api: ChooserApi,
    names: Iterable[str],
    ssh: list[str] | None,
    *,
    grace: object = None,
    signal: object = None,
) -> None:
    """Return once their processes have ended. One that fails does not spare the others.

    With no `ssh`, only the chooser is asked.
    """
    if grace is not None and signal is not None:
        raise UsageError("a signal ends no job, so it cannot go with a grace")
    how: dict[str, Any] = {} if grace is None else {"grace": parse_duration(grace, "grace")}
    how |= {} if signal is None else {"signal": parse_signal(signal, "signal")}
    errors: list[Error] = []
    with ExitStack() as stack:
        choosers = {}
        for name in dict.fromkeys(names):
            try:
                state, chooser = await locate(api, name, stack)
                if state["state"] == "unknown":
                    raise unknown(name, state)
                if state["state"] != "ended" or chooser is api:
                    chooser = api if state["state"] == "away" else chooser
                    if signal is not None:
                        await _signal(chooser, name, ssh, how)
                        continue
                    await chooser.cancel(name, **how)
                    choosers[name] = chooser
                    if "away" in state:
                        await _tell_the_others(api, name)
            except (RefusedError, AuthError) as error:
                errors.append(error)
        began = monotonic()
        for name, chooser in choosers.items():
            try:
                await _await_end(chooser, name, ssh, how, began)
            except (RefusedError, AuthError) as error:
                errors.append(error)
    if errors:
        raise recast(errors[0], type(errors[0]), "\n".join(map(str, errors)))


async def await_gone(
    api: ChooserApi, ssh: Sequence[str], earlier: dict[str, Any], task: Task
) -> None:
    """Return once a try whose submitter lost it is known to have gone, or is forced.

    Its runner ends it, and the reporter says so. Failing that, a login on its host does both.
    """
    began, login_at, has_warned = monotonic(), 0.0, False
    while True:
        try:
            state = await state_of(api, earlier["id"], 1)
        except UnavailableError:
            state = {"state": "away", "may_run": True, "logs": []}
        except RefusedError:  # Its history cannot be read.
            state = {"state": "unknown", "logs": []}
        is_unknown = state["state"] == "unknown"
        if not (is_unknown or state.get("may_run")):
            return
        is_late = monotonic() > began + earlier["grace"] + _LATE_SECONDS
        if (
            "pid" in earlier
            and monotonic() >= login_at
            and (is_late or state["state"] != "running")
        ):
            orders = [earlier | {"verb": "stop", "signal": None}]
            if not await steps.off_loop(partial(_end_by_login, api, ssh, orders)):
                return
            login_at = monotonic() + _LOGIN_SECONDS
        if is_unknown:
            return
        if (is_late or login_at) and not has_warned:
            has_warned = True
            task.warn(
                f"{task.label}waiting for the earlier try {earlier['id']}, which may still run on"
                f" {earlier['host']}; if that host is gone for good, `rschedule forget` it"
            )
        await steps.sleep(0.1 if state["state"] == "running" else 1)
