"""What `doctor` says."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from schedload._model.errors import without_secrets

# Broken: something that is meant to work does not. A warning: it works, but needs looking after.
OK, WARNING, BROKEN = "ok", "warning", "broken"


class Finding(NamedTuple):
    level: str
    check: str
    message: str
    advice: str | None = None
    hosts: tuple[str, ...] = ()


def gathered(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the hosts of which the same is said."""
    hosts: dict[Finding, set[str]] = {}
    for finding in findings:
        said = finding._replace(message=without_secrets(finding.message), hosts=())
        hosts.setdefault(said, set()).update(finding.hosts)
    return [one._replace(hosts=tuple(sorted(its, key=str.lower))) for one, its in hosts.items()]


def first_match(text: str, advice: dict[str, str], otherwise: str) -> str:
    """The advice for the first phrase that the text has."""
    return next((words for phrase, words in advice.items() if phrase in text), otherwise)
