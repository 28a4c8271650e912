"""Cancelling jobs: through the chooser, and where that cannot be done, by a login on their host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from schedload._client import steps
from schedload._client.api import ChooserApi
from schedload._jobs.following import locate, unknown
from schedload._jobs.ssh_transport import Errands
from schedload._jobs.wrapper import frames
from schedload._model.errors import AuthError, Error, RefusedError, recast

if TYPE_CHECKING:
    from schedload._model.messages import CancelRow


# A job that outlasts this has a wrapper that is dead or stopped, or a reporter that is away.
_REPORTER_SECONDS = frames.GRACE_SECONDS + 2
# After a login has been tried, the chooser gets this long to hear that the job has ended.
_SETTLING_SECONDS = 3
_LOGINS_AT_ONCE = 8
_OBSTACLES = {
    "token": "with a shared token, that takes a login as the job's user",
    "unsupervised": "the reporter there cannot see its processes",
    "silent_host": "the reporter there is silent, and will pass this on when it returns",
    None: "its wrapper does not answer",
}

_Copy = tuple[str, int]


def _copy(row: CancelRow) -> _Copy:
    return row["id"], row["rank"]


def _end_by_login(api: ChooserApi, ssh: list[str], rows: list[CancelRow]) -> str | None:
    """End copies on one host. Return why that failed, if it did."""
    lines = (
        f"{row['namespace']} {row['pid']} {row['born']} {row['session']} {row['session_born']}"
        for row in rows
    )
    try:
        with closing(Errands(ssh, rows[0]["host"], rows[0]["address"], api.here)) as errands:
            errands.ask(frames.CANCEL, "\n".join(lines).encode())
    except Error as error:
        return f"and a login failed: {error}"
    return None


def _try_logins(
    api: ChooserApi, ssh: list[str] | None, rows: list[CancelRow]
) -> dict[_Copy, str | None]:
    if ssh is None:
        return dict.fromkeys(map(_copy, rows), "`rschedule cancel` can try a login")
    by_host = defaultdict(list)
    for row in rows:
        by_host[row["host"]].append(row)
    with ThreadPoolExecutor(_LOGINS_AT_ONCE) as pool:
        failures = pool.map(lambda its: _end_by_login(api, ssh, its), by_host.values())
        by_name = dict(zip(by_host, failures, strict=True))
    return {_copy(row): by_name[row["host"]] for row in rows}


async def _await_end(api: ChooserApi, name: str, ssh: list[str] | None, began: float) -> None:
    # For each copy for which a login has been tried, why it failed.
    failures: dict[_Copy, str | None] = {}
    rows, tried_at = await api.cancel(name), began
    while rows:
        is_late = monotonic() > began + _REPORTER_SECONDS
        is_up_to_us = [row["obstacle"] in ("token", "unsupervised") for row in rows]
        untried = [
            row
            for row, is_ours in zip(rows, is_up_to_us, strict=True)
            if _copy(row) not in failures and (is_late or is_ours)
        ]
        if untried:
            failures |= await steps.off_loop(partial(_try_logins, api, ssh, untried))
            tried_at = monotonic()
        elif all(_copy(row) in failures for row in rows):
            is_hopeless = all(is_up_to_us) and all(failures[_copy(row)] for row in rows)
            if is_hopeless or monotonic() > tried_at + _SETTLING_SECONDS:
                break
        rows = await api.cancel(name, 0.25)
    for row in rows:
        if failure := failures[_copy(row)]:
            raise (AuthError if row["obstacle"] == "token" else RefusedError)(
                f"job {row['id']} may still run on {row['host']}: {_OBSTACLES[row['obstacle']]};"
                f" {failure}"
            )


async def cancel(api: ChooserApi, names: Iterable[str], ssh: list[str] | None) -> None:
    """Return once their processes have ended. One that fails does not spare the others.

    With no `ssh`, only the chooser is asked.
    """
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
                    await chooser.cancel(name)
                    choosers[name] = chooser
            except (RefusedError, AuthError) as error:
                errors.append(error)
        began = monotonic()
        for name, chooser in choosers.items():
            try:
                await _await_end(chooser, name, ssh, began)
            except (RefusedError, AuthError) as error:
                errors.append(error)
    if errors:
        raise recast(errors[0], type(errors[0]), "\n".join(map(str, errors)))
