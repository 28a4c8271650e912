"""A store in etcd that only the current leader can write."""

from __future__ import annotations

import logging
from base64 import b64decode
from collections.abc import Callable
from itertools import islice

import msgpack
import trio

from schedload._chooser.storage.etcd import Etcd, Json, encoded
from schedload._chooser.storage.etcd_errors import TOO_LARGE, EtcdError
from schedload._chooser.storage.etcd_room import RoomGauge
from schedload._chooser.storage.sqlite import Writes, cannot_write
from schedload._core.store_format import unpack
from schedload._model.errors import NotLeaderError, RefusedError
from schedload._model.messages import Room

# By default, etcd's limits on one transaction are 128 operations and 1.5 MiB.
_BATCH_RECORDS = 100
_BATCH_BYTES = 512 * 1024
_PAGE_RECORDS = 2000
_RETRY_SECONDS = 0.2
_REFUSED_RETRY_SECONDS = 1

_Packed = dict[str, bytes | None]


class Deposed(Exception):
    """This chooser's term as leader is over."""


def _next_batch(changes: _Packed, most: int) -> _Packed:
    batch: _Packed = {}
    size = 0
    for name, value in islice(changes.items(), most):
        size += len(value or b"")
        if batch and size > _BATCH_BYTES:
            break
        batch[name] = value
    return batch


async def read_records(etcd: Etcd, kind: str = "") -> Writes:
    """All the store's records, or those of one kind."""
    folder = f"records/{kind}" if kind else "records"
    start, end = f"{etcd.prefix}{folder}/".encode(), etcd.key(folder + "0")
    skipped, records = len(f"{etcd.prefix}records/".encode()), {}
    while True:
        page = await etcd.call(
            "kv/range", {"key": encoded(start), "range_end": end, "limit": _PAGE_RECORDS}
        )
        for pair in page.get("kvs", ()):
            start = b64decode(pair["key"])
            name = start[skipped:].decode(errors="replace")
            records[name] = unpack(b64decode(pair.get("value", "")))
        if not page.get("more"):
            return records
        start += b"\0"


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
        self._unwritten: _Packed = {}
        # How many submissions there have been, and the last that was written, or refused.
        self._submitted = self._written = self._refused = 0
        self._work, self._progress, self._retry = trio.Event(), trio.Event(), trio.Event()
        self._is_over = False

    async def room(self) -> Room | None:
        return await self.gauge.room()

    def submit(self, changes: Writes, *, durable: bool) -> None:
        for key, value in changes.items():
            self._unwritten[key] = None if value is None else msgpack.packb(value)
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

    async def _write(self, changes: _Packed) -> None:
        """Write `changes`, and remove each from it once it is written."""
        most = _BATCH_RECORDS
        while batch := _next_batch(changes, most):
            try:
                await self._commit(batch)
            except EtcdError as error:
                if error.kind != TOO_LARGE or len(batch) == 1:
                    raise
                most = len(batch) // 2
            else:
                for name in batch:
                    del changes[name]

    def _operation(self, name: str, value: bytes | None) -> Json:
        if value is None:
            return {"request_delete_range": {"key": self._etcd.key(name)}}
        return self._etcd.put(name, value)

    async def _commit(self, batch: _Packed) -> None:
        key = self._etcd.key("fence")
        operations = [self._operation("records/" + name, value) for name, value in batch.items()]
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
                found = b64decode(pair.get("value", "")).decode(errors="replace")
                if not found.startswith(f"{self._term}:"):
                    raise Deposed("another chooser has written to the store")
            self.fence = found
