"""One term as the holder of etcd's key `leader`, in which nobody else can write the store."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from schedload._chooser.storage.etcd import Etcd, Json
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._chooser.storage.etcd_store import Deposed, EtcdStore

# The leader stops this far into its lease, which leaves room for clocks that run apart.
_TRUSTED_SHARE = 0.8


class Term(NamedTuple):
    store: EtcdStore
    # Its deadline is the end of the term. Each renewal of the lease puts that back.
    scope: trio.CancelScope
    nursery: trio.Nursery


class Seen(NamedTuple):
    """The pairs of the keys `leader` and `fence`, each empty if there is no such key."""

    leader: Json
    fence: Json


async def _keep_alive(etcd: Etcd, lease: str, scope: trio.CancelScope) -> None:
    while True:
        await trio.sleep(etcd.lease / 10)
        asked_at = trio.current_time()
        with suppress(EtcdError):
            answer = await etcd.call("lease/keepalive", {"ID": lease})
            if not int(answer["result"].get("TTL", 0)):
                raise Deposed("the lease has expired")
            if trio.current_time() < scope.deadline:
                scope.deadline = asked_at + etcd.lease * _TRUSTED_SHARE


@asynccontextmanager
async def take_term(
    etcd: Etcd, name: str, seen: Seen, note: Callable[[str, int], None]
) -> AsyncIterator[Term | None]:
    """Take the lead, or yield None if either key has changed since it was seen.

    Any leader that was seen is deposed. If the lease is lost, the block is cancelled and this
    raises Deposed. Errors may come in an ExceptionGroup.
    """
    asked_at = trio.current_time()
    lease = (await etcd.call("lease/grant", {"TTL": etcd.lease}))["ID"]
    store = EtcdStore(etcd, os.urandom(8).hex(), note)
    claim = {
        "compare": [
            {"key": etcd.key(key), "target": "MOD", "mod_revision": pair.get("mod_revision", 0)}
            for key, pair in seen._asdict().items()
        ],
        "success": [etcd.put("leader", name, lease=lease), etcd.put("fence", store.fence)],
    }
    try:
        if not (await etcd.call("kv/txn", claim)).get("succeeded"):
            yield None
            return
        if "lease" in seen.leader:
            with suppress(EtcdError):  # It may have just expired.
                await etcd.call("lease/revoke", {"ID": seen.leader["lease"]})
        with trio.CancelScope(deadline=asked_at + etcd.lease * _TRUSTED_SHARE) as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_keep_alive, etcd, lease, scope)
                yield Term(store, scope, nursery)
                nursery.cancel_scope.cancel()
        if scope.cancelled_caught:
            raise Deposed("the lease could not be renewed in time")
    finally:
        with trio.move_on_after(1, shield=True), suppress(EtcdError):
            await etcd.call("lease/revoke", {"ID": lease})
