"""The record of a host's fields, for when its reporter is away. The store keeps it too."""

from __future__ import annotations

from typing import Any

import msgpack

from schedload._core.hosts.state import FarmClasses, HostState
from schedload._model.fields import CLOSURE_FIELDS, Fields

# It has `name` and `left_at`, and may lack `closures` and `layers`.
HostRecord = dict[str, Any]

# Longer texts are left out, so that any host's record fits in etcd.
_LONGEST_TEXT = 200


def _short(layer: Fields) -> Fields:
    return {
        name: value
        for name, value in layer.items()
        if type(value) is not str or len(value) <= _LONGEST_TEXT or name in CLOSURE_FIELDS
    }


def host_record(host: HostState) -> HostRecord:
    """The layers stay packed, since they are seldom read and there may be 50,000 records."""
    return {
        "name": host.name,
        "left_at": None,
        "closures": {name: host.stored[name] for name in CLOSURE_FIELDS & host.stored.keys()},
        "layers": msgpack.packb([_short(host.const), _short(host.stored), _short(host.dynamic)]),
    }


def layers_of(record: HostRecord) -> list[Fields]:
    """The const, stored and dynamic fields."""
    const, *others = msgpack.unpackb(record["layers"]) if "layers" in record else ({}, {}, {})
    return [{"hostname": record["name"], "cpus": 1} | const, *others]


def has_facts_of(record: HostRecord, host: HostState) -> bool:
    return "layers" in record and layers_of(record)[:2] == [_short(host.const), _short(host.stored)]


def as_host(record: HostRecord, overlay: Fields | None, classes: FarmClasses) -> HostState:
    """A host that is in no table, with no measurements, since those are out of date."""
    host = HostState(record["name"], classes)
    (host.const, host.stored, _), host.overlay = layers_of(record), overlay
    host.merge_layers()
    host.recompute()
    host.fields |= {"down": True, "down_since": record["left_at"]}
    return host
