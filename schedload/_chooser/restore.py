"""`slchoosed --restore`: putting a backup into the state directory, and into etcd if that is used.

Nothing is changed until the backup is unpacked and checked. From then to the end, the folder
`restore.old` and etcd's key `incoming` keep choosers away, and let the command be run again.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import sqlite3
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import trio

from schedload._chooser.config import EtcdSettings, Settings
from schedload._chooser.state_dir import BEING_REPLACED, UNPACKED, USES_ETCD, locked
from schedload._chooser.storage.bounded_file import check_sound
from schedload._chooser.storage.etcd import Etcd, text_of
from schedload._chooser.storage.etcd_errors import EtcdError
from schedload._chooser.storage.etcd_store import INCOMING, Deposed, read_pages
from schedload._chooser.storage.etcd_term import Seen, take_term
from schedload._chooser.storage.history_file import HistoryFile
from schedload._chooser.storage.sqlite import Packed, SqliteStore, StoreCopy, Writes
from schedload._chooser.storage.usage_file import UsageFile
from schedload._core.store_format import ABOUT, read_store, unpack
from schedload._core.store_format import FORMAT_VERSION as STORE_VERSION
from schedload._model.backups import FILES, FORMAT_VERSION, HISTORY, MANIFEST, STORE, USAGE
from schedload._model.errors import (
    Error,
    RefusedError,
    UnavailableError,
    UsageError,
    first_in,
    reason_of,
)
from schedload._model.stored import version_of
from schedload._model.text import printable
from schedload._system.files import PRIVATE, sync_path, unused_path

# What the store in etcd is kept as, beside the files that are replaced.
_FROM_ETCD = "etcd.db"
# SQLite's own files lie beside a database under these endings.
_SUFFIXES = ("", "-wal", "-shm", "-journal")
_MARK = "restore"
_POLL_SECONDS = 0.2
_MOST_MANIFEST_BYTES = 65536
# What zipfile raises for bytes that are not as it wrote them.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError)


def _check_archive(archive: zipfile.ZipFile) -> None:
    methods = {member.compress_type for member in archive.infolist()}
    if methods - {zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED}:
        raise ValueError("it is packed in an unknown way")
    if MANIFEST not in archive.namelist():
        raise ValueError(f"it has no {MANIFEST}")
    with archive.open(MANIFEST) as manifest:
        version = version_of(json.loads(manifest.read(_MOST_MANIFEST_BYTES)))
    if version != FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this slchoosed reads {FORMAT_VERSION}")
    for name in set(FILES) - set(archive.namelist()):
        raise ValueError(f"it has no {name}")
    if damaged := archive.testzip():
        raise ValueError(f"its {damaged} is damaged")


def _not_usable(backup: str, cause: object) -> UsageError:
    return UsageError(f"{backup} is not a whole backup: {cause}. Nothing was changed")


@contextmanager
def _opened(backup: str) -> Iterator[zipfile.ZipFile]:
    try:
        file = open(backup, "rb")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"cannot read {backup}: {error.strerror}") from None
    with file:
        try:
            _check_archive(archive := zipfile.ZipFile(file))
        except zipfile.BadZipFile:
            raise _not_usable(backup, "it is cut short, damaged, or another kind of file") from None
        except _DAMAGE as error:
            raise _not_usable(backup, error) from None
        yield archive


def _unpack(archive: zipfile.ZipFile, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(0o700)
    for name in FILES:
        (folder / name).touch(PRIVATE)
        with archive.open(name) as member, open(folder / name, "wb") as file:
            shutil.copyfileobj(member, file)


async def _prepare(folder: Path) -> Packed:
    """Check the unpacked files, and return the store's records."""
    for name in FILES:
        check_sound(folder / name)
    for file in HistoryFile(folder / HISTORY), UsageFile(folder / USAGE):
        file.check_version()
    with closing(SqliteStore(str(folder))) as store:
        if not store.saved:
            raise ValueError("its store is empty")
        # An owner's claim to a GPU or a counter is refused by the store that should have kept it.
        # This one lacks what was granted after the backup, so it must count as another store.
        store.submit({ABOUT: {"version": STORE_VERSION, "id": os.urandom(8).hex()}}, durable=False)
        await store.settled()
        return await store.records()


def _in_use(state: Path) -> RefusedError:
    return RefusedError(f"a chooser is using {state}; stop it first")


def _check_unused(path: Path) -> None:
    """Ask SQLite too, since the directory's lock may be missing. Opening would change the file."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _in_use(path.parent) from None


def _give_to_owner(path: Path, state: Path) -> None:
    """Root may restore for a chooser that runs as another account."""
    if os.geteuid() == 0:
        owner = state.stat()
        os.chown(path, owner.st_uid, owner.st_gid)


def _begin(state: Path) -> Path:
    (old := state / BEING_REPLACED).mkdir(0o700, exist_ok=True)
    _give_to_owner(old, state)
    sync_path(state)
    return old


def _put_in_place(state: Path, names: tuple[str, ...]) -> Path | None:
    """Return the folder that has what was replaced, if anything was."""
    old = _begin(state)
    for name in USES_ETCD, *(name + suffix for name in FILES for suffix in _SUFFIXES):
        # If the name is taken, this file comes from an earlier try.
        with suppress(FileNotFoundError):
            (state / name).rename(unused_path(old / name))
    sync_path(old)
    for name in names:
        _give_to_owner(state / UNPACKED / name, state)
        sync_path(state / UNPACKED / name)
        (state / UNPACKED / name).rename(state / name)
    sync_path(state)
    kept = unused_path(state / time.strftime("replaced-%Y%m%d-%H%M%S"))
    if is_needed := any(old.iterdir()):
        old.rename(kept)
    else:
        old.rmdir()
    sync_path(state)
    return kept if is_needed else None


async def _await_no_leader(etcd: Etcd) -> None:
    """A chooser that was killed keeps the key until its lease ends."""
    ends_at = trio.current_time() + etcd.lease + 1
    while leader := await etcd.get("leader"):
        if trio.current_time() > ends_at:
            raise RefusedError(f"{text_of(leader)} is using the store in etcd; stop every chooser")
        await trio.sleep(_POLL_SECONDS)


async def _into_etcd(
    settings: EtcdSettings,
    state: Path,
    records: Packed,
    check_may_replace: Callable[[list[str]], None],
) -> Path | None:
    etcd = Etcd(settings)
    async with etcd.http:
        await _await_no_leader(etcd)
        seen = Seen({}, await etcd.get("fence"))
        incoming = text_of(await etcd.get(INCOMING))
        has_store = not incoming and await etcd.has_records()
        if incoming.partition(" ")[0] != _MARK:
            check_may_replace([f"the store in etcd under {etcd.prefix}"] if has_store else [])
        async with take_term(etcd, "slchoosed --restore", seen, lambda text, level: None) as term:
            if term is None:
                raise RefusedError("a chooser is using the store in etcd; stop every chooser")
            if has_store:
                with closing(StoreCopy(state / UNPACKED / _FROM_ETCD)) as copy:
                    await copy.add_pages(read_pages(etcd))
                _give_to_owner(copy.path, state)
                sync_path(copy.path)
                sync_path(copy.path.rename(unused_path(_begin(state) / _FROM_ETCD)).parent)
            await term.store.replace_all(records, f"{_MARK} run `slchoosed --restore FILE` again")
            (state / UNPACKED / USES_ETCD).touch(PRIVATE)
            kept = await trio.to_thread.run_sync(_put_in_place, state, (HISTORY, USAGE, USES_ETCD))
            await term.store.mark_whole()
    return kept


def _check_may_replace(state: Path, others: list[str], *, is_asked: bool) -> None:
    is_resumed = (state / BEING_REPLACED).exists()
    files = [] if is_resumed else [str(state / name) for name in FILES if (state / name).exists()]
    if (found := [*others, *files]) and not is_asked:
        raise RefusedError(
            f"this would replace {', '.join(found)}; add --replace, which keeps them"
        )


def _read_replaced(kept: Path, scratch: Path) -> Writes:
    """Read a copy, since opening a store changes it. One that cannot be read has no records."""
    name = _FROM_ETCD if (kept / _FROM_ETCD).exists() else STORE
    with suppress(OSError, UsageError):
        for suffix in "", "-wal":
            with suppress(FileNotFoundError):
                shutil.copyfile(kept / (name + suffix), scratch / (STORE + suffix))
        with closing(SqliteStore(str(scratch))) as store:
            return store.saved
    return {}


def _slot_in_words(slot: dict[str, Any]) -> str:
    units = [f"{name}={amount}" for name, amount in slot.get("use", {}).items()]
    for key, word in ("gpus", "GPUs"), ("cpu_set", "CPUs"):
        units += [f"{word} {slot[key]}"] if key in slot else []
    return f"on {slot['host']}: {', '.join(units) or 'a slot under its load_limit'}"


def _exclusive_holds(saved: Writes) -> dict[str, bool]:
    """Each in words, and whether it has an owner that will claim it."""
    stored, holds = read_store(saved, lambda damage: None), {}
    jobs = (job for job in stored["job"].values() if job["is_detached"])
    detached = {(job["facts"]["user"], job["key"]): job["facts"]["id"] for job in jobs}
    for hold in stored["hold"].values():
        user, job = hold["caller"][0], detached.get((hold["caller"][0], hold["key"]))
        if hold["exclusive"]:
            what = f"job {job}" if job else f"hold {hold['key']}"
            slots = "; ".join(dict.fromkeys(map(_slot_in_words, hold["slots"])))
            is_owned = "session" in hold["options"] and not (job or hold.get("disowned"))
            holds[f"{user}'s {what} {slots}"] = is_owned
    return holds


async def _restore(
    settings: Settings, backup: str, archive: zipfile.ZipFile, may_replace: bool
) -> tuple[Path | None, list[str]]:
    """Return the folder that has what was replaced, and the holds that only its store knows of."""
    state = Path(settings.state_dir)
    check_may_replace = partial(_check_may_replace, state, is_asked=may_replace)
    _unpack(archive, state / UNPACKED)
    try:
        records = await _prepare(state / UNPACKED)
    except (sqlite3.Error, ValueError) as error:
        raise _not_usable(backup, error) from None
    restored = _exclusive_holds({key: unpack(value or b"") for key, value in records.items()})
    if settings.etcd:
        kept = await _into_etcd(settings.etcd, state, records, check_may_replace)
    else:
        check_may_replace([])
        kept = _put_in_place(state, FILES)
    replaced = _exclusive_holds(_read_replaced(kept, state / UNPACKED) if kept else {})
    return kept, [line for line, is_owned in replaced.items() if not (is_owned or line in restored)]


def restore(settings: Settings, backup: str, *, may_replace: bool) -> None:
    state = Path(settings.state_dir)
    with _opened(backup) as archive, locked(state, fcntl.LOCK_EX) as is_free:
        if not is_free:
            raise _in_use(state)
        try:
            _check_unused(state / STORE)
            kept, unknown = trio.run(_restore, settings, backup, archive, may_replace)
        except Exception as caught:
            error = first_in(caught)
            if isinstance(error, EtcdError | Deposed):
                raise UnavailableError(f"cannot restore into etcd: {error}") from None
            if isinstance(error, OSError | sqlite3.Error):
                cause = reason_of(error)
                raise Error(f"cannot restore into {state}: {cause}") from None
            raise error from None
        finally:
            shutil.rmtree(state / UNPACKED, ignore_errors=True)
    print(f"restored {backup} into {state}{' and etcd' if settings.etcd else ''}")
    if kept:
        print(f"what it replaced is in {kept}")
    if unknown:
        print("the backup lacks these, so what they hold may be granted again; end any that run:")
    for line in unknown:
        print("  " + printable(line))
