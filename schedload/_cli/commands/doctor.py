"""`rschedule doctor`: find what is wrong with a farm, and say what to do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from schedload._cli.call import Call
from schedload._cli.doctor.choosers import Visit, check_primary
from schedload._cli.doctor.findings import BROKEN, WARNING, Finding, finding, gathered
from schedload._cli.doctor.hosts import check_hosts
from schedload._cli.doctor.logins import check_login
from schedload._client.blocking import block
from schedload._config.schema import ConfigError
from schedload._config.settings import existing_configs
from schedload._jobs.job import current_directory, ssh_command
from schedload._model.errors import Error, NoHostError, UsageError
from schedload._model.text import counted, printable

T = TypeVar("T")

# Below sshd's MaxStartups, for logins that all pass through one jump host.
_AT_ONCE = 10
_HOSTS_SHOWN = 8


def _in_parallel(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(function, *arguments))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _logins(call: Call, selection: dict[str, Any]) -> list[Finding]:
    try:
        rows = block(call.api.host_fields(selection, ["address", "fake"]))
        if not (real := [row for row in rows if not row.get("fake")]):
            raise NoHostError("no real host that is reporting is selected")
    except Error as error:
        return [finding("none_selected", why=str(error))]
    ssh = ssh_command(call.api, call.values.get("ssh"))
    check = partial(check_login, ssh, call.api.here, current_directory())
    return _in_parallel(
        check, [row["hostname"] for row in real], [row.get("address") for row in real]
    )


def _findings(call: Call) -> Iterator[Finding]:
    files = existing_configs("client.yaml", call.values.get("config"))
    try:
        connection = call.api.choosers.connection
    except UsageError as error:
        names_file = isinstance(error, ConfigError) or error.cause == "token_in_clear"
        why = str(error) if names_file or not files else f"{error} (read {files[0]})"
        is_unreadable = error.cause == "unreadable"
        yield finding("config_unreadable" if is_unreadable else "config_invalid", why=why)
        return
    yield finding("config_read", origin=connection.origin or "none is read")
    if len(files) > 1 and "dhost" not in call.api.config:
        yield finding("config_hidden")
    visits = _in_parallel(partial(Visit, call.api), connection.addresses)
    for one in visits:
        yield from one.findings
    yield from check_primary(visits)
    visits.sort(key=lambda one: bool(one.status and one.status["chooser"]["role"] == "standby"))
    if serving := {one.name: one.status for one in visits if one.status}:
        yield from check_hosts(serving)
        if selection := call.selection():
            yield from _logins(call, selection)
    elif any(one.is_follower for one in visits):
        yield finding("no_leader")


def _print(one: Finding) -> None:
    hosts, more = one.hosts[:_HOSTS_SHOWN], len(one.hosts) - _HOSTS_SHOWN
    names = " ".join(hosts) + (f" and {more} more" if more > 0 else "")
    message = f"{names}: {one.message}" if hosts else one.message
    print(printable(f"{one.level:8}{one.check:12}{message}"))
    if one.advice:
        print(f"{'':8}{'next':12}{one.advice}")


def doctor(call: Call) -> int:
    findings = gathered(_findings(call))
    levels = [one.level for one in findings]
    rows = [one._asdict() for one in findings]
    if not call.print_rows(rows, Finding._fields, {"ok": BROKEN not in levels, "findings": rows}):
        for one in findings:
            _print(one)
        broken = levels.count(BROKEN) or "Nothing"
        print(f"\n{broken} broken, {counted(levels.count(WARNING), 'warning')}.")
    return int(BROKEN in levels)
