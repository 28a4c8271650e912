"""Making the ledger agree with what an owner says that it holds."""

from __future__ import annotations

from typing import Any, NamedTuple

from schedload._core.holds.grants import Grants
from schedload._core.holds.hold import Hold
from schedload._core.holds.ledger import Ledger
from schedload._core.holds.owners import Owner
from schedload._core.hosts.membership import Membership
from schedload._core.policy import DEFAULT_ACCOUNT, Policy
from schedload._core.request import Caller, Request
from schedload._core.store_format import read_slots
from schedload._core.work import Pace, Work
from schedload._model.errors import Error, UsageError
from schedload._model.keywords import WIRE_HOLD, read_keywords
from schedload._model.units import parse_duration


class Claims(NamedTuple):
    caller: Caller
    session: str
    holds: list[dict[str, Any]]
    # The keys that the owner is still asking for.
    pending: list[str]
    # The number of its latest request. A later one may have overtaken this message.
    serial: int


class Reconciler:
    def __init__(self, ledger: Ledger, grants: Grants, membership: Membership, epoch: str) -> None:
        self._ledger = ledger
        self._grants = grants
        self._membership = membership
        self._epoch = epoch

    def reconcile(
        self, owner: Owner, claims: Claims, store_id: str, policy: Policy, now: float
    ) -> Work[tuple[list[str], list[Hold]]]:
        """Return the keys that are lost, and the holds that were taken in."""
        keys = [claim.get("hold_key") for claim in claims.holds]
        if not all(isinstance(key, str) for key in keys):
            raise UsageError("a hold needs a hold_key")
        listed, pace = {*keys, *claims.pending}, Pace()
        for hold in list(owner.holds.values()):
            if hold.key not in listed and hold.request.serial <= claims.serial:
                yield from self._grants.end(hold, now)
                if pace.is_due(100):
                    yield
        lost, adopted = [], []
        for claim in claims.holds:
            if claim["hold_key"] in owner.holds:
                continue
            try:
                taken_in = yield from self._adopt(claims, claim, store_id, policy, now)
            except UsageError:
                taken_in = None
            if taken_in:
                adopted.append(taken_in)
            else:
                lost.append(claim["hold_key"])
            if pace.is_due(250):
                yield
        return lost, adopted

    def _adopt(
        self, claims: Claims, claim: dict[str, Any], store_id: str, policy: Policy, now: float
    ) -> Work[Hold | None]:
        # This chooser granted it, or this store would have kept it. So it has lapsed.
        if claim.get("epoch") == self._epoch or (
            claim.get("exclusive") and claim.get("store") == store_id
        ):
            return None
        options = read_keywords(claim, WIRE_HOLD) | {"session": claims.session}
        caller, key = claims.caller, options["hold_key"]
        held = self._ledger.by_user.get(caller.user, {})
        if key in held or len(held) >= policy.max_holds_per_user:
            return None
        try:
            account = policy.account_for(caller.user, options.get("account"))
        except Error:
            account = DEFAULT_ACCOUNT
        age = parse_duration(claim.get("age", 0), "age")
        request = Request((), caller, account, options, now - age)
        hold = Hold(key, request, [], now - age)
        if request.hold_time is not None:
            renewed = parse_duration(claim.get("renewed", 0), "renewed")
            hold.expires = now - renewed + request.hold_time
        yield from read_slots(
            hold, claim.get("slots"), lambda name: self._membership.absent_entry(name, now), policy
        )
        hold.exclusive = hold.exclusive or bool(claim.get("exclusive"))
        # A fixed load may pass a load_limit, but it has no right to a device or a counter.
        is_fixed_load = request.fixed_pid and not any(
            slot.gpus or slot.cpu_set or slot.host_use or slot.farm_use for slot in hold.slots
        )
        if_free = hold.exclusive and not is_fixed_load
        is_in = yield from self._grants.reinstate(hold, now, policy, if_free=if_free)
        return hold if is_in else None
