"""What a chooser says of its store, and of its other problems."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from schedload._cli.doctor.findings import BROKEN, OK, WARNING, Finding
from schedload._model.units import GB, format_size

if TYPE_CHECKING:
    from schedload._model.messages import ChooserStatus

_FULL_SHARE = 0.8
# A disk with this much free has room for the store and the history, however large the disk is.
_ENOUGH_BYTES = 5 * GB
TO_MEND_ETCD = "see `Access to etcd` and `When etcd is full` in docs/operations.md"
_TO_COMPACT = "compact and defragment it, and run it with --auto-compaction-retention=1h"


def check_store(name: str, chooser: ChooserStatus) -> Iterator[Finding]:
    is_etcd = chooser["store"] == "etcd"
    for problem in chooser.get("problems", ()):
        check, advice = "store", "make room in its state directory, or mend the file named"
        if problem.startswith("counter "):
            check, advice = "sensor", "mend the sensor that gives its free_field"
        elif is_etcd and "cannot write its store" in problem:
            advice = TO_MEND_ETCD
        yield Finding(BROKEN, check, f"{name} says: {problem}", advice)
    if not (room := chooser.get("room")):
        return
    used, limit = room["used"], room["limit"]
    where = f"{name} says that {'etcd' if is_etcd else 'its disk'}"
    if not limit:
        yield Finding(OK, "store", f"{where} holds {format_size(used)}")
        return
    message = f"{where} is {used / limit:.0%} full, of {format_size(limit)}"
    if used > _FULL_SHARE * limit and (is_etcd or limit - used < _ENOUGH_BYTES):
        yield Finding(WARNING, "store", message, _TO_COMPACT if is_etcd else "make room on it")
    else:
        yield Finding(OK, "store", message)
