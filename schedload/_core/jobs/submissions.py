"""The ids that submitters have asked for room under, and those that were cancelled.

A job that has not started is at times neither a waiter nor a hold: its submitter may be stopped,
or about to ask again. The same goes for a batch. A cancel must reach those too.
"""

from __future__ import annotations

from collections import OrderedDict

from schedload._core.effects import Effects
from schedload._core.holds.owners import Owners
from schedload._core.jobs.plans import Plans
from schedload._core.request import Request
from schedload._model.errors import BatchCancelled, JobCancelled
from schedload._model.job_ids import first_try

_MOST_REMEMBERED = 50_000
_MOST_CANCELLED = 10_000


class Submissions:
    def __init__(self, effects: Effects, owners: Owners) -> None:
        self._effects, self._owners = effects, owners
        # By the id of a job that has not started, or of a batch: its latest request.
        self.requests: OrderedDict[str, Request] = OrderedDict()
        # Who cancelled each. `ID/USER` counts only if that id turns out to be that user's.
        self.cancelled: dict[str, str] = {}
        self.plans = Plans(effects)

    def _cancelled_by(self, name: str, user: str) -> str | None:
        if by := self.cancelled and (
            self.cancelled.get(name) or self.cancelled.get(f"{name}/{user}")
        ):
            return by
        plan = self.plans.by_id.get(name)
        return plan.submitter.cancelled.get(name) if plan else None

    def refusal(
        self, job_id: str | None, batch: str | None = None, user: str = ""
    ) -> JobCancelled | None:
        if by := self._cancelled_by(batch or "", user):
            return BatchCancelled(f"{batch} was cancelled by {by}")
        for name in {job_id, first_try(job_id, batch)} if job_id else ():
            if by := self._cancelled_by(name, user):
                return JobCancelled(f"job {name} was cancelled by {by}")
        return None

    def check(self, request: Request) -> None:
        if error := self.refusal(request.job_id, request.options.get("batch"), request.caller.user):
            raise error

    def remember(self, name: str, request: Request) -> None:
        self.requests[name] = request
        if len(self.requests) <= _MOST_REMEMBERED:
            return
        for _ in range(2):  # Look at more than are added, since a live request is put back.
            oldest, its_request = self.requests.popitem(last=False)
            if self._owners.find(its_request.caller.user, its_request.session):
                self.requests[oldest] = its_request

    def cancel(self, name: str, by: str) -> None:
        self.cancelled[name] = self._effects.changes["cancelled/" + name] = by
        if len(self.cancelled) > _MOST_CANCELLED:
            self._forget_cancel(next(iter(self.cancelled)))

    def _forget_cancel(self, name: str) -> None:
        if self.cancelled.pop(name, None):
            self._effects.changes["cancelled/" + name] = None

    def finish(self, name: str, *, keeps_cancel: bool) -> None:
        """Forget an id whose submitter has finished."""
        if not keeps_cancel:
            self._forget_cancel(name)
        self.requests.pop(name, None)
