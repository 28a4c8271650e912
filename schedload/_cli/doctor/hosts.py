"""What the choosers know to be wrong with hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from schedload._cli.doctor.findings import BROKEN, OK, WARNING, Finding, first_match
from schedload._model.text import counted

if TYPE_CHECKING:
    from schedload._model.messages import RefusedPeer, ReporterRow, Status

_ITS_LOG = "`journalctl -u slreportd` there"
_STATES = {
    "slow": (
        BROKEN,
        "slow: the reporter is connected, but silent",
        f"see whether the host is frozen or cut off, and read {_ITS_LOG}",
    ),
    "gone": (
        WARNING,
        "gone: the reporter is not connected",
        f"if the host should be up, read {_ITS_LOG}; if not, drain or forget it",
    ),
}
# How a note in `status` starts, a phrase in it, and what to make of it. The first that fits counts.
_NOTES = (
    ("unknown pool", "", BROKEN, "pool", "correct its pool field, or add the pool to chooser.yaml"),
    ("sensor ", " fails: ", BROKEN, "sensor", "run the sensor there, as the user schedload"),
    ("sensor ", "", WARNING, "sensor", f"{_ITS_LOG} shows the lines"),
    ("file system ", "", BROKEN, "sensor", "check the mount, or its path in reporter.yaml"),
    ("clock ", "", WARNING, "clock", "run an NTP client there and on the chooser"),
    ("", "", BROKEN, "gpu", f"try nvidia-smi there, and read {_ITS_LOG}"),
)  # fmt: skip
_TO_BE_ACCEPTED = {
    "another reporter": "give each host its own name, or stop the second reporter",
    "token": "put the farm's token in its reporter.yaml, as `slsetup host` does if that is"
    " unedited; each chooser needs the same tokens.json",
    "its limit": "raise max_connections in chooser.yaml",
}


def _of_host(row: ReporterRow, version: str) -> Iterator[Finding]:
    host = (row["hostname"],)
    notes = [note for note in row["problems"] if not note.startswith("drained: ")]
    is_drained = len(notes) < len(row["problems"])
    if row["state"] in _STATES and not is_drained:
        level, message, advice = _STATES[row["state"]]
        yield Finding(level, "hosts", message, advice, host)
    if row["version"] not in (None, version):
        message = f"the reporter is {row['version']}, and the chooser {version}"
        yield Finding(WARNING, "version", message, "upgrade the older one", host)
    for note in notes:
        level, check, advice = next(
            rest for start, phrase, *rest in _NOTES if note.startswith(start) and phrase in note
        )
        # Someone is at work on a drained host, and it takes no jobs.
        yield Finding(WARNING if is_drained else level, check, note, advice, host)


def _of_refused(chooser: str, peer: RefusedPeer) -> Finding:
    if name := peer["hostname"]:
        advice = first_match(peer["reason"], _TO_BE_ACCEPTED, f"read {_ITS_LOG}")
        return Finding(BROKEN, "hosts", f"refused by {chooser}: {peer['reason']}", advice, (name,))
    message = f"a reporter or a client could not connect to {chooser}: {peer['reason']}"
    advice = "install the farm's files there with slsetup"
    return Finding(WARNING, "certificate", message, advice, (peer["address"],))


def check_hosts(serving: dict[str, Status]) -> Iterator[Finding]:
    """`serving` has each chooser that serves, by name. Clients use the first."""
    first, status = next(iter(serving.items()))
    up = {row["hostname"] for row in status["rows"] if row["state"] == "up"}
    if up:
        yield Finding(OK, "hosts", f"{first} hears from {counted(len(up), 'host')}")
    else:
        yield Finding(BROKEN, "hosts", f"{first} hears from no host", "run `slsetup host` on each")
    for row in status["rows"]:
        yield from _of_host(row, status["chooser"]["version"])
    for name, one in serving.items():
        yield from (_of_refused(name, peer) for peer in one["chooser"].get("refused", ()))
        if unheard := up - {row["hostname"] for row in one["rows"] if row["state"] != "gone"}:
            advice = "list every chooser in the dhost of reporter.yaml"
            yield Finding(WARNING, "hosts", f"not reporting to {name}", advice, tuple(unheard))
