"""Dropping etcd's old revisions, which it would otherwise keep until it is full.

Compaction applies to every key of an etcd. So it is done unasked only where all of them are ours.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from schedload._chooser.storage.etcd import Etcd, encoded, text_of
from schedload._chooser.storage.etcd_errors import COMPACTED, DENIED, EtcdError
from schedload._chooser.storage.etcd_store import EtcdStore
from schedload._model.units import DAY, MB

# It compacts this often, and sooner once it has written this share of the quota.
_SECONDS = 300
_QUOTA_SHARE = 1 / 32
_BYTES_WITH_NO_QUOTA = MB
# After this long, `status` uses what was last found.
_PATIENCE_SECONDS = 0.5
# The key that keeps the Watch from one term to the next.
_WATCH = "compaction"


class Watch(NamedTuple):
    """Whoever else compacts must have dropped revision `old`. This chooser has not dropped it.

    A day after `noted_at`, when revision `newer` was the latest, that one takes its place.
    """

    old: int
    newer: int
    noted_at: int


def _read_watch(text: str, revision: int) -> Watch:
    """One that is missing, damaged or from the future is begun again."""
    with suppress(ValueError, TypeError):
        watch = Watch(*map(int, text.split()))
        if max(watch.old, watch.newer) <= revision:
            return watch._replace(noted_at=min(watch.noted_at, int(time.time())))
    return Watch(1, revision, int(time.time()))


class Compactor:
    def __init__(
        self, etcd: Etcd, store: EtcdStore, note: Callable[[str, int], None], *, is_asked: bool
    ) -> None:
        self._etcd, self._store, self._note, self._is_asked = etcd, store, note, is_asked
        # Why the last compaction was refused, and why nobody compacts.
        self._refusal: str | None = None
        self._problem: str | None = None
        # The revision up to which this term has compacted.
        self._compacted = 1

    async def run(self) -> None:
        earlier = 0
        await self._store.gauge.room()
        while True:
            room = self._store.gauge.fullest()
            quota = room and room["limit"]
            is_due = self._store.after_writing(
                quota * _QUOTA_SHARE if quota else _BYTES_WITH_NO_QUOTA
            )
            with suppress(EtcdError):  # The store says what is wrong with etcd.
                revision, why_shared = await self._survey()
                if not why_shared:
                    await self._compact(revision)
                elif self._is_asked:  # The others' watches get one period to catch up.
                    await self._compact(earlier)
                earlier = revision
                await self._judge(why_shared)
            with trio.move_on_after(_SECONDS):
                await is_due.wait()

    async def why_not(self) -> str | None:
        """Why etcd will fill, if nobody compacts it."""
        with trio.move_on_after(_PATIENCE_SECONDS), suppress(EtcdError):
            await self._judge((await self._survey())[1])
        return self._problem

    async def _survey(self) -> tuple[int, str | None]:
        """The latest revision, and why the keys may not all be ours."""
        etcd, first = self._etcd, encoded("\0")
        answer = await etcd.call("kv/range", {"key": etcd.key("fence")})
        revision = int(answer["header"]["revision"])
        # As the end of a range, a zero byte means all the keys that follow.
        for start, end in (first, etcd.key("")), (encoded(etcd.prefix[:-1] + "0"), first):
            others = {"key": start, "range_end": end, "limit": 1, "keys_only": True}
            try:
                if "kvs" in await etcd.call("kv/range", others):
                    return revision, f"it has keys outside {etcd.prefix}"
            except EtcdError as error:
                if error.kind != DENIED:
                    raise
                return revision, f"its user may not see whether it has keys outside {etcd.prefix}"
        return revision, None

    async def _compact(self, revision: int) -> None:
        try:
            if revision:
                await self._etcd.call("kv/compaction", {"revision": revision, "physical": True})
                self._compacted = revision
        except EtcdError as error:
            if error.kind == DENIED:
                self._refusal = "its user may not"
                return
            if error.kind != COMPACTED:
                raise
        self._refusal = None

    async def _judge(self, why_shared: str | None) -> None:
        old, problem = await self._old_revision(), None
        why = self._refusal or (None if self._is_asked else why_shared)
        if why and await self._is_kept(old):
            problem = f"nobody compacts etcd, so it will fill; this chooser does not, since {why}"
        if problem and problem != self._problem:
            self._note(problem, logging.WARNING)
        self._problem = problem

    async def _old_revision(self) -> int:
        """Bring the Watch up to date."""
        etcd, now = self._etcd, int(time.time())
        answer = await etcd.call("kv/range", {"key": etcd.key(_WATCH)})
        was, revision = text_of(answer.get("kvs", [{}])[0]), int(answer["header"]["revision"])
        watch = _read_watch(was, revision)
        if now >= watch.noted_at + DAY:
            watch = Watch(max(watch.old, watch.newer - 1), revision, now)
        watch = watch._replace(old=max(watch.old, self._compacted))
        if (text := " ".join(map(str, watch))) != was:
            with suppress(EtcdError):  # It may be full.
                await etcd.call("kv/txn", {"success": [etcd.put(_WATCH, text)]})
        return watch.old

    async def _is_kept(self, revision: int) -> bool:
        try:
            await self._etcd.call(
                "kv/range", {"key": self._etcd.key("fence"), "revision": revision}
            )
        except EtcdError as error:
            if error.kind != COMPACTED:
                raise
            return False
        return True
