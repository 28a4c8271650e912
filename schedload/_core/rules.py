"""Every rule of placement, in order. `placement/pipeline.py` says what each stage is for.

To add a rule, write its function and give it a line here. Picks, `explain`, `capacity`, free
slots, "impossible", wake-ups and the starvation guard all follow.
"""

from __future__ import annotations

from functools import partial

from schedload._core.bookings.rules import BookingRules
from schedload._core.features import detach, platform_groups, same
from schedload._core.features.counters import Counters
from schedload._core.features.shares import Shares, hold_limit
from schedload._core.features.sticky import Sticky
from schedload._core.features.track_records.rules import TrackRules
from schedload._core.holds.ledger import Ledger
from schedload._core.index.compiled_query import HostRules
from schedload._core.placement import devices, fit, match, rating
from schedload._core.placement.pipeline import Pipeline
from schedload._core.queue.set_aside import SetAside


def build_pipeline(
    ledger: Ledger,
    counters: Counters,
    shares: Shares,
    groups: platform_groups.Groups,
    track_records: TrackRules,
    set_aside: SetAside,
    bookings: BookingRules,
    sticky: Sticky,
) -> Pipeline:
    return Pipeline(
        quotas=[
            partial(hold_limit, ledger),
            counters.quotas,
            set_aside.counter_quotas,
            shares.quotas,
        ],
        refiners=[
            groups.keep_to_platform,
            track_records.with_timings,
            bookings.by_length,
            sticky.keep_to_host,
        ],
        host_rules=HostRules(
            selection=[
                match.listed,
                match.in_class,
                match.in_pool,
                match.real,
                platform_groups.on_platform,
                match.matching,
                match.reservation,
                bookings.unbooked,
            ],
            availability=[
                match.reporting,
                match.undrained,
            ],
            room=[
                fit.load_limit,
                fit.cpus,
                fit.memory,
                devices.rules,
                fit.bound_cpus,
                fit.host_counters,
            ],
            ratings=[
                rating.by_position,
                rating.by_tightest_fit,
                track_records.by_run_time,
                rating.by_expression,
                rating.by_smallest_device,
            ],
        ),
        part_rules=[
            match.not_avoided,
            detach.rules,
            shares.small_enough_hosts,
            track_records.rules,
            set_aside.host_rule,
            bookings.rules,
            groups.choose_platform,
            same.rules,
        ],
    )
