"""Sampling use and saving it, in an order that lets a restart count each job exactly once.

The store gets a job's row first, then usage.db its use, and only then does the store drop the row.
`_core/features/metering/gaps.py` counts what a kill cuts off.
"""

from __future__ import annotations

import logging
from contextlib import suppress

import trio

from schedload._chooser.service import Service
from schedload._chooser.storage.file_threads import RETRY_SECONDS
from schedload._core.features.metering.gaps import PROGRESS
from schedload._core.work import finish
from schedload._model.errors import NotLeaderError, RefusedError

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 1
# The sums are saved this often while no job ends.
_SAVE_SECONDS = 10
_HOSTS_SECONDS = 300
_STORE_SECONDS = 1


async def keep_metering(service: Service) -> None:
    usage = service.usage
    saved_at = hosts_at = trio.current_time()
    try:
        while True:
            now = trio.current_time()
            async with usage.saving:
                await sample(service)
                if service.in_history or now >= saved_at + _SAVE_SECONDS:
                    saved_at = now
                    await save(service)
            if now >= hosts_at + _HOSTS_SECONDS:
                hosts_at = now
                await usage.write_hosts()
            await usage.tidy()
            await trio.sleep(RETRY_SECONDS if usage.problem else _SAMPLE_SECONDS)
    finally:
        with trio.CancelScope(shield=True):
            await usage.write_hosts()
            await usage.close()


async def bring_up_to_date(service: Service, *, is_last: bool = False) -> None:
    """Sample early and save, for a report or before stopping."""
    async with service.usage.saving:
        await sample(service, for_report=not is_last, is_last=is_last)
        await save(service)


async def sample(service: Service, *, for_report: bool = False, is_last: bool = False) -> None:
    if service.is_leading(now := service.now()):
        try:
            await service.run(
                service.farm.meter.sample(now, for_report=for_report, is_last=is_last)
            )
        except Exception:  # Picks must go on, whatever one host or hold has caused.
            log.exception("sampling use met an internal error")


async def _is_stored(service: Service) -> bool:
    """Wait for the store. One that refuses may do so for days, so that does not stop the sums."""
    with trio.move_on_after(_STORE_SECONDS), suppress(NotLeaderError):
        with suppress(RefusedError):
            await service.sync()
        return True
    return False


async def save(service: Service) -> None:
    """Write the sums to usage.db. The caller holds `service.usage.saving`."""
    farm, usage, meter = service.farm, service.usage, service.farm.hold_meter
    if not service.is_leading(service.now()):
        return
    with trio.CancelScope(shield=True):  # Rows that have been taken must be written or put back.
        ended, service.in_history = service.in_history, []
        await service.run(meter.catch_up())
        if service.farm is not farm:
            return
        finish(meter.catch_up())  # What ended between the steps.
        rows = usage.sums.take_others()
        # An idle farm writes nothing to its store.
        is_idle = not (ended or len(farm.ledger) or any("cpu_held" in row for _, row in rows))
        progress = None if is_idle else (service.store_id, meter.gaps.next_write())
        is_stored = await _is_stored(service)
        is_written = is_stored and await usage.write(rows, progress)
        if service.farm is not farm:
            return
        if not is_written:
            usage.sums.put_back(usage.sums.others, rows)
        elif progress:
            farm.effects.changes[PROGRESS] = progress[1]
        if is_stored:
            await service.run(service.drop_endings(ended))
        else:
            service.in_history[:0] = ended
        service.flush()
