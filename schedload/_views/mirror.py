"""A copy of the hosts, which takes only changes from the chooser. rtop and rweb each keep one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._model.fields import DRAINED, RESERVED, Fields
from schedload._model.host_names import HostNames


class Change(NamedTuple):
    # By key.
    rows: dict[str, Fields]
    gone: set[str]
    # Whether another chooser answered, or the same one after a restart.
    is_new_chooser: bool


def state_of(host: Fields) -> str:
    """Only the first that applies. A host that is `up` takes work."""
    closed = (name for name in ("down", "slow", DRAINED, RESERVED) if host.get(name))
    return next(closed, "limited" if host.get("rating_text") == "inf" else "up")


class Mirror(HostNames):
    """It has the hosts that are down too. With no `fields`, it has every field."""

    def __init__(
        self, selection: Mapping[str, Any] | None = None, fields: Sequence[str] | None = None
    ) -> None:
        super().__init__(lambda key: key in self.hosts and not self.hosts[key].get("down"))
        # By key.
        self.hosts: dict[str, Fields] = {}
        self._selection, self._fields = selection or {}, fields
        self._position: dict[str, Any] = {}

    async def refresh(self, api: ChooserApi) -> Change:
        answer = await api.listing(
            "hosts", self._selection, fields=self._fields, all=True, room=True, **self._position
        )
        rows = {row["hostname"].lower(): row for row in answer["rows"]}
        absent = {name.lower() for name in answer["gone"]} if answer["update"] else {*self.hosts}
        gone = absent.difference(rows).intersection(self.hosts)
        for key in gone:
            del self.hosts[key]
            self.forget_name(key)
        for key in rows.keys() - self.hosts.keys():
            self.remember_name(rows[key]["hostname"])
        self.hosts |= rows
        is_new_chooser = self._position.get("epoch", answer["epoch"]) != answer["epoch"]
        self._position = {"epoch": answer["epoch"], "since": answer["version"]}
        return Change(rows, gone, is_new_chooser)
