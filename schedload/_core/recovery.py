"""Getting holds and history back: from the store after a restart, and from their owners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from schedload._core.farm import Farm
from schedload._core.holds.hold import WIRE_HOLD, Hold, Record, read_slots
from schedload._core.policy import DEFAULT_ACCOUNT
from schedload._core.request import Caller, Request
from schedload._model.errors import Error, UsageError
from schedload._model.keywords import read_keywords
from schedload._model.units import parse_duration


def restore(farm: Farm, saved: Mapping[str, Any], now: float) -> None:
    """Load a store into a new farm."""
    holds = []
    for key, record in saved.items():
        kind, _, name = key.partition("/")
        if kind == "host":
            farm.membership.restore_host(record)
        elif kind == "drain":
            farm.membership.drains[name] = record
        elif kind == "record":
            farm.records.restore_record(name, record)
        elif kind == "app":
            farm.records.app(name).restore(record)
        elif kind == "group":
            farm.groups.restore(key, record)
        elif kind == "usage":
            farm.usage.rows[key] = record
        elif kind == "hold":
            holds.append(record)
    farm.membership.left_at = dict(
        sorted(farm.membership.left_at.items(), key=lambda pair: pair[1])
    )
    for record in holds:
        _restore_hold(farm, record, now)
    farm.effects.changes.clear()
    if saved:
        farm.waiting.restarted(now)


def _restore_hold(farm: Farm, record: Record, now: float) -> None:
    options, offset = record["options"], farm.effects.wall_offset
    account = options.get("account", DEFAULT_ACCOUNT)
    request = Request((), Caller(*record["caller"]), account, options, now)
    hold = Hold(record["key"], request, [], min(now, record["granted_at"] - offset))
    request.since = hold.granted_at
    read_slots(
        hold, record["slots"], lambda name: farm.membership.absent_entry(name, now), farm.policy
    )
    hold.exclusive = record["exclusive"]
    if record["expires"] is not None:
        # However the wall clock has jumped, a hold gets no more than it was given.
        longest = request.hold_time or record["expires"] - record["granted_at"]
        hold.expires = min(record["expires"] - offset, now + longest)
    farm.reinstate(hold, now, if_free=False)


def reconcile(
    farm: Farm, caller: Caller, session: str, claim: dict[str, Any], store_id: str, now: float
) -> tuple[list[str], list[Hold]]:
    """Make the ledger agree with what an owner says it holds. Return the keys lost, and the
    holds taken in.

    `claim` has `holds`, the owner's records; `pending`, the keys that it is still asking for;
    and `serial`, the number of its latest request, since a later one may have overtaken this.
    """
    owner = farm.owners.heard(caller.user, session, now, farm.policy.owner_silence)
    records = [read_keywords(record, WIRE_HOLD) | {"claim": record} for record in claim["holds"]]
    listed = {record.get("hold_key") for record in records}.union(claim["pending"])
    for hold in list(owner.holds.values()):
        if hold.key not in listed and hold.request.serial <= claim["serial"]:
            farm.end(hold, now)
    lost, adopted = [], []
    for options in records:
        key = options.get("hold_key")
        if key is None:
            raise UsageError("a hold needs a hold_key")
        if key in owner.holds:
            continue
        taken_in = _adopt(farm, caller, options | {"session": session}, store_id, now)
        if taken_in:
            adopted.append(taken_in)
        else:
            lost.append(key)
    farm.waiting.serve(now, obstacles_moved=True)
    return lost, adopted


def _adopt(
    farm: Farm, caller: Caller, options: dict[str, Any], store_id: str, now: float
) -> Hold | None:
    claim, key = options["claim"], options["hold_key"]
    # This chooser has known the hold, or this store must have: so it lapsed.
    if claim.get("epoch") == farm.epoch or (
        claim.get("exclusive") and claim.get("store") == store_id
    ):
        return None
    held = farm.ledger.by_user.get(caller.user, {})
    if key in held or len(held) >= farm.policy.max_holds_per_user:
        return None
    try:
        account = farm.policy.account_for(caller.user, options.get("account"))
    except Error:
        account = DEFAULT_ACCOUNT
    age = parse_duration(claim.get("age", 0), "age")
    request = Request((), caller, account, options, now - age)
    hold = Hold(key, request, [], now - age)
    read_slots(
        hold, claim.get("slots"), lambda name: farm.membership.absent_entry(name, now), farm.policy
    )
    hold.exclusive = hold.exclusive or bool(claim.get("exclusive"))
    if request.hold_time is not None:
        hold.expires = now - parse_duration(claim.get("renewed", 0), "renewed") + request.hold_time
    return (
        hold
        if farm.reinstate(hold, now, if_free=hold.exclusive and not request.fixed_pid)
        else None
    )
