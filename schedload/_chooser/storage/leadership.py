"""Electing one leader among replicated choosers, by an etcd lease."""

from __future__ import annotations

import logging
import os
from base64 import b64decode
from contextlib import suppress
from functools import partial

import trio

from schedload._chooser.config import EtcdSettings
from schedload._chooser.service import Service
from schedload._chooser.storage.etcd import Etcd
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._chooser.storage.etcd_store import Deposed, EtcdStore, read_records
from schedload._core.store_format import check_version
from schedload._model.errors import first_in

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.3
# A refusal is not asked for again so soon: checking a password costs etcd 0.1 s.
_REFUSED_SECONDS = 1
# The leader stops this far into its lease, which leaves room for clocks that run apart.
_TRUSTED_SHARE = 0.8


class Candidate:
    def __init__(self, service: Service, settings: EtcdSettings, address: str) -> None:
        self._service = service
        self._settings = settings
        self._address = address
        self._etcd = Etcd(settings)
        service.read_shared = partial(read_records, self._etcd)
        # The reasons logged since there was last a leader. One fault may show in several ways.
        self._logged: set[str] = set()

    async def run(self) -> None:
        async with self._etcd.http:
            while True:
                pause = _POLL_SECONDS
                try:
                    if await self._is_vacant():
                        await self._stand()
                except* (EtcdError, Deposed) as errors:
                    error = first_in(errors)
                    self._follow(f"it has no lease from etcd ({error})")
                    if isinstance(error, EtcdError) and error.is_lasting:
                        pause = _REFUSED_SECONDS
                await trio.sleep(pause)

    def _follow(self, reason: str, leader: str | None = None) -> None:
        if reason not in self._logged:
            log.warning("not the leader: %s", reason)
            self._logged.add(reason)
        self._service.why_not_leader, self._service.leader = reason, leader

    async def _is_vacant(self) -> bool:
        found = await self._etcd.call("kv/range", {"key": self._etcd.key("leader")})
        for pair in found.get("kvs", ()):
            leader = b64decode(pair["value"]).decode(errors="replace")
            reason = f"the leader is {leader}"
            self._logged &= {reason}
            self._follow(reason, leader)
        return "kvs" not in found

    async def _stand(self) -> None:
        etcd, leader = self._etcd, self._etcd.key("leader")
        asked_at = trio.current_time()
        lease = (await etcd.call("lease/grant", {"TTL": self._settings.lease}))["ID"]
        store = EtcdStore(etcd, os.urandom(8).hex(), partial(self._service.note, code="store"))
        claim = {
            "compare": [{"key": leader, "target": "CREATE", "create_revision": 0}],
            "success": [
                etcd.put("leader", self._address, lease=lease),
                etcd.put("fence", store.fence),
            ],
        }
        try:
            if (await etcd.call("kv/txn", claim)).get("succeeded"):
                await self._lead(store, lease, asked_at)
        finally:
            # Stepping down comes first; only then may another take over without waiting.
            self._service.step_down()
            with trio.move_on_after(1, shield=True), suppress(EtcdError):
                await etcd.call("lease/revoke", {"ID": lease})

    async def _lead(self, store: EtcdStore, lease: str, asked_at: float) -> None:
        trusted = self._settings.lease * _TRUSTED_SHARE
        with trio.CancelScope(deadline=asked_at + trusted) as term:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.write_forever)
                nursery.start_soon(self._keep_alive, lease, term, trusted)
                saved = await read_records(self._etcd)
                check_version(saved, "etcd")
                self._service.take_charge(store, saved, term)
                log.info("this chooser is the leader")
                self._logged.clear()
                nursery.start_soon(store.gauge.watch)
        raise Deposed("the lease could not be renewed in time")

    async def _keep_alive(self, lease: str, term: trio.CancelScope, trusted: float) -> None:
        while True:
            await trio.sleep(self._settings.lease / 10)
            asked_at = trio.current_time()
            with suppress(EtcdError):
                answer = await self._etcd.call("lease/keepalive", {"ID": lease})
                if not int(answer["result"].get("TTL", 0)):
                    raise Deposed("the lease has expired")
                if trio.current_time() < term.deadline:
                    term.deadline = asked_at + trusted
