"""Writing a hold to the store, and making one from the store or from an owner's claim."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from schedload._core.holds.hold import Hold, Slot
from schedload._core.hosts.state import HostState
from schedload._core.policy import DEFAULT_ACCOUNT, Policy
from schedload._core.request import Caller, Request
from schedload._core.work import Pace, Work, finish
from schedload._model import keywords
from schedload._model.fields import MAX_CPUS

HoldRecord = dict[str, Any]
FindHost = Callable[[str], HostState]


def store_key(hold: Hold) -> str:
    # The length keeps user a/b with key c apart from user a with key b/c.
    return f"hold/{len(hold.user)}/{hold.user}/{hold.key}"


def hold_record(hold: Hold, wall_offset: float) -> HoldRecord:
    request, caller = hold.request, hold.request.caller
    options = request.options | {"hold_time": request.hold_time, "account": request.account}
    return {
        "key": hold.key,
        "caller": [caller.user, caller.host, caller.pid],
        "options": {name: options[name] for name in keywords.STORED if options.get(name)},
        "slots": [slot.record() for slot in hold.slots],
        "exclusive": hold.exclusive,
        "granted_at": hold.granted_at + wall_offset,
        "expires": None if hold.expires is None else hold.expires + wall_offset,
        "released": hold.is_released,
        "disowned": hold.is_disowned,
    }


def read_hold(
    record: HoldRecord, find: FindHost, policy: Policy, wall_offset: float, now: float
) -> Hold:
    options, (user, host, pid) = record["options"], record["caller"]
    account = options.get("account", DEFAULT_ACCOUNT)
    request = Request((), Caller(user=user, host=host, pid=pid), account, options, now)
    hold = Hold(record["key"], request, [], min(now, record["granted_at"] - wall_offset))
    request.since = hold.granted_at
    finish(add_slots(hold, record["slots"], find, policy))
    hold.exclusive, hold.stored = record["exclusive"], True
    hold.is_released = record.get("released", False)
    hold.is_disowned = record.get("disowned", False)
    if record["expires"] is not None:
        # However the wall clock has jumped, a hold gets no more than it was given.
        longest = request.hold_time or record["expires"] - record["granted_at"]
        hold.expires = min(record["expires"] - wall_offset, now + longest)
    return hold


def add_slots(
    hold: Hold, records: Iterable[dict[str, Any]], find: FindHost, policy: Policy
) -> Work[None]:
    """Give a hold the slots that these checked records describe."""
    pace = Pace()
    for rank, record in enumerate(records):
        use = sorted(dict(record.get("use", ())).items())
        slot = Slot(
            find(record["host"]),
            min(record.get("load", 1), MAX_CPUS),
            record.get("mem", 0),
            tuple(pair for pair in use if pair[0] not in policy.counters),
            tuple(pair for pair in use if pair[0] in policy.counters),
        )
        slot.gpus, slot.cpu_set = tuple(record.get("gpus", ())), tuple(record.get("cpu_set", ()))
        if slot.gpus and record.get("gpu_mem"):
            slot.gpu_mem, slot.gpu_user = record["gpu_mem"], hold.user
        hold.slots.append(slot)
        hold.exclusive = hold.exclusive or slot.is_exclusive()
        if record.get("pid"):
            hold.attach(rank, record["pid"], record.get("born"))
        if pace.is_due(60 + 5 * len(slot.cpu_set)):
            yield
