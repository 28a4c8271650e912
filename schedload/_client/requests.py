"""From a caller's keywords to the frame that asks for them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CoroutineType
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client.host import Host
from schedload._model import keywords
from schedload._model.errors import UsageError, suggestion
from schedload._model.text import parse_text
from schedload._model.units import KB, MB, parse_size, parse_wait
from schedload._wire import MAX_FRAME

if TYPE_CHECKING:
    from schedload._client.keyword_types import PartKeywords
    from schedload._model.messages import Grant


# Values by keyword, as a caller gave them. The chooser checks them.
Keywords = dict[str, Any]

_SETS = (set, frozenset)
_LIST_MARKS = frozenset(",[] \t\n")


def put_hosts(given: dict[str, Any]) -> dict[str, Any]:
    """In place: a `host` that lists several becomes the list `hosts`."""
    host = given.get("host")
    if isinstance(host, (list, tuple, *_SETS)) or (isinstance(host, str) and is_list(host)):
        from schedload._model.host_ranges import expand_hosts

        items = (
            [host] if isinstance(host, str) else sorted(host) if isinstance(host, _SETS) else host
        )
        names = expand_hosts(",".join(parse_text(one, "host", limit=MAX_FRAME) for one in items))
        if sum(map(len, names)) + 3 * len(names) > 0.9 * MAX_FRAME:
            raise UsageError(f"the names of {len(names):,} hosts are too long for one request")
        given["host"], given["hosts"] = None, list(dict.fromkeys(names))
    return given


def is_list(host: str) -> bool:
    return not _LIST_MARKS.isdisjoint(host)


def memory_warning(request: Mapping[str, Any]) -> str | None:
    """Other schedulers take a bare number as megabytes."""
    if (mem := request.get("mem")) and 0 < (size := parse_size(mem, "mem")) < MB:
        # By now `512k` cannot be told from `524288`, so this fits both.
        meant = f"{size}M" if size % KB else f"{size // KB}M or {size // KB}G"
        return f"mem is only {size} bytes; for more, give a larger unit, as in {meant}"
    return None


def check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise UsageError(f"unknown keyword {name}{suggestion(name, known)}")


def public(request: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a request from the library's caller, or raise if it has an undocumented keyword."""
    check_names(request, keywords.PUBLIC)
    return request


class ResourceReq:
    """One of the things that `Client.schedule` takes together, such as a host or a licence.

    Each keyword is also an attribute: None if it was left out, though `classes` is always a list.
    """

    __slots__ = ("_keywords",)

    def __init__(self, **request: Unpack[PartKeywords]) -> None:
        check_names(request, keywords.PART)
        self._keywords = request

    def __getattr__(self, name: str) -> Any:
        if name not in keywords.PART:
            raise AttributeError(f"a ResourceReq has no {name}{suggestion(name, keywords.PART)}")
        value: Any = self._keywords.get(name)
        if name == "classes":
            return [value] if isinstance(value, str) else list(value or ())
        return value

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self._keywords.items())
        return f"ResourceReq({given})"


def has_functions(part: Keywords) -> bool:
    return callable(part.get("match")) or callable(part.get("rating"))


def apply(function: Callable[[Host], Any], host: Host) -> Any:
    """Call a `match` or a `rating`. An `async def` would otherwise be true of every host."""
    result = function(host)
    if isinstance(result, CoroutineType):
        result.close()
        raise UsageError("a match or a rating must be a plain function, not an async one")
    return result


def split(request: Mapping[str, Any]) -> tuple[Keywords, Keywords]:
    """Sort keywords into those of a part and those of the hold as a whole."""
    part: Keywords = {}
    options: Keywords = {}
    for name, value in request.items():
        if name in keywords.WIRE_PART:
            part[name] = sorted(value) if isinstance(value, _SETS) else value
        elif value is not None:
            options[name] = parse_wait(value, name) if name == "wait" else value
    return part, options


def split_resources(
    resources: Iterable[ResourceReq], hold_options: Mapping[str, Any]
) -> tuple[list[Keywords], Keywords]:
    """The parts and options of `Client.schedule`."""
    check_names(hold_options, {*keywords.HOLD, "hold_load"})
    shared, options = split(hold_options)
    parts = []
    for resource in resources:
        if not isinstance(resource, ResourceReq):
            raise UsageError("schedule takes a list of ResourceReq")
        part = split(resource._keywords)[0]
        parts.append(part if "cpus" in part else shared | part)
    return parts, enclosing_job() | options


def picked(grant: Grant) -> dict[str, Any]:
    """The JSON of a pick."""
    slots = grant["slots"]
    return {
        "hostname": slots[0]["host"],
        "hostnames": [slot["host"] for slot in slots],
        "addresses": [slot.get("address", slot["host"]) for slot in slots],
        "key": grant["key"],
        "gpus": [slot.get("gpus", []) for slot in slots],
        "cpu_sets": [slot.get("cpu_set", []) for slot in slots],
    }


def enclosing_job() -> dict[str, Any]:
    """The keywords that name the job in which this process runs, if it runs in one."""
    if not (parent := os.environ.get("SCHEDLOAD_JOB_ID")):
        return {}
    given = {"parent": parent, "parent_rank": os.environ.get("SCHEDLOAD_RANK")}
    try:
        return keywords.read_keywords(given, keywords.WIRE_HOLD)
    except UsageError:  # They are not what we set.
        return {}


def hold_defaults() -> dict[str, Any]:
    return {"hold_key": os.urandom(5).hex(), "favor_host": None}
