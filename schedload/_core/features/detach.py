"""`detach`: a job that outlives its submitter needs a reporter that can say when it has ended."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Rule, never
from schedload._core.request import Part

_SUPERVISES = Rule(
    "a reporter that can follow a detached job",
    "cannot follow a detached job",
    "a host that can follow a detached job",
    test=lambda host: host.job_socket is not None,
    actual=lambda host: "its reporter cannot see the host's processes",
    could_pass_later=never,
)


def rules(attempt: Attempt, part: Part) -> Iterable[Rule]:
    return [_SUPERVISES] if part.keyword("detach") else ()
