"""Stored fields: kept on this host's disk, so that any chooser can be rebuilt from reporters."""

from __future__ import annotations

import fcntl
import json
import logging
import math
import os
from pathlib import Path

import trio

from schedload._model.errors import RefusedError, UsageError
from schedload._model.fields import CLOSURES, Fields, check_fields, without_expired, without_nil
from schedload._model.stored import MapOf, read_json_file
from schedload._model.text import parse_name
from schedload._model.units import brief
from schedload._system.files import replace_file
from schedload_agent._settings import warn_if_closing
from schedload_agent._state import HostState, Rank, Source

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_OPEN = {"reserved": 0, "drained": 0}
_SOURCE = Source("stored", Rank.REQUESTED, "stored")


class StoredFile:
    """The file, locked against other reporters until `close`. A missing one is created."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))  # Renaming over a link would replace the link.
        self._lock = self._take_lock()
        # Fields that could not be read. They stay in the file until they are set or removed.
        self.damaged: dict[str, object] = {}
        try:
            self._load()
        except BaseException:
            self.close()
            raise

    def _load(self) -> None:
        try:
            self.reporter_id, self.fields_at_start = self._parse(self.path.read_bytes())
        except FileNotFoundError:
            self.reporter_id, self.fields_at_start = os.urandom(16).hex(), dict(_OPEN)
            self.write(self.fields_at_start)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}") from None

    def _take_lock(self) -> int:
        # The file itself is replaced at each write, so the lock is on a file beside it.
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{self.path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise UsageError(
                f"cannot keep stored fields in {self.path}: {error.strerror};"
                " name another file with --stored_filename"
            ) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            raise RefusedError(
                f"another slreportd is using {self.path}; stop it, or give this one"
                " its own hostname and stored file"
            ) from None
        return lock

    def _parse(self, data: bytes) -> tuple[str, Fields]:
        shape = {"id": parse_name, "fields": MapOf(object)}
        try:
            contents = read_json_file(data, FORMAT_VERSION, shape, str(self.path), log.warning)
        except UsageError as error:
            raise UsageError(
                f"the stored file {self.path} is damaged or foreign: {error}. It is left as it is;"
                " mend it, or move it away to start with no stored fields or reservation"
            ) from None
        fields: Fields = dict(_OPEN)
        for name, value in contents["fields"].items():
            try:
                if name == "hostname":
                    raise UsageError("hostname cannot be a stored field")
                fields |= without_nil(check_fields({name: value}))
            except UsageError as error:
                log.error("the field %s in %s is damaged: %s", name, self.path, error)
                if name in CLOSURES:  # The host may be meant to be closed, so keep it closed.
                    fields[name] = brief(value)
                else:
                    self.damaged[name] = value
        return contents["id"], fields

    def write(self, fields: Fields) -> None:
        contents = {
            "version": FORMAT_VERSION,
            "id": self.reporter_id,
            "fields": self.damaged | fields,
        }
        try:
            replace_file(self.path, (json.dumps(contents, indent=2) + "\n").encode(), mode=0o644)
        except OSError as error:
            raise RefusedError(f"cannot write {self.path}: {error.strerror}") from None

    def close(self) -> None:
        os.close(self._lock)


class StoredFields:
    """The stored layer. A change is on disk before it is published."""

    def __init__(self, file: StoredFile, state: HostState) -> None:
        self._file = file
        self._state = state
        self._lock = trio.Lock()
        self._changed = trio.Event()
        state.publish(_SOURCE, file.fields_at_start)
        state.farm_time.on_change = lambda: self._changed.set()
        warn_if_closing(file.fields_at_start, str(file.path))

    @property
    def _fields(self) -> Fields:
        return self._state.fields_of(_SOURCE)

    async def change(self, changes: Fields, expect: Fields) -> None:
        async with self._lock:
            for name, expected in expect.items():
                if (actual := self._fields.get(name)) != expected:
                    raise RefusedError(f"{name} has changed meanwhile, to {brief(actual)}")
            fields = _OPEN | without_nil(self._fields | changes)
            self._state.check_room(_SOURCE, fields)
            for name in changes:
                self._file.damaged.pop(name, None)
            # Once begun this is not cancelled, so memory and disk always agree.
            await trio.to_thread.run_sync(self._file.write, fields)
            self._state.publish(_SOURCE, fields)
            self._changed.set()
            warn_if_closing(changes, "set_stored")

    async def expire_when_due(self) -> None:
        """End a reservation or a drain by the farm's time. Nothing ends while that is unknown."""
        while True:
            self._changed = trio.Event()
            async with self._lock:
                await self._expire()
            now = self._state.farm_time.now()
            ends = [self._fields.get(name) for name in ("reserved_until", "drained_until")]
            waits = [end - now for end in ends if end and now is not None]
            with trio.move_on_after(max(0, min(waits, default=math.inf))):
                await self._changed.wait()

    async def _expire(self) -> None:
        fields = without_expired(self._fields, self._state.farm_time.now() or 0)
        if fields == self._fields:
            return
        log.info("a reservation or drain has run out")
        try:
            await trio.to_thread.run_sync(self._file.write, fields)
        except RefusedError as error:
            log.warning("%s", error)  # Harmless: the old contents expire again at a restart.
        self._state.publish(_SOURCE, fields)
