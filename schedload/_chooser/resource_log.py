"""The resource log: a CSV row when a host joins, and at each allocation and release."""

from __future__ import annotations

import csv
import io
import logging
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

from schedload._chooser.config import ResourceLogSettings
from schedload._core.effects import ResourceEvent
from schedload._model.errors import UsageError
from schedload._model.sentences import utc
from schedload._model.text import csv_cell

log = logging.getLogger(__name__)

_HEADING = ",".join(("time", *ResourceEvent._fields)) + csv.excel.lineterminator


class ResourceLog(RotatingFileHandler):
    terminator = ""

    def __init__(self, settings: ResourceLogSettings) -> None:
        try:
            Path(settings.path).parent.mkdir(parents=True, exist_ok=True)
            super().__init__(settings.path, "a", settings.max_size, settings.keep, "utf-8")
        except OSError as error:
            raise UsageError(
                f"cannot write resource_log {settings.path}: {error.strerror}"
            ) from None
        self._has_failed = self._had_failed = False

    def write(self, events: Iterable[ResourceEvent]) -> None:
        """A log that cannot be written is reported once, and stops no pick."""
        rows, stamp = io.StringIO(), utc(time.time())
        csv.writer(rows).writerows((stamp, *map(csv_cell, event)) for event in events)
        self._had_failed, self._has_failed = self._has_failed, False
        self.emit(logging.makeLogRecord({"msg": rows.getvalue()}))

    def format(self, record: logging.LogRecord) -> str:
        """Each file begins with the heading."""
        is_begun = self.stream and self.stream.tell()
        return record.getMessage() if is_begun else _HEADING + record.getMessage()

    def handleError(self, record: logging.LogRecord) -> None:
        self._has_failed = True
        if not self._had_failed:
            log.error("cannot write %s: %s", self.baseFilename, sys.exception())

    def close(self) -> None:
        with suppress(OSError):
            super().close()
