"""`rschedule doctor`: find what is wrong with a farm, and say what to do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from schedload._cli.call import Call
from schedload._cli.doctor.choosers import Visit
from schedload._cli.doctor.findings import BROKEN, OK, WARNING, Finding, gathered
from schedload._cli.doctor.hosts import check_hosts
from schedload._cli.doctor.logins import check_login
from schedload._client.blocking import block
from schedload._config.settings import find_config
from schedload._jobs.job import current_directory, ssh_command
from schedload._model.errors import Error, NoHostError, UsageError, without_secrets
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
        return [Finding(BROKEN, "ssh", str(error), "select hosts that `rschedule hosts` lists")]
    ssh = ssh_command(call.api, call.values.get("ssh"))
    check = partial(check_login, ssh, call.api.here, current_directory())
    return _in_parallel(
        check, [row["hostname"] for row in real], [row.get("address") for row in real]
    )


def _findings(call: Call) -> Iterator[Finding]:
    try:
        connection = call.api.choosers.connection
    except UsageError as error:
        message, file = str(error), find_config("client.yaml", call.values.get("config"))
        message += f" (read {file})" if file and without_secrets(file) not in message else ""
        is_unread = "cannot read" in message or "cannot use" in message
        advice = "correct the path, or get the right to read it" if is_unread else "correct that"
        yield Finding(BROKEN, "config", message, advice)
        return
    yield Finding(OK, "config", connection.origin or "none is read")
    if "which hides" in connection.origin and "dhost" not in call.api.config:
        advice = "copy dhost and tls_ca into it; `slcreds add --output` writes a whole file"
        yield Finding(WARNING, "config", "your own client.yaml names no chooser", advice)
    visits = _in_parallel(partial(Visit, call.api), connection.addresses)
    for one in visits:
        yield from one.findings
    if serving := {one.name: one.status for one in visits if one.status}:
        yield from check_hosts(serving)
        if selection := call.selection():
            yield from _logins(call, selection)
    elif any(one.is_follower for one in visits):
        advice = "list every chooser in dhost; in an election, try again in a few seconds"
        yield Finding(BROKEN, "chooser", "none that answers is the leader", advice)


def _print(finding: Finding) -> None:
    hosts, more = finding.hosts[:_HOSTS_SHOWN], len(finding.hosts) - _HOSTS_SHOWN
    names = " ".join(hosts) + f" and {more} more" * (more > 0) + ": " * bool(hosts)
    print(printable(f"{finding.level:8}{finding.check:12}{names}{finding.message}"))
    if finding.advice:
        print(f"{'':8}{'next':12}{finding.advice}")


def doctor(call: Call) -> int:
    findings = gathered(_findings(call))
    levels = [finding.level for finding in findings]
    rows = [finding._asdict() for finding in findings]
    if not call.print_rows(rows, Finding._fields, {"ok": BROKEN not in levels, "findings": rows}):
        for finding in findings:
            _print(finding)
        broken = levels.count(BROKEN) or "Nothing"
        print(f"\n{broken} broken, {counted(levels.count(WARNING), 'warning')}.")
    return int(BROKEN in levels)
