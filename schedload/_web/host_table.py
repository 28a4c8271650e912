"""rweb's copy of the hosts. It takes changes from the chooser, and gives changes to pages."""

from __future__ import annotations

import json
import os
from itertools import takewhile
from typing import Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._model.errors import RefusedError, suggestion
from schedload._model.fields import DRAINED, RESERVED, Fields, comment_in
from schedload._model.units import as_number


class Summary(NamedTuple):
    """What the farm page has of each host. Only the first of its states counts."""

    name: str
    state: str
    cpus: float
    load: float | None
    free_cpus: int
    mem_total: int | None
    mem_free: int | None
    gpus: int
    gpu_util: float | None
    classes: str
    pool: str
    note: str
    # It stands for a licence or the like, so its CPUs are not the farm's.
    by_request: bool


def _note(host: Fields, kind: str) -> str:
    """Without the time in the field's text, which is in the chooser's zone."""
    return ": ".join(filter(None, [str(host.get(f"{kind}_by") or ""), comment_in(host[kind])]))


def summarise(host: Fields) -> Summary:
    get = host.get
    state = next((name for name in ("down", "slow", DRAINED, RESERVED) if get(name)), "up")
    utils = [as_number(get(f"gpu{index}_util")) for index in range(get("gpus", 0))]
    measured = [util for util in utils if isinstance(util, int | float)]
    classes = (name[6:] for name, value in host.items() if name[:6] == "class_" and value)
    is_open = state == "up" and get("rating_text") != "inf"
    return Summary(
        name=host["hostname"],
        state=state,
        cpus=get("cpus", 0),
        load=round(host["adj_load"], 1) if "adj_load" in host else None,
        free_cpus=get("free_cpus", 0) if is_open else 0,
        mem_total=get("mem_total"),
        mem_free=get("mem_free"),
        gpus=len(utils),
        gpu_util=round(sum(measured) / len(measured)) if measured else None,
        classes=" ".join(sorted(classes)),
        pool=str(get("pool") or ""),
        note="; ".join(_note(host, kind) for kind in (DRAINED, RESERVED) if get(kind)),
        by_request=bool(get("by_request")),
    )


class HostTable:
    def __init__(self) -> None:
        # By the name in lower case.
        self.fields: dict[str, Fields] = {}
        # With the version at which each last changed, oldest first. They are kept as JSON, since
        # encoding them for each page would be most of rweb's work.
        self._summaries: dict[str, tuple[int, str]] = {}
        self._position: tuple[str, int] | None = None
        self._version = 0
        # A page that has another generation has missed a removal, or a restart of rweb.
        self._generation = os.urandom(4).hex()

    async def refresh(self, api: ChooserApi) -> None:
        answer = await api.host_changes({}, None, self._position)
        rows = {row["hostname"].lower(): row for row in answer["rows"]}
        absent = {name.lower() for name in answer["gone"]} if answer["update"] else {*self.fields}
        for key in absent.difference(rows).intersection(self.fields):
            del self.fields[key], self._summaries[key]
            self._generation = os.urandom(4).hex()
        self._position, self._version = (answer["epoch"], answer["version"]), self._version + 1
        self.fields |= rows
        for key, row in rows.items():
            summary = json.dumps(summarise(row), separators=(",", ":"))
            if key not in self._summaries or self._summaries[key][1] != summary:
                self._summaries.pop(key, None)
                self._summaries[key] = self._version, summary

    def changes(self, cursor: str) -> dict[str, Any]:
        """Since the answer that had this `cursor`; or, if that cannot be told, every host."""
        generation, _, version = cursor.partition(".")
        is_update = generation == self._generation and version.isdecimal() and len(version) < 20
        since = int(version) if is_update else -1
        newer = takewhile(lambda one: one[0] > since, reversed(self._summaries.values()))
        return {
            "cursor": f"{self._generation}.{self._version}",
            "update": is_update,
            "columns": Summary._fields,
            "rows": f"[{','.join(summary for _, summary in newer)}]",
        }

    def find(self, name: str) -> Fields:
        """By its whole name, or a short one that only it has."""
        key = name.lower()
        keys = [key] if key in self.fields else [k for k in self.fields if k.startswith(key + ".")]
        if len(keys) != 1:
            message = f"unknown host {name[:253]}{suggestion(key, self.fields)}"
            raise RefusedError(message, cause="unknown_host", host=name[:253])
        return self.fields[keys[0]]
