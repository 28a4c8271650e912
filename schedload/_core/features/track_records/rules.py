"""What track records add to the pipeline: doubted hosts, probes, and the rating `fastest`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from schedload._core.changes import CALLER_SPECIFIC
from schedload._core.features.track_records.apps import (
    ANY_APP,
    FAILURES_TO_BENCH,
    SPEED_SAMPLES,
    App,
)
from schedload._core.features.track_records.records import Records
from schedload._core.hosts.state import HostState
from schedload._core.placement.attempt import EMPTY, NOW, Attempt
from schedload._core.placement.rating import Rating
from schedload._core.placement.rule import DOUBTED, FAILING, NORMAL, Preference, Rule, never
from schedload._core.policy import Policy
from schedload._core.request import FASTEST, Part, Query, is_default_name

# Under `fastest`, one job in this many tries a little-known host from among the first few.
_EXPLORE_EVERY = 4
_EXPLORE_AMONG = 200


def crowding(host: HostState, load: float) -> float:
    """How many times longer a job would take here than on the same host when idle."""
    return max(1.0, (host.adj_load + load) / host.cpus)


class TrackRules:
    def __init__(self, records: Records) -> None:
        self._records = records

    def with_timings(self, attempt: Attempt, query: Query) -> Query:
        if query.rating != FASTEST:
            return query
        request = attempt.request
        name = request.named_app or ""
        app = self._records.apps.get(name)
        is_small = bool(app and request.size and request.size < 0.9 * app.sizes.mean)
        return query._replace(speed=(name, app.version if app else 0, is_small))

    def by_run_time(self, query: Query, policy: Policy) -> Rating | None:
        """Finish soonest. A small job leaves the second half of a fast host to the large ones."""
        if not query.speed:
            return None
        name, _, is_small = query.speed

        def rate(host: HostState) -> tuple[int, float, float] | None:
            if host.rating <= 0:
                return None
            load = query.needs.load_on(host)
            time = 1 / self._records.speed(name, host) * crowding(host, load)
            if not is_small or host.adj_load + load <= host.cpus / 2:
                return 0, time, host.rating
            return (1, -time, host.rating) if host.free_cpus >= 1 else (2, time, host.rating)

        return Rating(rate, cost=8)

    def rules(self, attempt: Attempt, part: Part) -> Iterable[Rule | Preference]:
        request, records = attempt.request, self._records
        name = request.app
        if not (name or request.session) or attempt.horizon is EMPTY:
            return ()
        found = list(self._by_record(attempt, name)) if name and records.restricts(name) else []
        if request.session and not request.job and records.has_doubts(ANY_APP):
            found.append(self._by_failed_starts(attempt.now))
        app = records.apps.get(name or "")
        if app and part.query.rating == FASTEST and not part.favor_host:
            found += _exploration(attempt, app)
        return found

    def _by_failed_starts(self, now: float) -> Rule:
        """For owned holds, which may never report a success. So time clears a host, not probes."""

        def failures(host: HostState) -> int:
            return self._records.failed_starts(host, now)

        return Rule(
            "able to start jobs",
            "has failed to start jobs",
            "a host that can start jobs",
            lambda host: failures(host) < FAILURES_TO_BENCH,
            lambda host: f"it could not start its last {failures(host)}",
            never,
            cost=8,
            rank=lambda host: FAILING if failures(host) else NORMAL,
            is_temporary=True,
            topics=(CALLER_SPECIFIC,),
            is_waivable=True,
        )

    def _by_record(self, attempt: Attempt, name: str) -> Iterator[Rule | Preference]:
        records, now = self._records, attempt.now
        due = list(filter(None, map(attempt.table.hosts.get, records.due_for_probe(name))))
        due_keys = {host.key for host in due}
        topics = (CALLER_SPECIFIC,) if is_default_name(name) and records.has_doubts(name) else ()

        def allowance(host: HostState) -> float:
            # A parent of the same app would never end, if it used up the allowance.
            is_idle = attempt.horizon is not NOW or (attempt.lender and attempt.lender.host is host)
            free = records.free_allowance(name, host, now, once_idle=bool(is_idle))
            return free - attempt.taken_on.get(host.key, 0)

        def rank(host: HostState) -> int:
            if not records.has_failed(name, host):
                return NORMAL
            return FAILING if records.is_benched(name, host) else DOUBTED

        def may_try(host: HostState) -> bool:
            if not records.is_benched(name, host):
                return True
            return host.key in due_keys or records.is_rested(name, host, now)

        def describe(host: HostState) -> str:
            return records.describe(name, host, now)

        def probe(offers: list[tuple[HostState, int]]) -> HostState | None:
            usable = {host for host, its_rank in offers if its_rank <= FAILING}
            return next(filter(usable.__contains__, due), None)

        yield Rule(
            "within its allowance for this app",
            "has used up the allowance or daily quota for this app",
            "room in a host's allowance or daily quota for this app",
            lambda host: allowance(host) > 0,
            describe,
            never,
            slots=allowance,
            cost=15,
            rank=rank,
            is_temporary=True,
            topics=topics,
        )
        yield Rule(
            "in good standing for this app",
            "has failed too many of these jobs",
            "a host that has not been failing these jobs",
            may_try,
            describe,
            never,
            cost=8,
            is_temporary=True,
            topics=topics,
            is_waivable=True,
        )
        if due:
            yield Preference(probe, also=due)


def _exploration(attempt: Attempt, app: App) -> list[Preference]:
    """Large jobs are not used for trials."""
    if app.jobs % _EXPLORE_EVERY or (attempt.request.size or 1) > 1.1 * app.sizes.mean:
        return []

    def choose(offers: list[tuple[HostState, int]]) -> HostState | None:
        good = [host for host, rank in offers[: _EXPLORE_AMONG + 1] if rank == NORMAL]
        if not good or app.samples(good[0]) <= SPEED_SAMPLES:
            return None
        untried = (host for host in good if host.free_cpus and app.samples(host) <= SPEED_SAMPLES)
        return max(untried, key=app.samples, default=None)

    return [Preference(choose, among_first=_EXPLORE_AMONG + 1)]
