"""How the latest jobs on this host ended, kept on disk for a chooser that is away.

The file has a JSON value a line: a header, and then `[NAME, ENDING]` pairs.
"""

from __future__ import annotations

import json
import logging
from pathlib import Path

from schedload._model.errors import UsageError
from schedload._model.messages import CopyEnding
from schedload._model.stored import ENDING, read_json_lines
from schedload._system.files import replace_file
from schedload_agent._collectors.fault_log import FaultLog

log = logging.getLogger(__name__)

_HEADER = {"format": "schedload-endings", "version": 1}
# No job starts while the chooser is away, so only the jobs that were running then can end unheard.
_KEPT = 2048


class Endings:
    """A file that cannot be read or written is logged, and the endings stay in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._by_name: dict[str, CopyEnding] = {}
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
                self._remember(*pair)
            else:
                self._damaged.append(line)

    def get(self, name: str) -> CopyEnding | None:
        return self._by_name.get(name)

    def _remember(self, name: str, ending: CopyEnding) -> None:
        self._by_name[name] = ending
        if len(self._by_name) > _KEPT:
            del self._by_name[next(iter(self._by_name))]

    def add(self, name: str, ending: CopyEnding) -> None:
        self._remember(name, ending)
        if self._is_foreign:
            return
        room, self._room = self._room, 0  # After a failure, a line may have been cut short.
        try:
            if room:
                with open(self._path, "a") as file:
                    file.write(json.dumps([name, ending]) + "\n")
            else:
                lines = [json.dumps(one).encode() for one in [_HEADER, *self._by_name.items()]]
                replace_file(self._path, b"\n".join([*lines, *self._damaged, b""]), mode=0o600)
        except OSError as error:
            self._faults.note(f"cannot write it: {error.strerror}")
        else:
            self._faults.note("")
            self._room = (room or _KEPT) - 1
