"""Requests whose `match` or `rating` is a Python function.

The functions run here, over a listing, and the chooser is sent the names of the hosts that they
accept. While the request waits they run again, and it is sent again if their answer has changed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import isfinite
from time import monotonic
from typing import Any

from schedload._client import requests, steps
from schedload._client.failover import Choosers, Outdated, Waiter
from schedload._client.host import Host
from schedload._client.requests import Keywords
from schedload._model import keywords
from schedload._model.errors import NoHostError, NoMatchError, UnavailableError
from schedload._model.units import format_duration
from schedload._wire import Message

ListHosts = Callable[..., Awaitable[list[Host]]]


# A little less than the time between a chooser's `waiting` frames.
_LISTING_SECONDS = 0.9
# Listing a large farm is slow, so a waiter spends at most one part in this many on it.
_LISTING_PARTS = 10


def _without_functions(part: Keywords) -> Keywords:
    return {name: value for name, value in part.items() if not callable(value)}


async def _with_candidates(part: Keywords, list_hosts: ListHosts) -> Keywords:
    if not requests.has_functions(part):
        return part
    match, rating, part = part.get("match"), part.get("rating"), _without_functions(part)
    part["host"] = part.pop("hosts", part.get("host"))
    selection = {name: part[name] for name in keywords.SELECTION if part.get(name) is not None}
    del part["host"]
    found = await list_hosts(**{"allow_reserved": False} | selection)
    if not (selection.keys() & {"classes", "host"} or part.get("mine")):
        found = [host for host in found if not host.get("by_request")]
    if callable(match):
        found = [host for host in found if requests.apply(match, host)]
    if callable(rating):
        rated = [(requests.apply(rating, host), host["hostname"].lower(), host) for host in found]
        usable = [entry for entry in rated if entry[0] is not None and isfinite(entry[0])]
        found = [host for _, _, host in sorted(usable)]
        part["ranked"] = True
        part.pop("here", None)
    return part | {"among": [host["hostname"] for host in found]}


class _Candidates:
    """`frame` is the request, with the hosts that the functions last accepted."""

    def __init__(self, list_hosts: ListHosts, request: Message) -> None:
        self._list_hosts, self._request = list_hosts, request
        self.frame: Message = {}
        self.due_at = 0.0

    async def update(self) -> bool:
        """Say whether `frame` has changed."""
        began, before = monotonic(), self.frame
        parts = [await _with_candidates(part, self._list_hosts) for part in self._request["parts"]]
        self.frame = self._request | {"parts": parts}
        self.due_at = began + max(_LISTING_SECONDS, _LISTING_PARTS * (monotonic() - began))
        return self.frame != before

    @property
    def are_all_avoided(self) -> bool:
        """Whether a job has already failed to start on each host that the functions accept."""
        return any(
            part.get("among") and set(part["among"]) <= set(part.get("avoid", ()))
            for part in self.frame["parts"]
        )

    async def update_if_due(self) -> bool:
        try:
            return monotonic() >= self.due_at and await self.update()
        except UnavailableError:  # Keep waiting while no chooser answers.
            self.due_at = monotonic() + _LISTING_SECONDS
            return False


async def _check_possible(choosers: Choosers, request: Message) -> None:
    """Raise if no host could ever do, whatever the functions might say."""
    parts = list(map(_without_functions, request["parts"]))
    answer = await choosers.call(request | {"op": "explain", "parts": parts, "brief": True})
    if answer["explanation"]["outcome"] == "impossible":
        raise NoMatchError(answer["explanation"]["text"]) from None


async def _await_change(candidates: _Candidates, waiter: Waiter) -> bool:
    """Wait outside the queue, which takes no request that cannot fit. False if the time is up."""
    while monotonic() < waiter.ends_at:
        if waiter.on_waiting:
            waiter.on_waiting({"next": _LISTING_SECONDS})
        await steps.sleep(max(0, min(candidates.due_at, waiter.ends_at) - monotonic()))
        if await candidates.update_if_due():
            return True
    return False


async def send_with_functions(
    choosers: Choosers, list_hosts: ListHosts, request: Message, waiter: Waiter | None
) -> Any:
    candidates = _Candidates(list_hosts, request)
    await candidates.update()
    if waiter is None:
        return await choosers.call(candidates.frame)
    waiter.is_outdated = candidates.update_if_due
    while True:
        try:
            return await choosers.call(candidates.frame, waiter=waiter)
        except Outdated:
            pass
        except NoMatchError as refusal:
            if candidates.are_all_avoided:
                raise
            await _check_possible(choosers, request)
            if not await _await_change(candidates, waiter):
                waited = format_duration(waiter.seconds)
                message = f"in {waited}, the function accepted no host that would do"
                raise NoHostError(message, refusal.explanation) from None
        waiter.is_retrying = True
