"""Electing one leader among replicated choosers, by an etcd lease."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

import trio

from schedload._chooser.config import EtcdSettings
from schedload._chooser.service import Service
from schedload._chooser.state_dir import mark_uses_etcd
from schedload._chooser.storage.carry_over import MustWait, OwnFile
from schedload._chooser.storage.etcd import Etcd, text_of
from schedload._chooser.storage.etcd_compaction import Compactor
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._chooser.storage.etcd_store import Deposed, backup_pages, read_records
from schedload._chooser.storage.etcd_term import Seen, Term, take_term
from schedload._core.store_format import check_version
from schedload._model.errors import first_in

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.3
# A refusal is not asked for again so soon: checking a password costs etcd 0.1 s.
_REFUSED_SECONDS = 1


class Candidate:
    def __init__(self, service: Service, settings: EtcdSettings, address: str) -> None:
        self._service, self._settings, self._address = service, settings, address
        self._etcd = Etcd(settings)
        self._file = OwnFile(service, self._etcd, address)
        service.read_shared = partial(read_records, self._etcd)
        service.read_pages = partial(backup_pages, self._etcd)
        # The reasons logged since there was last a leader. One fault may show in several ways.
        self._logged: set[str] = set()

    async def run(self) -> None:
        async with self._etcd.http:
            while True:
                pause = _POLL_SECONDS
                try:
                    await self._stand()
                except* MustWait as reasons:
                    self._follow(str(first_in(reasons)))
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

    async def _stand(self) -> None:
        """Lead if nobody does, or if this chooser has the store that the leader lacks."""
        etcd, state = self._etcd, Path(self._service.settings.state_dir)
        if leader := await etcd.get("leader"):
            mark_uses_etcd(state)
            reason = f"the leader is {text_of(leader)}"
            self._logged &= {reason}
            self._follow(reason, text_of(leader))
            if not self._file.is_undecided:
                return
        seen = Seen(leader, await etcd.get("fence"))
        records = await self._file.records_to_carry(has_leader=bool(leader))
        if leader and records is None:
            return
        note = partial(self._service.note, code="store")
        async with take_term(etcd, self._address, seen, note) as term:
            if term:
                mark_uses_etcd(state)
                compactor = Compactor(etcd, term.store, note, is_asked=self._settings.compact)
                term.nursery.start_soon(compactor.run)
                if records is not None:
                    await self._file.carry(term.store, records)
                    records = None
                await self._lead(term, compactor)

    async def _lead(self, term: Term, compactor: Compactor) -> None:
        service, store = self._service, term.store
        saved = await read_records(self._etcd)
        check_version(saved, "etcd")
        try:
            service.take_charge(store, saved, term.scope)
            service.read_pages, service.why_uncompacted = store.pages, compactor.why_not
            del saved
            log.info("this chooser is the leader")
            self._logged.clear()
            term.nursery.start_soon(store.gauge.watch)
            await store.write_forever()
        finally:
            # Stepping down comes first; only then may another take over without waiting.
            service.step_down()
            service.read_pages = partial(backup_pages, self._etcd)
