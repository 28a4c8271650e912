"""The methods of `ChooserApi` that only read: hosts, holds, jobs and reports on the farm."""

# Frames arrive untyped, and each method's annotation says which message its answer is.
# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Unpack

from schedload._client import requests
from schedload._client.failover import Choosers
from schedload._client.host import Host
from schedload._model import keywords
from schedload._model.fields import Fields
from schedload._model.sentences import Sentence

if TYPE_CHECKING:
    from schedload._client.keyword_types import SelectionKeywords
    from schedload._model import messages


def _by_hostname(rows: list[Any]) -> list[Any]:
    return sorted(rows, key=lambda row: row["hostname"].lower())


class Listings:
    def __init__(self, choosers: Choosers) -> None:
        self.choosers = choosers
        # Shows a warning about a request.
        self.warn: Callable[[str], None] = lambda text: warnings.warn(text, RuntimeWarning, 1)

    async def ask(self, op: str, **arguments: Any) -> Any:
        """Send one operation, and return its answer."""
        return await self.choosers.call({"op": op, **arguments})

    async def ping(self) -> bool:
        """True once a chooser has answered. Like every call, it raises if none does."""
        await self.ask("ping")
        return True

    def _warn_of_versions(self, text: object) -> None:
        if isinstance(text, str) and ("<" in text or ">" in text):
            from schedload._expr.hints import version_hint

            if hint := version_hint(text):
                self.warn(hint)

    # Listings of selected hosts. A plain list is in order of host name.

    async def listing(self, op: str, selection: Mapping[str, Any], **details: Any) -> Any:
        """The whole answer, with its `rows` in the chooser's order."""
        requests.check_names(selection, keywords.SELECTION)
        chosen = requests.split(selection)[0]
        if not callable(match := chosen.get("match")):
            self._warn_of_versions(match)
            return await self.ask(op, **requests.put_hosts(chosen), **details)
        is_calendar = op == "reservations"  # Its hosts may be down, and not the caller's yet.
        hosts = await self.hosts(
            all=is_calendar, **chosen | ({"mine": None} if is_calendar else {})
        )
        names = {host["hostname"] for host in hosts}
        answer = await self.ask(op, **requests.put_hosts(chosen | {"match": None}), **details)
        answer["rows"] = [
            row
            for row in answer["rows"]
            if names.intersection(row.get("hostnames") or [row.get("hostname")])
        ]
        return answer

    async def rows(self, op: str, selection: Mapping[str, Any], **details: Any) -> list[Any]:
        """In order of host name."""
        return _by_hostname((await self.listing(op, selection, **details))["rows"])

    async def rows_of(self, op: str, known: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
        """In the chooser's order. `values` may be a selection's, or others that are `known`."""
        requests.check_names(values, known)
        selection = {name: values[name] for name in values if name in keywords.SELECTION}
        others = {name: values[name] for name in values if name not in selection}
        return (await self.listing(op, selection, **others))["rows"]

    async def hosts(
        self, *, all: bool = False, **selection: Unpack[SelectionKeywords]
    ) -> list[Host]:
        """The selected hosts by name, reserved ones included unless `allow_reserved=False`.

        With `all`, those that are down too. They have the fields `down` and `down_since`.
        """
        if callable(match := selection.get("match")):
            hosts = await self.hosts(all=all, **selection | {"match": None})
            return [host for host in hosts if requests.apply(match, host)]
        rows = (await self.listing("hosts", selection, form="layers", all=bool(all)))["rows"]
        return _by_hostname(list(map(Host, rows)))

    async def get_host(self, name: str) -> Host | None:
        """The host of that name, or None if no such host is reporting."""
        return await self.find_host(name, with_down=False)

    async def find_host(self, name: str, *, with_down: bool) -> Host | None:
        answer = await self.ask("hosts", host=name, form="layers", if_known=True, all=with_down)
        return Host(answer["rows"][0]) if answer["rows"] else None

    async def host_fields(
        self,
        selection: Mapping[str, Any],
        fields: Sequence[str] | None = None,
        *,
        with_down: bool = False,
    ) -> list[Fields]:
        """Each host's `hostname` and `slow`, and those of `fields` that it has; by default all."""
        return await self.rows("hosts", selection, fields=fields, all=with_down)

    async def host_classes(self, **selection: Any) -> list[messages.ClassesRow]:
        return await self.rows("hosts", selection, form="classes")

    async def processes(
        self, selection: Mapping[str, Any], limit: int | None = None
    ) -> list[messages.ProcessRow]:
        """With `limit`, only that many of the busiest."""
        return await self.rows("processes", selection, limit=limit)

    async def hostnames(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The names of the hosts that `hosts` lists."""
        return [row["hostname"] for row in await self.host_fields(selection, [])]

    async def idle_host_names(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """A host's name once for each of its free slots."""
        rows = await self.rows("slots", selection)
        return [row["hostname"] for row in rows for _ in range(row["slots"])]

    async def jobs(self, **selection: Unpack[SelectionKeywords]) -> int:
        """The number of free slots."""
        return sum(row["slots"] for row in await self.rows("slots", selection))

    async def cpus(self, **selection: Unpack[SelectionKeywords]) -> float:
        """The CPUs of the hosts that a pick could choose from, busy or not."""
        return sum(row["cpus"] for row in await self.rows("slots", selection))

    async def classes(self, **selection: Unpack[SelectionKeywords]) -> list[str]:
        """The classes that any selected host is in."""
        rows = await self.host_classes(**selection)
        return sorted({name for row in rows for name in row["classes"]})

    async def gpus(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Each GPU of the selected hosts, by host and index, with its state and its users."""
        return await self.rows("gpus", selection)

    async def reservations(self, **selection: Unpack[SelectionKeywords]) -> list[dict[str, Any]]:
        """Present and booked reservations and drains, by their starts. `mine` lists your own."""
        return sorted(await self.rows("reservations", selection), key=lambda row: row["from"])

    # Reports on the whole farm

    async def status_report(self) -> dict[str, Any]:
        """An event's text is a `Sentence`."""
        answer = await self.ask("status")
        events = [
            {"time": one["time"], "text": Sentence(one.get("parts", [one["text"]]))}
            for one in answer["events"]
        ]
        return {
            "chooser": answer["chooser"],
            "hosts": _by_hostname(answer["rows"]),
            "events": events,
        }

    async def status(self) -> dict[str, Any]:
        """The `chooser`, each of the `hosts` with its reporter's state, and recent `events`."""
        report = await self.status_report()
        return report | {"events": [one | {"text": str(one["text"])} for one in report["events"]]}

    async def shares(self) -> list[dict[str, Any]]:
        """What each account holds and deserves."""
        return (await self.ask("shares"))["accounts"]

    async def health(self, *, host: str | None = None, app: str | None = None) -> dict[str, Any]:
        """Each host's track `records`, and what is known of the `apps`."""
        answer = await self.ask("health", host=host, app=app)
        rows = sorted(_by_hostname(answer["rows"]), key=itemgetter("app"))
        return {"records": rows, "apps": answer["apps"]}
