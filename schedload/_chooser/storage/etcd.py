"""Talking to etcd's JSON gateway, and a store there that only the current leader can write."""

from __future__ import annotations

import ssl
from base64 import b64decode, b64encode
from itertools import islice
from typing import Any

import httpx
import msgpack
import trio

from schedload._chooser.config import EtcdSettings
from schedload._chooser.storage.sqlite import Writes
from schedload._model.errors import NotLeaderError, UsageError

# etcd's own limits on one transaction are 128 operations and 1.5 MiB.
_BATCH_RECORDS = 100
_BATCH_BYTES = 512 * 1024
_PAGE_RECORDS = 2000

Json = dict[str, Any]


class EtcdError(Exception):
    """No endpoint answered as it should."""


class Deposed(Exception):
    """This chooser's term as leader is over."""


def encoded(value: str | bytes) -> str:
    return b64encode(value.encode() if isinstance(value, str) else value).decode()


def _tls(settings: EtcdSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca)
        if settings.cert:
            context.load_cert_chain(settings.cert, settings.key, password="")
    except OSError as error:
        raise UsageError(f"cannot use etcd's ca, cert or key: {error.strerror}") from None
    return context


class Etcd:
    """The caller closes `http`."""

    def __init__(self, settings: EtcdSettings) -> None:
        self.prefix = settings.prefix.rstrip("/") + "/"
        self._endpoints = list(settings.endpoints)
        self.http = httpx.AsyncClient(
            verify=_tls(settings), timeout=settings.lease / 4, trust_env=False
        )

    async def call(self, method: str, body: Json) -> Json:
        """Try each endpoint once, starting with the last that worked."""
        problem = ""
        for endpoint in list(self._endpoints):
            try:
                response = await self.http.post(f"{endpoint}/v3/{method}", json=body)
                answer: Json = response.json()
                if response.is_success and "error" not in answer:
                    return answer
                problem = f"{endpoint}: {answer.get('message') or answer.get('error')}"
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                problem = f"{endpoint}: {str(error) or type(error).__name__}"
            self._endpoints.sort(key=endpoint.__eq__)
        raise EtcdError(problem)

    def key(self, name: str) -> str:
        return encoded(self.prefix + name)

    async def read_records(self) -> Writes:
        start = (self.prefix + "records/").encode()
        end, skipped, records = self.key("records0"), len(start), {}
        while True:
            page = await self.call(
                "kv/range", {"key": encoded(start), "range_end": end, "limit": _PAGE_RECORDS}
            )
            for pair in page.get("kvs", ()):
                start = b64decode(pair["key"])
                records[start[skipped:].decode()] = msgpack.unpackb(b64decode(pair["value"]))
            if not page.get("more"):
                return records
            start += b"\0"


class EtcdStore:
    """Each transaction must find the `fence` key as the one before it left it.

    A new leader overwrites the fence, so an old one cannot write. And a transaction that was
    delayed on the way cannot land after its own retry.
    """

    def __init__(self, etcd: Etcd, term: str) -> None:
        self._etcd = etcd
        self._term = term
        self._transactions = 0
        self._unwritten: dict[str, bytes | None] = {}
        self._submitted = self._written = 0
        self._work, self._progress = trio.Event(), trio.Event()
        self._is_over = False

    def fence(self, ahead: int = 0) -> str:
        return encoded(f"{self._term}:{self._transactions + ahead}")

    def submit(self, changes: Writes, *, durable: bool) -> None:
        for key, value in changes.items():
            self._unwritten[key] = None if value is None else msgpack.packb(value)
        self._submitted += 1
        self._work.set()

    async def settled(self) -> None:
        wanted = self._submitted
        while self._written < wanted:
            if self._is_over:
                raise NotLeaderError("this chooser is no longer the leader")
            await self._progress.wait()

    async def write_forever(self) -> None:
        try:
            while True:
                await self._work.wait()
                self._work = trio.Event()
                changes, self._unwritten, covered = self._unwritten, {}, self._submitted
                while changes:
                    await self._commit(self._next_batch(changes))
                self._written = covered
                self._progress.set()
                self._progress = trio.Event()
        finally:
            self._is_over = True
            self._progress.set()

    def _next_batch(self, changes: dict[str, bytes | None]) -> list[Json]:
        operations: list[Json] = []
        size = 0
        for name in list(islice(changes, _BATCH_RECORDS)):
            key, value = self._etcd.key("records/" + name), changes[name]
            size += len(value or b"")
            if operations and size > _BATCH_BYTES:
                break
            del changes[name]
            operations.append(
                {"request_delete_range": {"key": key}}
                if value is None
                else {"request_put": {"key": key, "value": encoded(value)}}
            )
        return operations

    async def _commit(self, operations: list[Json]) -> None:
        key = self._etcd.key("fence")
        transaction = {
            "compare": [{"key": key, "target": "VALUE", "value": self.fence()}],
            "success": [*operations, {"request_put": {"key": key, "value": self.fence(1)}}],
            "failure": [{"request_range": {"key": key}}],
        }
        while True:  # Until it is in, or the lease runs out and this task is cancelled.
            try:
                answer = await self._etcd.call("kv/txn", transaction)
            except EtcdError:
                await trio.sleep(0.2)
                continue
            if not answer.get("succeeded"):
                found = answer["responses"][0]["response_range"].get("kvs", [{}])
                if found[0].get("value") != self.fence(1):
                    raise Deposed("another chooser has written to the store")
            self._transactions += 1
            return
