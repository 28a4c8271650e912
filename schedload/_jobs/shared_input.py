"""Giving all of stdin to each of several replicas or tries."""

from __future__ import annotations

import os
import tempfile
import threading

from schedload._jobs.streams import Source, reader, writer
from schedload._jobs.wrapper.frames import CHUNK
from schedload._model.errors import Error, RefusedError


class SharedInput:
    """Our stdin, kept as it is read, so that one that starts late gets all of it. Close it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._read = reader(0)
        self._lock = threading.Lock()
        self._has_ended = os.isatty(0)
        self._error: Error | None = None

    def from_the_start(self) -> Source:
        offset = 0

        def read() -> bytes | None:
            nonlocal offset
            with self._lock:
                if self._file.closed:
                    return b""
                if self._error:
                    raise self._error
                self._file.seek(offset)
                data: bytes | None = self._file.read(CHUNK)
                if not data and not self._has_ended:
                    data = self._read()
                    self._keep(data or b"")
                    self._has_ended = data == b""
            offset += len(data or b"")
            return data

        return read

    def _keep(self, data: bytes) -> None:
        try:
            writer(self._file)(data)
        except OSError as error:
            why = f"cannot keep the input in {tempfile.gettempdir()}: {error.strerror}"
            self._error = RefusedError(f"{why}; set TMPDIR to a place with room")
            raise self._error from None

    def close(self) -> None:
        with self._lock:
            self._file.close()
