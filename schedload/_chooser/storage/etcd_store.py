"""A store in etcd that only the current leader can write."""

from __future__ import annotations

import logging
from base64 import b64decode
from collections.abc import AsyncIterator, Callable
from itertools import islice

import trio

from schedload._chooser.storage.etcd import Etcd, Json, encoded, text_of
from schedload._chooser.storage.etcd_errors import TOO_LARGE, EtcdError
from schedload._chooser.storage.etcd_room import RoomGauge
from schedload._chooser.storage.sqlite import Packed, Writes, cannot_write, packed
from schedload._core.store_format import unpack
from schedload._model.errors import NotLeaderError, RefusedError
from schedload._model.messages import Room

# By default, etcd's limits on one transaction are 128 operations and 1.5 MiB.
_BATCH_RECORDS = 100
_BATCH_BYTES = 512 * 1024
_PAGE_RECORDS = 500
# What etcd stores for each revision of a key, beside the key and its value.
_REVISION_BYTES = 150
_RETRY_SECONDS = 0.2
_REFUSED_RETRY_SECONDS = 1

# While this key exists, the records are only a part of a store that is being copied in.
INCOMING = "incoming"


class Deposed(Exception):
    """This chooser's term as leader is over."""


def _next_batch(changes: Packed, most: int) -> Packed:
    batch: Packed = {}
    size = 0
    for name, value in islice(changes.items(), most):
        size += len(value or b"")
        if batch and size > _BATCH_BYTES:
            break
        batch[name] = value
    return batch


async def read_pages(
    etcd: Etcd, kind: str = "", *, keys_only: bool = False, is_one_moment: bool = False
) -> AsyncIterator[Packed]:
    """All the store's records, or those of one kind. `is_one_moment` fails if etcd is compacted."""
    asked = etcd.folder(f"records/{kind}" if kind else "records")
    asked |= {"limit": _PAGE_RECORDS, "keys_only": keys_only}
    skipped = len(f"{etcd.prefix}records/".encode())
    while True:
        page = await etcd.call("kv/range", asked)
        pairs = {b64decode(one["key"]): one.get("value", "") for one in page.get("kvs", ())}
        yield {key[skipped:].decode(errors="replace"): b64decode(pairs[key]) for key in pairs}
        if not page.get("more"):
            return
        asked["key"] = encoded(max(pairs) + b"\0")
        if is_one_moment:
            asked.setdefault("revision", page["header"]["revision"])


async def read_records(etcd: Etcd, kind: str = "") -> Writes:
    pages = read_pages(etcd, kind)
    return {key: unpack(value or b"") async for page in pages for key, value in page.items()}


async def backup_pages(etcd: Etcd, *, is_one_moment: bool = True) -> AsyncIterator[Packed]:
    """The records of a store that is whole. A failure is a RefusedError."""
    try:
        if await etcd.get(INCOMING) or not await etcd.has_records():
            raise RefusedError("etcd has no whole store yet")
        async for page in read_pages(etcd, is_one_moment=is_one_moment):
            yield page
    except EtcdError as error:
        raise RefusedError(f"the chooser cannot read its store: {error}") from None


class EtcdStore:
    """Each transaction must find the `fence` key as the one before it left it, and changes it.

    A new leader overwrites the fence, so an old one cannot write. And a transaction that was
    delayed on the way cannot land after a later one.
    """

    def __init__(self, etcd: Etcd, term: str, note: Callable[[str, int], None]) -> None:
        self._etcd, self._term, self._note = etcd, term, note
        self.gauge = RoomGauge(etcd, note)
        self.fence = f"{term}:0"
        self.problem: str | None = None
        self._transactions = 0
        self._unwritten: Packed = {}
        self._being_written: Packed = {}
        self._bytes_left, self._has_written = 0.0, trio.Event()
        # How many submissions there have been, and the last that was written, or refused.
        self._submitted = self._written = self._refused = 0
        self._work, self._progress, self._retry = trio.Event(), trio.Event(), trio.Event()
        self._is_over = False

    async def room(self) -> Room | None:
        return await self.gauge.room()

    async def pages(self) -> AsyncIterator[Packed]:
        unwritten = self._being_written | self._unwritten
        async for page in backup_pages(self._etcd, is_one_moment=False):
            yield page
        yield unwritten

    def submit(self, changes: Writes, *, durable: bool) -> None:
        self._unwritten |= packed(changes)
        self._submitted += 1
        self._work.set()

    async def settled(self) -> None:
        if self.problem:  # It may have been mended, so only a new try can refuse.
            self.submit({}, durable=False)
        self._retry.set()
        wanted = self._submitted
        while self._written < wanted:
            if self._is_over:
                raise NotLeaderError(
                    "this chooser is no longer the leader", leader=None, why="it has lost the lead"
                )
            if self._refused >= wanted:
                raise RefusedError(self.problem, cause="no_store")
            await self._progress.wait()

    async def write_forever(self) -> None:
        """Write each submission. Failures are retried until this task is cancelled."""
        try:
            while True:
                await self._work.wait()
                self._work, self._retry = trio.Event(), trio.Event()
                changes, self._unwritten, covered = self._unwritten, {}, self._submitted
                self._being_written = changes
                try:
                    await self._write(changes)
                except EtcdError as error:
                    changes.update(self._unwritten)
                    self._unwritten = changes
                    self._work.set()
                    await self._back_off(error, covered)
                else:
                    self._written = covered
                    self._announce(None)
        finally:
            self._is_over = True
            self._progress.set()

    async def _back_off(self, error: EtcdError, covered: int) -> None:
        if not error.is_lasting:
            await trio.sleep(_RETRY_SECONDS)
            return
        self._refused = covered
        self._announce(cannot_write(error))
        with trio.move_on_after(_REFUSED_RETRY_SECONDS):
            await self._retry.wait()

    def _announce(self, problem: str | None) -> None:
        if problem and not self.problem:
            self._note(f"{problem}. Holds that need it are refused", logging.ERROR)
        elif self.problem and not problem:
            self._note("etcd can be written again", logging.INFO)
        self.problem = problem
        self._progress.set()
        self._progress = trio.Event()

    async def _write(self, changes: Packed) -> None:
        """Write `changes`, and remove each from it once it is written."""
        most = _BATCH_RECORDS
        while batch := _next_batch(changes, most):
            try:
                await self._commit([self._operation(*record) for record in batch.items()])
            except EtcdError as error:
                if error.kind != TOO_LARGE or len(batch) == 1:
                    raise
                most = len(batch) // 2
            else:
                self._bytes_left -= _REVISION_BYTES
                for name, value in batch.items():
                    del changes[name]
                    self._bytes_left -= _REVISION_BYTES + len(name) + len(value or b"")
                if self._bytes_left <= 0:
                    self._has_written.set()

    def _operation(self, name: str, value: bytes | None) -> Json:
        key = "records/" + name
        return self._etcd.delete(key) if value is None else self._etcd.put(key, value)

    async def replace_all(self, records: Packed, mark: str) -> None:
        """Set INCOMING to `mark`, and write a whole store in place of any other.

        This empties `records`. Call `mark_whole` next, and only then `write_forever`.
        """
        everything = {"request_delete_range": self._etcd.folder("records")}
        await self._commit([self._etcd.put(INCOMING, mark), everything])
        await self._write(records)

    async def mark_whole(self, *operations: Json) -> None:
        await self._commit([self._etcd.delete(INCOMING), *operations])

    def after_writing(self, size: float) -> trio.Event:
        """An event that is set once about this many more bytes have gone into etcd."""
        self._bytes_left, self._has_written = size, trio.Event()
        return self._has_written

    async def _commit(self, operations: list[Json]) -> None:
        key = self._etcd.key("fence")
        self._transactions += 1
        fence = f"{self._term}:{self._transactions}"
        while self.fence != fence:
            transaction = {
                "compare": [{"key": key, "target": "VALUE", "value": encoded(self.fence)}],
                "success": [*operations, self._etcd.put("fence", fence)],
                "failure": [{"request_range": {"key": key}}],
            }
            answer = await self._etcd.call("kv/txn", transaction)
            found = fence
            if not answer.get("succeeded"):
                # One of ours may have landed though it failed: etcd does that as it fills up.
                pair = answer["responses"][0]["response_range"].get("kvs", [{}])[0]
                found = text_of(pair)
                if not found.startswith(f"{self._term}:"):
                    raise Deposed("another chooser has written to the store")
            self.fence = found
