"""The host's fields, processes and jobs, merged from the collectors and the settings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import trio

from schedload._model.errors import RefusedError
from schedload._model.fields import LOAD_FIELDS, MAX_FIELDS, Fields, without_nil
from schedload._model.messages import CopyEnding
from schedload._model.text import MAX_TEXT
from schedload._wire import MAX_ANSWER, MAX_FAULTS, encode
from schedload_agent._farm_time import FarmTime

Layer = Literal["const", "stored", "dynamic"]
LAYERS: tuple[Layer, ...] = ("const", "stored", "dynamic")
FaultCode = Literal["sensor_fails", "sensor_lines", "file_system"]
NO_LISTINGS: dict[str, Any] = {
    "jobs": {},
    "processes": [],
    # The processes that use the most memory, among those that are not in `processes`.
    "large_processes": [],
    "gpu_processes": [],
    # What is wrong with the collectors, and the code of each. Every user can read these.
    "faults": [],
    "fault_codes": [],
}

# The fields and the watched jobs must fit in a hello, or every chooser would refuse this host.
MAX_FIELD_BYTES = 64 * 1024
# Kept free for measured fields, which are published without `check_room`.
SPARE_FIELDS = 50


class Rank(IntEnum):
    """Where two sources give the same field of a layer, the higher rank wins."""

    SENSED = 1
    MEASURED = 2
    CONFIGURED = 3
    REQUESTED = 4


class Source(NamedTuple):
    layer: Layer
    rank: Rank
    name: Hashable


def _size_on_the_wire(parts: Iterable[Fields]) -> int:
    return len(encode({"": list(parts)}, MAX_ANSWER))


class HostState:
    """Values are replaced and never changed in place, so a link can keep what it last sent."""

    def __init__(self, *, fake: bool = False) -> None:
        self._fake = fake
        self._sources: dict[Source, Fields] = {}
        self.layers: dict[Layer, Fields] = {layer: {} for layer in LAYERS}
        # The parts of a report that are sent whole when they change, by their keys there.
        self.listings: dict[str, Any] = dict(NO_LISTINGS)
        self._faults: dict[Source, tuple[str, FaultCode]] = {}
        self._run_starts: dict[Source, float] = {}
        # For each field that a sensor gives, when the run that gave it began, on trio's clock.
        self.sensed_at: dict[str, float] = {}
        self.farm_time = FarmTime()
        self.job_socket: dict[str, Any] | None = None
        # For each connection to a chooser, the endings of jobs that it has yet to send.
        self.unsent_endings: dict[object, dict[str, CopyEnding]] = {}
        self.topology: list[list[list[int]]] | None = None
        self.changed = trio.Event()  # Set and replaced at each change.

    def field(self, name: str) -> Any:
        """A field's value as a chooser would look it up, or None."""
        for layer in reversed(LAYERS):
            if name in self.layers[layer]:
                return self.layers[layer][name]
        return None

    def fields_of(self, source: Source) -> Fields:
        return self._sources.get(source, {})

    def check_room(self, source: Source, fields: Fields) -> None:
        """Refuse what would make the host larger than a chooser accepts."""
        parts = (self._sources | {source: fields}).values()
        count, size = sum(map(len, parts)), _size_on_the_wire(parts)
        if count > MAX_FIELDS - SPARE_FIELDS and len(fields) > len(self.fields_of(source)):
            raise RefusedError(
                f"the host would have {count} fields; the limit is {MAX_FIELDS - SPARE_FIELDS}"
            )
        if size > max(MAX_FIELD_BYTES, _size_on_the_wire(self._sources.values())):
            raise RefusedError(
                f"the host's fields would take {size} bytes; the limit is {MAX_FIELD_BYTES}"
            )

    def publish(self, source: Source, fields: Fields) -> None:
        """Replace all the fields of `source`. None hides a lower rank's field."""
        if fields == self.fields_of(source):
            return
        if fields:
            self._sources[source] = fields
        else:
            del self._sources[source]
            self._run_starts.pop(source, None)
        self.layers[source.layer] = self._merged(source.layer)
        if self._fake:
            self.layers["dynamic"] = self._idle_fields() | self._merged("dynamic")
        self._update_sensed_at()
        self._notify_changed()

    def publish_sensed(self, source: Source, fields: Fields, began: float) -> None:
        """Publish a sensor's output. The run's time is sent even if no value has changed."""
        self.publish(source, fields)
        if fields:
            self._run_starts[source] = began
            self._update_sensed_at()
            self._notify_changed()

    def publish_fault(self, source: Source, code: FaultCode, text: str) -> None:
        self._faults[source] = text[:MAX_TEXT], code
        self._list_faults()

    def clear_fault(self, source: Source) -> None:
        if self._faults.pop(source, None):
            self._list_faults()

    def publish_listings(self, **listings: Any) -> None:
        if (updated := self.listings | listings) != self.listings:
            self.listings = updated
            self._notify_changed()

    def publish_ending(self, name: str, ending: CopyEnding) -> None:
        for unsent in self.unsent_endings.values():
            unsent[name] = ending
        self._notify_changed()

    def _list_faults(self) -> None:
        faults = sorted(self._faults.values())[:MAX_FAULTS]
        texts, codes = [text for text, _ in faults], [code for _, code in faults]
        self.publish_listings(faults=texts, fault_codes=codes)

    def _merged(self, layer: Layer) -> Fields:
        merged: Fields = {}
        for source in self._lowest_rank_first(layer):
            merged |= self._sources[source]
        return without_nil(merged)

    def _lowest_rank_first(self, layer: Layer) -> list[Source]:
        sources = (source for source in self._sources if source.layer == layer)
        return sorted(sources, key=lambda source: source.rank)

    def _update_sensed_at(self) -> None:
        """A field has a time only if the source whose value wins is a sensor."""
        times: Fields = {}
        if self._run_starts:
            for source in self._lowest_rank_first("dynamic"):
                times |= dict.fromkeys(self._sources[source], self._run_starts.get(source))
        self.sensed_at = without_nil(times)

    def _idle_fields(self) -> Fields:
        """A fake host is idle and empty, unless the site gave it other figures."""
        given = self.layers["const"] | self.layers["stored"]
        idle = {name: given.get(name, 0) for name in LOAD_FIELDS}
        return without_nil(idle | {"mem_free": given.get("mem_free", given.get("mem_total"))})

    def _notify_changed(self) -> None:
        self.changed.set()
        self.changed = trio.Event()
