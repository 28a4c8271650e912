"""Every rule of placement, in order. `placement/pipeline.py` says what each stage is for.

To add a rule, write its function and give it a line here. Picks, `explain`, `capacity`, free
slots, "impossible", wake-ups and the starvation guard all follow.
"""

from __future__ import annotations

from functools import partial

from schedload._core.features import detach, platform_groups, same, time_limits
from schedload._core.features.shares import hold_limit
from schedload._core.features.track_records.rules import TrackRules
from schedload._core.holds import loans
from schedload._core.index.compiled_query import HostRules
from schedload._core.placement import devices, fit, match, rating
from schedload._core.placement.pipeline import Pipeline
from schedload._core.state import FarmState


def build_pipeline(farm: FarmState) -> Pipeline:
    track_records = TrackRules(farm.records)
    return Pipeline(
        quotas=[
            partial(hold_limit, farm.ledger),
            time_limits.quotas,
            farm.role.quotas,
            farm.counters.quotas,
            farm.set_aside.counter_quotas,
            farm.shares.quotas,
            farm.booking_limits.quotas,
        ],
        refiners=[
            farm.groups.keep_to_platform,
            track_records.with_timings,
            farm.booking_rules.by_length,
            farm.sticky.keep_to_host,
            loans.past_a_drain,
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
                farm.booking_rules.unbooked,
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
                devices.unified_memory,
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
            farm.role.rules,
            detach.rules,
            loans.rules,
            farm.shares.small_enough_hosts,
            track_records.rules,
            farm.set_aside.host_rule,
            farm.booking_rules.rules,
            farm.booking_limits.rules,
            farm.groups.choose_platform,
            same.rules,
        ],
    )
