"""`backup`: copying the store, the history and the usage file as they are at one moment.

The copies are what a kill at that moment would leave. A job that had ended is in the history, or
still in the store, and a restart counts the use that the usage file lacks.
"""

from __future__ import annotations

import shutil
from contextlib import ExitStack, closing
from pathlib import Path
from typing import BinaryIO

import trio

from schedload._chooser import metering
from schedload._chooser.service import Service
from schedload._chooser.session import Session
from schedload._chooser.state_dir import BEING_SAVED
from schedload._chooser.storage.bounded_file import PROBLEMS, copy_snapshot
from schedload._chooser.storage.sqlite import Packed, StoreCopy
from schedload._model.backups import FILES, HISTORY, STORE, USAGE
from schedload._model.errors import RefusedError, UsageError, reason_of
from schedload._wire import Message

_PART_BYTES = 128 * 1024


async def _copy(service: Service, folder: Path) -> None:
    farm, history, usage = service.farm, service.history, service.usage
    if service.read_pages is None:
        raise UsageError("a --local farm stores nothing, so it has no backup")
    with ExitStack() as cleanups:
        store = cleanups.enter_context(closing(StoreCopy(folder / STORE)))
        # The store is read a page at a time, so what changes meanwhile is added afterwards.
        changed = service.changed = Packed()
        await store.add_pages(service.read_pages())
        await history.write()
        await usage.write_hosts()
        await usage.write([])  # So that the file exists.
        async with usage.saving:
            await metering.sample(service, for_report=True)
            await metering.save(service)
            async with history.paused():
                farm.save_figures(service.now(), everything=True)
                service.flush()
                service.changed = None
                rows = cleanups.enter_context(closing(await history.snapshot()))
                samples = cleanups.enter_context(closing(await usage.snapshot()))
        if service.farm is not farm:
            raise RefusedError("the lead changed hands during the backup; try again")
        await store.add(changed)
        for snapshot, name in (rows, HISTORY), (samples, USAGE):
            await trio.to_thread.run_sync(copy_snapshot, snapshot, folder / name)
            snapshot.close()


async def _open_copies(service: Service, cleanups: ExitStack) -> dict[str, BinaryIO]:
    """The files have no names left, so that a slow client keeps no other backup waiting."""
    folder = Path(service.settings.state_dir, BEING_SAVED)
    async with service.backing_up:
        try:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(0o700, parents=True)
            await _copy(service, folder)
            return {name: cleanups.enter_context(open(folder / name, "rb")) for name in FILES}
        except PROBLEMS as error:
            cause = reason_of(error)
            raise RefusedError(f"the chooser cannot make a backup in {folder}: {cause}") from None
        finally:
            service.changed = None
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(shutil.rmtree, folder, True)


async def backup(session: Session, given: Message, now: float) -> Message:
    cleanups = ExitStack()
    try:
        async with session.kept_alive():
            copies = await _open_copies(session.service, cleanups)
        for name, file in copies.items():
            while data := await trio.to_thread.run_sync(file.read, _PART_BYTES):
                await session.link.send({"op": "part", "name": name, "data": data})
    finally:
        with trio.CancelScope(shield=True):  # Closing a large file frees its blocks, which is slow.
            await trio.to_thread.run_sync(cleanups.close)
    session.audit("backup", "took a backup")
    return {"op": "ok", "time": session.service.farm.wall(now)}
