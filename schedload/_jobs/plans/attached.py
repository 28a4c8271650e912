"""Carrying a plan out in the command that the user is waiting for."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from schedload._jobs.job import warn
from schedload._jobs.plans.plan_run import PlanRun
from schedload._jobs.signals import Forwarding
from schedload._model.endings import INTERRUPTED
from schedload._model.errors import Error, RefusedError


def carry_out(run: PlanRun, show: Callable[[], object]) -> int | None:
    """Return once it is over, with the signal that stopped it if one did."""
    dispatcher, updates = run.dispatcher, run.updates
    stopped = RefusedError("it was interrupted", cause=INTERRUPTED)
    with Forwarding(dispatcher, lambda: run.stop(stopped)) as signals:
        run.start()
        while not run.ending:
            show()
            dispatcher.loop.turn(min(dispatcher.keep_up(), updates.keep_up()))
    if signals.ended_by and (run.plan.is_batch or "reason" in run.ending):
        run.status = 128 + signals.ended_by
        run.error = None if run.error is stopped else run.error
        if "status" in run.ending:
            run.ending["status"] = run.status
    updates.forget_failure()
    updates.end(run.ending)
    give_up_at = monotonic() + updates.api.choosers.timeout
    while updates.has_endings and not updates.error and monotonic() < give_up_at:
        dispatcher.loop.turn(min(dispatcher.keep_up(), updates.keep_up()))
    return signals.ended_by


def follow_with_hook(run: PlanRun) -> None:
    if "on_end" in run.plan.options:
        from schedload._jobs.plans.hook import run_hook

        try:
            run_hook(run.plan, run.status)
        except (Error, OSError) as error:
            warn(error)
