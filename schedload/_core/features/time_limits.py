"""`max_timeout`: the longest that a job may ask to run."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._core.placement.attempt import Attempt
from schedload._core.placement.rule import Quota
from schedload._core.policy import Policy
from schedload._model.units import format_duration


def why_too_long(limit: float | None, policy: Policy) -> str | None:
    """`limit` is None if none was asked for, and 0 for no limit at all."""
    most = policy.max_timeout
    if most is None or limit is None or 0 < limit <= most:
        return None
    asked = format_duration(limit) if limit else "no limit"
    return f"a job may run for {format_duration(most)}, by max_timeout, and this asks for {asked}"


def quotas(attempt: Attempt) -> Iterable[Quota]:
    """For `explain`. A job is refused on admission, since waiters of any length share a try."""
    request = attempt.request
    if attempt.policy.max_timeout is None or request.terms or request.job_id:
        return ()
    limit = request.options.get("time_limit")
    if (limit or request.job) and (why := why_too_long(limit, attempt.policy)):
        return [Quota("max_timeout", "max_timeout", "a longer max_timeout", 0, lambda: why)]
    return ()
