"""How the latest jobs on this host ended, kept on disk for a chooser that is away.

The file has a JSON value a line: a header, and then `[NAME, ENDING]` pairs.
"""

from __future__ import annotations

import json
import logging
from collections import OrderedDict
from pathlib import Path

from schedload._model.errors import UsageError
from schedload._model.job_frames import MAX_JOBS
from schedload._model.messages import CopyEnding
from schedload._model.stored import ENDING, read_json_lines
from schedload._system.files import replace_file
from schedload_agent._collectors.fault_log import FaultLog

log = logging.getLogger(__name__)

_HEADER = {"format": "schedload-endings", "version": 1}
# An ending is brief if the job ran for less than this, and no chooser had asked about it.
_BRIEF_SECONDS = 1
# This many brief endings are kept, and as many others. No job starts while the chooser is away, so
# only those that were running then can end unheard, and a host runs no more than this.
_KEPT = MAX_JOBS


class Endings:
    """A file that cannot be read or written is logged, and the endings stay in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Each ending's line, by its job's name.
        self._lines: dict[str, bytes] = {}
        # Those names, oldest first. However many short jobs end, they push out only each other.
        self._brief: OrderedDict[str, None] = OrderedDict()
        self._lasting: OrderedDict[str, None] = OrderedDict()
        self._faults = FaultLog(str(path))
        # How many more lines may be appended before the file is written afresh.
        self._room = 0
        self._is_foreign = False
        # Lines that could not be read. They are written back as they were.
        self._damaged: list[bytes] = []
        try:
            self._load(path.read_bytes().split(b"\n")[:-1])
        except FileNotFoundError:
            pass
        except (OSError, UsageError) as error:
            self._is_foreign = True
            log.error("%s is not used: %s. Move it away, and restart", path, error)

    def _load(self, lines: list[bytes]) -> None:
        shape = (str, ENDING)
        for line, pair in read_json_lines(lines, _HEADER, shape, str(self._path), log.warning):
            if pair:
                self._remember(*pair, is_awaited=False)
            else:
                self._damaged.append(line)

    def get(self, name: str) -> CopyEnding | None:
        line = self._lines.get(name)
        return json.loads(line)[1] if line else None

    def _remember(self, name: str, ending: CopyEnding, *, is_awaited: bool) -> bytes:
        self._brief.pop(name, None)
        is_brief = not is_awaited and ending.get("elapsed", _BRIEF_SECONDS) < _BRIEF_SECONDS
        kept = self._brief if is_brief and name not in self._lasting else self._lasting
        kept[name] = None
        line = self._lines[name] = json.dumps([name, ending]).encode()
        if len(kept) > _KEPT:
            del self._lines[kept.popitem(last=False)[0]]
        return line

    def add(self, name: str, ending: CopyEnding, *, is_awaited: bool = False) -> None:
        """`is_awaited` says that a chooser has asked for it."""
        line = self._remember(name, ending, is_awaited=is_awaited)
        if self._is_foreign:
            return
        room, self._room = self._room, 0  # After a failure, a line may have been cut short.
        try:
            if room:
                with open(self._path, "ab") as file:
                    file.write(line + b"\n")
            else:
                lines = [*self._lines.values(), *self._damaged]
                header = json.dumps(_HEADER).encode()
                replace_file(self._path, b"\n".join([header, *lines, b""]), mode=0o600)
        except OSError as error:
            self._faults.note(f"cannot write it: {error.strerror}")
        else:
            self._faults.note("")
            self._room = (room or _KEPT) - 1
