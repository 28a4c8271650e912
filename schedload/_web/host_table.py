"""rweb's mirror of the hosts, which gives each page only the hosts that have changed."""

from __future__ import annotations

import json
import os
from itertools import takewhile
from typing import Any, NamedTuple

from schedload._client.api import ChooserApi
from schedload._model.fields import DRAINED, RESERVED, Fields, comment_in
from schedload._model.messages import MEM_ROOM
from schedload._model.units import as_number
from schedload._views.mirror import Change, Mirror, state_of


class Summary(NamedTuple):
    """What the farm page has of each host."""

    name: str
    state: str
    cpus: float
    load: float | None
    free_cpus: int
    mem_total: int | None
    mem_free: int | None
    # What a job could get: less what is held, and none on a host that takes no work.
    mem_room: int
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
    state = state_of(host)
    utils = [as_number(get(f"gpu{index}_util")) for index in range(get("gpus", 0))]
    measured = [util for util in utils if isinstance(util, int | float)]
    classes = (name[6:] for name, value in host.items() if name[:6] == "class_" and value)
    is_open = state == "up"
    return Summary(
        name=host["hostname"],
        state=state,
        cpus=get("cpus", 0),
        load=round(host["adj_load"], 1) if "adj_load" in host else None,
        free_cpus=get("free_cpus", 0) if is_open else 0,
        mem_total=get("mem_total"),
        mem_free=get("mem_free"),
        mem_room=get(MEM_ROOM, 0) if is_open else 0,
        gpus=len(utils),
        gpu_util=round(sum(measured) / len(measured)) if measured else None,
        classes=" ".join(sorted(classes)),
        pool=str(get("pool") or ""),
        note="; ".join(_note(host, kind) for kind in (DRAINED, RESERVED) if get(kind)),
        by_request=bool(get("by_request")),
    )


class HostTable(Mirror):
    def __init__(self) -> None:
        super().__init__()
        # With the version at which each last changed, oldest first. They are kept as JSON, since
        # encoding them for each page would be most of rweb's work.
        self._summaries: dict[str, tuple[int, str]] = {}
        self._version = 0
        # A page that has another generation has missed a removal, or a restart of rweb.
        self._generation = os.urandom(4).hex()

    async def refresh(self, api: ChooserApi) -> Change:
        change = await super().refresh(api)
        for key in change.gone:
            del self._summaries[key]
            self._generation = os.urandom(4).hex()
        self._version += 1
        for key, row in change.rows.items():
            summary = json.dumps(summarise(row), separators=(",", ":"))
            if key not in self._summaries or self._summaries[key][1] != summary:
                self._summaries.pop(key, None)
                self._summaries[key] = self._version, summary
        return change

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
