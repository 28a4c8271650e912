"""Deciding whether a chooser's own chooser.db goes into etcd, and putting it there.

The key `incoming` marks a copy that is under way, and nobody leads on such a store. The key
`carried` marks one that is whole, until the file has been renamed. Each starts with the store's id.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

import trio

from schedload._chooser.service import Service
from schedload._chooser.storage.etcd import Etcd, text_of
from schedload._chooser.storage.etcd_store import INCOMING, EtcdStore, read_pages
from schedload._chooser.storage.sqlite import Packed, SqliteStore
from schedload._core.store_format import ABOUT, read_about
from schedload._model.backups import STORE
from schedload._model.errors import UsageError
from schedload._system.files import sync_path, unused_path

_CARRIED = "carried"
# For a few seconds, this key says that the primary has no file, so a standby may bring its own.
_NO_FILE = "no-file"
# A store with only these kinds of record has served nobody, since hosts make them again.
_BARE_KINDS = {ABOUT, "clock", "meter", "host", "reporter", "later"}
# Reporters reconnect within 2 s, and their lists of choosers say which one was the primary.
_REPORTERS_SECONDS = 3
# A chooser with no file gives another this long to bring one. A standby waits longer.
_OTHERS_SECONDS, _PRIMARY_SECONDS = 1, 10
_FOR_PRIMARY = "etcd has no store yet, and it is waiting for the primary chooser to bring one"


class MustWait(Exception):
    """Leading now could lose a store. The text says what this chooser waits for."""


def _is_bare(keys: Iterable[str]) -> bool:
    return all(key.partition("/")[0] in _BARE_KINDS for key in keys)


class OwnFile:
    def __init__(self, service: Service, etcd: Etcd, address: str) -> None:
        self._service, self._etcd, self._address = service, etcd, address
        self._path = Path(service.settings.state_dir, STORE).absolute()
        self._began_at = trio.current_time()
        # Once the file has been read: its store's id, and whether it is a standby's.
        self._id: str | None = None
        self._was_standby = False
        self._said_no_file_at: float | None = None

    @property
    def is_undecided(self) -> bool:
        return not self._service.ignored_file and self._has_file()

    def _has_file(self) -> bool:
        try:
            return self._path.stat().st_size > 0
        except OSError:
            return False

    async def _read(self) -> Packed:
        """Closing the file empties its write-ahead log into it, so it is whole when renamed."""
        with closing(SqliteStore(str(self._path.parent))) as file:
            self._id = read_about(file.saved, "none", lambda text: None)["id"]
            records = await file.records()
        self._was_standby = any(key.startswith("later/") for key in records)
        return records

    async def _is_named_by(self, mark: str) -> bool:
        if self._id is None and self._has_file():
            with suppress(UsageError):
                await self._read()
        return self._has_file() and mark.partition(" ")[0] == self._id

    def _is_standby(self) -> bool:
        """Whether this chooser would be a standby without etcd."""
        role = self._service.farm.role
        if role.is_known:
            return bool(role.why_second())
        if trio.current_time() < self._began_at + _REPORTERS_SECONDS:
            raise MustWait("etcd has no store yet, and it is waiting to hear from a reporter")
        return self._was_standby

    async def records_to_carry(self, *, has_leader: bool) -> Packed | None:
        """The file's records if they belong in etcd, or None. It may raise MustWait."""
        etcd = self._etcd
        if incoming := text_of(await etcd.get(INCOMING)):
            if has_leader:
                return None
            if await self._is_named_by(incoming):
                return await self._read()
            raise MustWait(f"etcd has only a part of its store; {incoming.partition(' ')[2]}")
        if self.is_undecided:
            carried = text_of(await etcd.get(_CARRIED))
            if carried and await self._is_named_by(carried):
                await self._rename()
        if not (has_leader or await etcd.has_records()):
            return await self._for_empty_etcd()
        if not self.is_undecided:
            return None
        if await self._is_etcd_bare():
            with suppress(UsageError):
                records = await self._read()
                if not _is_bare(records):
                    return records
        self._service.ignored_file = self._path
        self._service.note(self._service.ignored_store or "", logging.WARNING, code="store")
        return None

    async def _is_etcd_bare(self) -> bool:
        async for page in read_pages(self._etcd, keys_only=True):
            if not _is_bare(page):
                return False
        return True

    async def _for_empty_etcd(self) -> Packed | None:
        if not self._has_file():
            await self._give_others_time()
            return None
        if self._id is None:
            await self._read()
        if self._is_standby() and not await self._etcd.get(_NO_FILE):
            raise MustWait(f"{_FOR_PRIMARY}; to use {self._path} instead, make this the `primary`")
        return await self._read()

    async def _give_others_time(self) -> None:
        etcd, now = self._etcd, trio.current_time()
        if self._is_standby():
            if now < self._began_at + _PRIMARY_SECONDS:
                raise MustWait(_FOR_PRIMARY)
        elif self._service.farm.role.is_known:
            if self._said_no_file_at is None:
                lease = (await etcd.call("lease/grant", {"TTL": etcd.lease}))["ID"]
                await etcd.call("kv/txn", {"success": [etcd.put(_NO_FILE, "", lease=lease)]})
                self._said_no_file_at = now
            if now < self._said_no_file_at + _OTHERS_SECONDS:
                raise MustWait("etcd has no store yet, and another chooser may bring one")

    async def carry(self, store: EtcdStore, records: Packed) -> None:
        advice = f"start {self._address} again, to finish carrying over {self._path}"
        count = len(records)
        await store.replace_all(records, f"{self._id} {advice}")
        await store.mark_whole(self._etcd.put(_CARRIED, self._id or ""))
        self._service.note(f"carried {count} records over to etcd", code="store")
        await self._rename()

    async def _rename(self) -> None:
        renamed = unused_path(self._path.with_name(f"{STORE}.carried-over"))
        try:
            self._path.rename(renamed)
            sync_path(self._path.parent)
        except OSError as error:
            raise UsageError(f"cannot rename {self._path}: {error.strerror}") from None
        self._service.note(f"{self._path} is now in etcd, and is renamed {renamed}", code="store")
        await self._etcd.call("kv/deleterange", {"key": self._etcd.key(_CARRIED)})
