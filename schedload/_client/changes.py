"""Changing one host or many, and reserving and draining them."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client import requests, steps
from schedload._client.api import REPORTER_SECONDS, ChooserApi, each_chooser
from schedload._client.failover import Waiter
from schedload._client.local_times import local_sentence, local_text
from schedload._client.rpc import ChooserUnreachable, OnWaiting
from schedload._client.times import Moment, on_day_of, parse_period, parse_time
from schedload._model.addresses import format_address
from schedload._model.errors import Error, RefusedError, UnavailableError, UsageError, error_class
from schedload._model.fields import without_nil
from schedload._model.text import some_of
from schedload._model.units import format_duration, parse_switch, parse_wait
from schedload._system.ids import new_id
from schedload._wire import Message

if TYPE_CHECKING:
    from schedload._client.keyword_types import Duration, Hosts, ReserveKeywords

# The keywords, besides `host`, by which `reserve` selects hosts.
RESERVE_SELECTION = ("classes", "match", "pool")

_POLL_SECONDS = 0.25
_MOST_NAMED = 10
# The notices that the library warns of. The commands and the pages show the others too.
_WARNINGS = ("ends_early", "shortened", "drain_stands")


def _notices(answers: list[Message]) -> list[Message]:
    return [notice for answer in answers for notice in answer.get("notices", ())]


def notes_in(answers: list[Message]) -> list[str]:
    return [local_text(notice) for notice in _notices(answers) if notice["code"] not in _WARNINGS]


def _failure(failed: list[Message], count: int) -> Error:
    """A line for each host that failed, or for all that failed alike."""
    by_message: dict[str, list[str]] = defaultdict(list)
    for row in failed:
        by_message[local_text(row)].append(row["hostname"])
    lines = (local_sentence(f"\n{', '.join(hosts)}: ", text) for text, hosts in by_message.items())
    code = failed[0]["code"] if len({row["code"] for row in failed}) == 1 else "refused"
    causes = {row["hostname"]: row.get("cause", row["code"]) for row in failed}
    message = local_sentence(f"{len(failed)} of {count} hosts failed", *lines)
    return error_class(code)(message, cause="hosts_failed", hosts=causes)


def rows_in(answers: list[Message]) -> list[Message]:
    return [one["reservation"] for one in answers]


class Changes:
    """A method that `_library/calls.py` lists is public. A host that is None is this machine.

    `on_done` gets the answers of the hosts that were changed, even if others then raise an error.
    `on_waiting` hears what a `reserve` or a `drain` is waiting for.
    """

    def __init__(
        self,
        api: ChooserApi,
        on_done: Callable[[list[Message]], None] = lambda answers: None,
        on_waiting: OnWaiting | None = None,
    ) -> None:
        self._api, self._on_done, self._on_waiting = api, on_done, on_waiting
        # Added to the monotonic clock, this gives the chooser's time. None until that is needed.
        self._clock_offset: float | None = None

    async def _welcome(self) -> Mapping[str, Any]:
        """A fresh one. It is empty if no chooser answers; the request that follows says so."""
        with suppress(ChooserUnreachable), closing(await self._api.choosers.connect()) as channel:
            return channel.welcome
        return {}

    async def now(self) -> float:
        """The chooser's time of day, since this machine's clock may be wrong."""
        if self._clock_offset is None:
            now = (await self._welcome()).get("time") or time.time()
            self._clock_offset = now - time.monotonic()
        return time.monotonic() + self._clock_offset

    async def _period(
        self, comment: str | None, duration: object, start: object, until: object
    ) -> Message:
        if duration is not None and until is not None:
            raise UsageError("give only one of until and duration")
        name = None if start is None else new_id()
        if (start, until) != (None, None):
            start, until = parse_period(start, until, now=await self.now())
        return {"comment": comment, "duration": duration, "from": start, "until": until, "id": name}

    async def _request(self, request: Message) -> list[Message]:
        """Each host's answer, with its `hostname` if the request gave one."""
        choosers, warn = self._api.choosers, self._api.warn
        waiter = Waiter(wait, self._on_waiting) if (wait := request.get("wait")) else None
        frame = requests.put_hosts(request | {"progress": bool(self._on_waiting)})
        answer = await choosers.call(frame, extra_time=REPORTER_SECONDS, waiter=waiter)
        answers: list[Message] = answer["rows"] or [answer | {"hostname": request["host"]}]
        done = [one for one in answers if one["op"] == "ok"]
        for notice in _notices(done):
            if notice["code"] in _WARNINGS:
                warn(local_text(notice))
        failed = [one for one in answers if one["op"] != "ok"]
        # `if_free` is used as a lock, so it takes all or none.
        if done and failed and request.get("if_free"):
            await Changes(self._api).release(id=request["id"])
            done = []
        self._on_done(done)
        if failed:
            raise _failure(failed, len(answers))
        return done

    async def apply(self, op: str, host: Hosts | None, **arguments: object) -> list[Message]:
        host = self._api.here if host is None else host
        return await self._request({"op": op, "host": host, **arguments})

    async def reserve(
        self,
        host: Hosts | None = None,
        comment: str | None = None,
        duration: Duration | None = None,
        *,
        start: Moment | None = None,
        until: Moment | None = None,
        if_free: bool = False,
        count: int | None = None,
        wait: Duration | bool | None = None,
        id: str | None = None,
        **selection: Unpack[ReserveKeywords],
    ) -> list[dict[str, Any]]:
        """Keep others' picks off reservable hosts, until `release`, `until` or for `duration`.

        With a selection or a `count`, it takes the best free ones. `if_free` refuses a host that
        you have reserved already. It returns what it made, as `reservations` would list it.

        With `id`, it changes that booking in one step, or raises and leaves it as it was.
        """
        requests.check_names(selection, RESERVE_SELECTION)
        if id is not None:
            if host or if_free or count or wait or any(selection.values()):
                raise UsageError("with id, only the period and the comment can be given")
            return await self.change(id, comment, duration, start, until)
        request = await self._period(comment, duration, start, until)
        part = without_nil(requests.split({"host": host, **selection})[0])
        seconds = parse_wait(wait or 0, "wait")
        if count is None and part.keys() <= {"host"}:
            host = part.setdefault("host", self._api.here)
            if not seconds:
                if parse_switch(if_free, "if_free"):
                    request |= {"if_free": True, "id": new_id()}
                return rows_in(await self.apply("reserve", host, **request))
            request["each"] = True
        if callable(part.get("match")):
            raise UsageError("reserve cannot use a function as its match; write an expression")
        request |= {"op": "reserve_best", "id": new_id(), "count": count, "wait": seconds}
        return rows_in(await self._request(request | part))

    async def change(
        self, id: str, comment: str | None, duration: object, start: object, until: object
    ) -> list[Message]:
        """Change what is not None. A time of day alone is on the booking's own day."""
        if (comment, duration, start, until) == (None,) * 4:
            raise UsageError("say what to change: the start, the end, the length or the comment")
        if duration is not None and until is not None:
            raise UsageError("give only one of until and duration")
        if (start, until) != (None, None):
            rows, now = await self._api.reservations(), await self.now()
            starts = [row["from"] for row in rows if f"{row['id']}.".startswith(f"{id}.")]
            base = max([now, *starts[:1]])
            if start is not None and starts[:1] != [start]:
                start = base = parse_period(on_day_of(base, start), None, now=now)[0] or now
            until = None if until is None else parse_time(until, "until", now, base)
        request = {"comment": comment, "duration": duration, "from": start, "until": until}
        return rows_in(await self._request({"op": "change_booking", "id": id, **request}))

    async def release(self, host: Hosts | None = None, *, id: str | None = None) -> bool:
        """End present reservations, and say whether there was one.

        With `id`, cancel that reservation or drain, started or not. An unknown id is refused.
        """
        if id is None:
            return any(answer["released"] for answer in await self.apply("release", host))
        if host is not None:
            raise UsageError("give only one of host and id")
        await self._request({"op": "cancel_booking", "id": id})
        return True

    async def drain(
        self,
        host: Hosts | None = None,
        comment: str | None = None,
        duration: Duration | None = None,
        *,
        start: Moment | None = None,
        until: Moment | None = None,
        wait: Duration | bool | None = None,
    ) -> list[dict[str, Any]]:
        """Close hosts to new work, even ones that are down. `wait` waits for their jobs to end.

        It returns what it made, as `reservations` would list it.
        """
        request = await self._period(comment, duration, start, until)
        seconds = parse_wait(wait or 0, "wait")
        rows = rows_in(await self.apply("drain", host, **request))
        if wait is not None and wait is not False:
            await self._await_idle(rows, seconds)
        return rows

    async def _await_idle(self, drains: list[Message], seconds: float) -> None:
        """Return once each host is drained and nothing is held on it."""
        give_up_at = time.monotonic() + seconds
        left = {row["hostname"]: row for row in drains}
        while True:
            bookings = await self._api.reservations(host=list(left))
            rows = [row for row in bookings if row["kind"] == "drain"]
            ids, now = {row["id"] for row in rows}, await self.now()
            present = {row["hostname"]: row for row in rows if row["from"] <= now}
            for name, booked in list(left.items()):
                if booked["from"] > now and booked["id"] in ids:
                    continue  # It has yet to start.
                if name not in present:
                    raise RefusedError(f"the drain of {name} has ended before its jobs")
                if not any(one["key"] for one in present[name]["running"]):
                    del left[name]
            if not left:
                return
            busy = some_of(list(left), _MOST_NAMED)
            pause = min(_POLL_SECONDS + len(left) / 1000, give_up_at - time.monotonic())
            if pause <= 0:
                raise RefusedError(
                    f"after {format_duration(seconds)}, still waiting for {busy}; the drain stays,"
                    " and `rschedule reservations` shows what runs there"
                )
            if self._on_waiting:
                self._on_waiting({"next": pause, "reason": busy})
            await steps.sleep(pause)

    async def undrain(self, host: Hosts | None = None) -> None:
        """Open drained hosts to new work."""
        await self.apply("undrain", host)

    async def forget(self, host: Hosts) -> None:
        """Remove hosts that are down for good, with their bookings and track records."""
        with each_chooser(self._api) as apis:
            if not apis or (await self._welcome()).get("replicated"):
                await self.apply("forget", host or "")
                return
            # Choosers without etcd each remember a host, and the secret to which it is bound.
            errors: dict[str, Error] = {}
            for api in apis:
                try:
                    await Changes(api, self._on_done).apply("forget", host or "")
                except Error as error:
                    errors[format_address(api.choosers.connection.addresses[0])] = error
        if len(errors) == len(apis):
            raise min(errors.values(), key=lambda one: isinstance(one, UnavailableError))
        for name, failure in errors.items():
            if failure.cause != "unknown_host" or requests.is_list(str(host)):
                self._api.warn(f"the chooser at {name} may need this to be done again: {failure}")

    async def set_stored(self, /, host: Hosts | None = None, **fields: Any) -> None:
        """Set fields that a host keeps across reboots. None removes one."""
        await self.apply("set_stored", host, fields=fields)

    async def set_const(self, /, host: Hosts | None = None, **fields: Any) -> None:
        """Set fields until a host's reporter restarts."""
        await self.apply("set_const", host, fields=fields)

    async def fixed_load(
        self, pid: int | None = None, *, load: float = 1, host: Hosts | None = None
    ) -> None:
        """Count a process and its descendants as `load` until it ends; 0 removes a fixed load.

        The process, by default this one, is on `host`; for a fake host it is on this machine.
        """
        pid = os.getpid() if pid is None else pid
        answers: list[Message] = []
        try:
            await Changes(self._api, answers.extend).apply("fixed_load", host, pid=pid, load=load)
        finally:
            for fake in (answer["fake"] for answer in answers if "fake" in answer):
                await self._fix_on_fake(fake, pid, load)

    async def _fix_on_fake(self, fake: str, pid: int, load: float) -> None:
        key = f"fixed-{pid}-{self._api.here[:50]}-{fake[:60]}"
        if load:
            from schedload._client.follower import follow

            request = {"host": fake, "hold_load": load, "hold_key": key, "fixed_pid": pid}
            await steps.off_loop(lambda: follow(self._api.choosers.connection, request))
        else:
            await self._api.hold_release(key)

    async def cmnd_comment(
        self, pid: int | None = None, *, comment: str, host: Hosts | None = None
    ) -> None:
        """Label a process and its descendants in listings, until it ends."""
        pid = os.getpid() if pid is None else pid
        await self.apply("cmnd_comment", host, pid=pid, comment=comment)
