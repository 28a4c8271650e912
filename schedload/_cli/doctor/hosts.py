"""What the choosers know to be wrong with hosts."""

from __future__ import annotations

from collections.abc import Iterator

from schedload._cli.doctor.findings import WARNING, Finding, finding, known_or
from schedload._model.messages import RefusedPeer, ReporterRow, Status


def _of_host(row: ReporterRow, release: str) -> Iterator[Finding]:
    host, is_drained = [row["hostname"]], "drained" in row
    if row["state"] != "up" and not is_drained:
        yield finding(f"host_{row['state']}", host)
    if row["version"] not in (None, release):
        yield finding("host_release", host, reporter=row["version"], release=release)
    for code, problem in zip(row["problem_codes"], row["problems"], strict=True):
        found = finding(known_or(f"fault_{code}", "fault_other"), host, why=problem)
        # A drained host takes no jobs, so its faults are only warnings.
        yield found._replace(level=WARNING) if is_drained else found


def _of_refused(chooser: str, peer: RefusedPeer) -> Finding:
    cause = "token" if peer["cause"].startswith("token_") else peer["cause"]
    code = known_or(f"refused_{cause}", "refused_other") if peer["hostname"] else "peer_tls"
    return finding(code, [peer["hostname"] or peer["address"]], chooser=chooser, why=peer["reason"])


def check_hosts(serving: dict[str, Status]) -> Iterator[Finding]:
    """`serving` has each chooser that serves, by name. Clients use the first."""
    first, status = next(iter(serving.items()))
    up = {row["hostname"] for row in status["rows"] if row["state"] == "up"}
    yield finding("hosts_report" if up else "no_hosts", chooser=first, count=len(up))
    for row in status["rows"]:
        yield from _of_host(row, status["chooser"]["version"])
    for name, one in serving.items():
        yield from (_of_refused(name, peer) for peer in one["chooser"]["refused"])
        if unheard := up - {row["hostname"] for row in one["rows"] if row["state"] != "gone"}:
            yield finding("host_unheard", unheard, chooser=name)
