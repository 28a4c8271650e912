"""Every kind of record in the chooser's store. docs/formats.md says how to change one."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgpack

from schedload._model import keywords
from schedload._model.errors import UsageError
from schedload._model.fields import DRAINED, RESERVED, check_fields, parse_hostname
from schedload._model.stored import (
    ENDING,
    Complain,
    IfPresent,
    MapOf,
    NotEmpty,
    OrElse,
    OrNone,
    Shape,
    Undecodable,
    checker,
    parse_scalar,
    read_record,
    version_of,
)
from schedload._model.text import parse_text
from schedload._model.units import parse_number

FORMAT_VERSION = 1
# The key of the record that holds the version, and an id that tells this store from any other.
ABOUT = "store"
# The key of the record that holds the farm's time of day.
CLOCK = "clock/farm"

_MAX_BORN_ITEMS = 8


def unpack(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data)
    except (ValueError, TypeError):
        return Undecodable()


def parse_born(value: object, what: str) -> object:
    """A reporter's mark for a process. Listings show it, so it must be fit for JSON."""
    items = value if isinstance(value, list) else [value]
    if len(items) > _MAX_BORN_ITEMS:
        raise UsageError(f"{what} is too long")
    for item in items:
        if isinstance(item, str):
            parse_text(item, what, limit=200)
        elif item is not None:
            parse_number(item, what)
    return value


def _closure_fields(kind: str) -> dict[str, Shape]:
    texts = dict.fromkeys((kind, f"{kind}_by", f"{kind}_id"), parse_scalar)
    return texts | dict.fromkeys((f"{kind}_at", f"{kind}_until"), float)


def _pending(kind: str) -> Shape:
    """Stored fields that a reporter has yet to take. None removes a field."""
    shapes = {name: OrElse(OrNone(its), None) for name, its in _closure_fields(kind).items()}
    return shapes | {kind: parse_scalar, f"{kind}_id": IfPresent(OrNone(parse_scalar))}


_HOST = {
    "name": parse_hostname,
    "left_at": OrElse(OrNone(float), None),
    "closures": IfPresent(
        {
            name: IfPresent(shape)
            for kind in (RESERVED, DRAINED)
            for name, shape in _closure_fields(kind).items()
        }
    ),
    # Checking these would double the time of a restore, so `with_sound_layers` does that later.
    "layers": IfPresent(bytes),
}
# A host's const, stored and dynamic fields.
_check_layers = checker((check_fields, check_fields, check_fields), "layers")
_BOOKING = {
    "start": float,
    "end": OrNone(float),
    "kind": keywords.Choice((RESERVED, DRAINED)),
    "key": str,
    "user": str,
    "text": str,
    "id": str,
    # A jump of the farm's time has started or ended it. It is kept in case the time comes back.
    "passed": IfPresent(bool),
}
_CLOCK = {
    "time": float,
    **dict.fromkeys(("lag", "lag_ends"), OrElse(float, 0)),
    "doubted": IfPresent(bool),
}

_LOG = {"path": bytes, "inode": str, "offset": int}
# `batch_log` is no longer written.
_OPTIONS = {name: keywords.WIRE_HOLD[name] for name in keywords.STORED} | {"batch_log": _LOG}
_SLOT = {
    "host": parse_hostname,
    "load": OrElse(float, 1),
    **dict.fromkeys(("mem", "gpu_mem", "pid"), IfPresent(int)),
    **dict.fromkeys(("gpus", "cpu_set"), IfPresent([int])),
    "use": IfPresent(MapOf(int)),
    "born": IfPresent(parse_born),
}
_HOLD = {
    "key": str,
    # The user, and the host and PID that asked.
    "caller": (str, str, int),
    "options": {name: IfPresent(shape) for name, shape in _OPTIONS.items()},
    "slots": NotEmpty([_SLOT]),
    "exclusive": OrElse(bool, True),
    "granted_at": float,
    "expires": OrNone(float),
    **dict.fromkeys(("released", "disowned"), IfPresent(bool)),
}

_FACTS = {
    "id": str,
    "batch": OrElse(OrNone(str), None),
    "user": str,
    "command": OrElse(str, ""),
    **dict.fromkeys(("comment", "program", "needs", "name", "spool"), IfPresent(str)),
    "batch_size": IfPresent(int),
    "app": OrElse(OrNone(str), None),
    "account": OrElse(str, ""),
    "hostnames": [str],
    "gpus": [[int]],
    **dict.fromkeys(("cpus", "mem"), OrElse(float, 0)),
    "use": OrElse(MapOf(int), {}),
    "waited": OrElse(float, 0),
}
_COPY = {
    "host": str,
    "address": OrElse(OrNone(str), None),
    "start": {
        **dict.fromkeys(("rank", "uid", "pid", "born", "session", "session_born"), int),
        "namespace": str,
        "log": IfPresent(_LOG),
        "grace": IfPresent(float),
    },
    "is_supervised": bool,
    "ending": OrElse(OrNone(ENDING), None),
    "is_unseen": OrElse(bool, False),
    "peak_mem": OrElse(int, 0),
    "is_written_off": IfPresent(bool),
    # The peak memory, the seconds measured, and those weighted by the percentage of use.
    "gpu_use": IfPresent((int, float, float)),
}
_JOB = {
    "facts": _FACTS,
    "started": float,
    "key": str,
    "session": str,
    "serial": int,
    "is_detached": bool,
    "copies": [_COPY],
    "is_charged": OrElse(bool, True),
    "cancelled_by": OrElse(OrNone(str), None),
    "cancel_grace": IfPresent(float),
    "is_abandoned": OrElse(bool, False),
    "output": IfPresent({"host": str, "path": bytes}),
    "fails_fast": IfPresent(bool),
    "freed_hold": OrElse(OrNone(_HOLD), None),
}
_PLAN = {
    "spool": str,
    "facts": _FACTS,
    "submitted": float,
    "reason": OrElse(str, ""),
    "current": OrElse(int, 1),
    "may_retry": OrElse(bool, True),
    "cancelled_by": OrElse(OrNone(str), None),
    "progress": IfPresent(dict.fromkeys(("jobs", "ok", "failed", "running", "waiting"), int)),
    "log": IfPresent(_LOG),
    "numbers": IfPresent((int, int)),
    "fetches": IfPresent(bool),
}


def ended_job(path: Shape) -> dict[str, Shape]:
    """A row of the history. A log's path is bytes in the store, and text in history.db."""
    place = _LOG | {"path": path, "host": str, "address": OrNone(str), "end": OrNone(int)}
    place |= {"sum": IfPresent(int), "kept_on": IfPresent((str, OrNone(str)))}
    return _FACTS | {
        **dict.fromkeys(("started", "elapsed", "cpu_time"), OrElse(OrNone(float), None)),
        "ended": float,
        "status": OrNone(int),
        "reason": str,
        **dict.fromkeys(("cancelled_by", "message"), OrElse(OrNone(str), None)),
        "peak_mem": OrElse(OrNone(int), None),
        "logs": OrElse([place], []),
        "copies": IfPresent([{"state": str, "status": OrNone(int)}]),
        **dict.fromkeys(("gpu_util", "peak_gpu_mem"), IfPresent(int)),
    }


# A count, a mean and a variance.
_AVERAGE = (int, float, float)
_TRACK_RECORD = {
    **dict.fromkeys(("allowance", "streak", "failures", "unblamed", "day", "today"), int),
    **dict.fromkeys(("total_ok", "total_failed", "total_wrong"), int),
    **dict.fromkeys(("run_time", "turnaround"), _AVERAGE),
}
_APP = {
    # Hosts, and whether the last job on each went well.
    "latest": [(str, bool)],
    "failing": bool,
    "usual_failures": IfPresent(float),
    **dict.fromkeys(("sizes", "base_time"), _AVERAGE),
}

_REPORTER = {
    # The hashes of its own secret, and of the token with which it last joined.
    "sha256": str,
    "token": OrElse(OrNone(str), None),
    # Where it vouches for users, and the public key that checks its tickets.
    "voucher": IfPresent({"machine": str, "socket": str, "uid": int, "key": bytes}),
}
_LOGIN = {
    "kind": keywords.Choice(("login", "link", "browser")),
    "user": str,
    "origin": OrElse(str, ""),
    # The hashes of the token and the logins that it came from, the token first.
    "parents": NotEmpty([str]),
    **dict.fromkeys(("created", "expires"), float),
    # What lets a process go on after `expires`, and when one was last connected.
    "resume": IfPresent(bytes),
    "used": IfPresent(float),
    # Whether it has an administrator's rights. Only a link, and its browser, can.
    "admin": IfPresent(bool),
}

# How far usage.db has counted: its latest write, the latest sample in that, and times with none.
_METER = {"serial": int, "sampled_until": float, "gaps": [(float, float)]}
# What is needed to count an ended job again, if write number `serial` of usage.db was not made.
_METERING = {"serial": int, "app": str, "gpus": float, "since": float, "granted_at": OrNone(float)}

# A record's key is its kind, a slash and its name.
KINDS: dict[str, Shape] = {
    # When a chooser last ran; and the seconds by which old records have yet to age, until when.
    "clock": _CLOCK,
    "host": _HOST,
    "reporter": _REPORTER,
    "login": _LOGIN,
    # The dhost of a reporter that does not list this chooser first, as far as this chooser.
    "later": {"choosers": NotEmpty([(str, int)])},
    "booking": _BOOKING,
    "reserve": _pending(RESERVED),
    "drain": _pending(DRAINED),
    "hold": _HOLD,
    "job": _JOB,
    "ended": ended_job(bytes) | {"metering": IfPresent(_METERING)},
    "meter": _METER,
    # Who cancelled a job or batch that may yet ask for room.
    "cancelled": str,
    "plan": _PLAN,
    "spool": {"spool": str, "host": str, "heard_at": float, "promoted": OrElse([str], [])},
    "record": _TRACK_RECORD,
    "app": _APP,
    "group": {"level": str, "platform": str, "succeeded": bool, "failed": bool},
    "sticky": {"host": str, "until": float},
    # The total, the recent figure, and when that was last decayed.
    **dict.fromkeys(("usage/user", "usage/account", "usage/host"), (float, float, float)),
}
_KEY = re.compile(f"({'|'.join(KINDS)})/(.*)", re.DOTALL)


def check_version(saved: Mapping[str, Any], where: object) -> None:
    """Refuse a store that has records, unless it says that they are in this format."""
    if not saved:
        return
    try:
        version = version_of(saved.get(ABOUT, {}))
    except UsageError as error:
        problem = f"has a damaged record {ABOUT}: {error}"
    else:
        if version == FORMAT_VERSION:
            return
        problem = f"has format {version}, and this slchoosed reads {FORMAT_VERSION}"
    raise UsageError(f"the store in {where} {problem}; it is left as it is")


def read_about(saved: Mapping[str, Any], new_id: str, complain: Complain) -> dict[str, Any]:
    """The ABOUT record of a store that `check_version` has passed, or of a new one."""
    about = saved.get(ABOUT, {"version": FORMAT_VERSION, "id": new_id})
    check = checker({"version": int, "id": OrElse(str, new_id)})
    return dict(read_record(check, about, f"the stored record {ABOUT}", complain))


def read_clock(saved: Mapping[str, Any]) -> dict[str, float] | None:
    """The CLOCK record, if it can be used. Any damage is named when the whole store is read."""
    alone = {CLOCK: saved[CLOCK]} if CLOCK in saved else {}
    return next(iter(read_store(alone, lambda damage: None)["clock"].values()), None)


def read_store(saved: Mapping[str, Any], complain: Complain) -> dict[str, dict[str, Any]]:
    """The records that can be used, by kind and name."""
    records: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
    checkers = {kind: checker(shape) for kind, shape in KINDS.items()}
    for key, value in saved.items():
        what = f"the stored record {key}"
        if found := _KEY.fullmatch(key):
            if (record := read_record(checkers[found[1]], value, what, complain)) is not None:
                records[found[1]][found[2]] = record
        elif key != ABOUT:
            complain(f"{what} is skipped: its kind is unknown")
    return records


def with_sound_layers(record: dict[str, Any], complain: Complain) -> dict[str, Any]:
    """A host's record from `read_store`, without its `layers` if they are damaged."""
    try:
        _check_layers(unpack(record["layers"]), [])
    except UsageError as error:
        complain(f"the stored record host/{record['name'].lower()} is used in part: {error}")
        return {key: value for key, value in record.items() if key != "layers"}
    return record


def skipped(saved: Mapping[str, Any], stored: dict[str, dict[str, Any]], kind: str) -> list[str]:
    """The names of the records of one kind that `read_store` could not use."""
    names = (key.removeprefix(kind + "/") for key in saved if key.startswith(kind + "/"))
    return [name for name in names if name not in stored[kind]]
