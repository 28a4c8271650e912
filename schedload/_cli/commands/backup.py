"""`backup`: saving a chooser's store, history and usage in one file."""

from __future__ import annotations

import json
import os
import tempfile
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO, Any

from schedload._cli.call import Call
from schedload._client.api import ChooserApi
from schedload._client.rpc import Channel, ChooserUnreachable
from schedload._model.addresses import format_address
from schedload._model.backups import FORMAT_VERSION, MANIFEST
from schedload._model.errors import Error, UnavailableError, UsageError, error_from_frame
from schedload._model.units import format_size
from schedload._system.files import names_a_folder, sync_path


def _may_replace(path: Path) -> bool:
    """Whether there is nothing there, an empty file, or an earlier backup."""
    if not (path.is_file() and path.stat().st_size):
        return path.is_file() or not path.exists()
    try:
        with zipfile.ZipFile(path) as earlier:
            return MANIFEST in earlier.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return False


async def _connect(api: ChooserApi) -> Channel:
    """To the primary or the leader. Any other chooser must be the only one in dhost."""
    addresses = api.choosers.connection.addresses
    if len(addresses) == 1:
        return await api.alone(addresses[0]).choosers.connect()
    await api.ask("ping")  # It waits for an election to end.
    channel = await api.choosers.connect()
    if channel.welcome["standby"]:
        channel.close()
        standby = format_address(channel.address)
        raise UnavailableError(
            f"the primary chooser does not answer, and the standby {standby} has a store of its"
            f" own; to back that up instead, give --dhost {standby}"
        )
    return channel


async def _receive(channel: Channel, timeout: float, file: IO[bytes]) -> dict[str, Any]:
    """Write the backup, and return its manifest."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        frame = await channel.ask({"op": "backup"}, timeout)
        while frame["op"] == "part":
            name = frame["name"]
            with archive.open(name, "w", force_zip64=True) as member:
                while frame["op"] == "part" and frame["name"] == name:
                    member.write(frame["data"])
                    frame = await channel.ask(None, timeout)
        if frame["op"] == "error":
            raise error_from_frame(frame)
        manifest = {
            "version": FORMAT_VERSION,
            "time": frame["time"],
            "chooser": format_address(channel.address),
            "software": channel.welcome["software"],
        }
        archive.writestr(MANIFEST, json.dumps(manifest))
    return manifest


async def _save(api: ChooserApi, path: Path) -> dict[str, Any]:
    with ExitStack() as cleanups:
        # This makes a file that only its owner can read.
        descriptor, draft = tempfile.mkstemp(".part", path.name[:100] + ".", path.parent)
        cleanups.callback(Path(draft).unlink, missing_ok=True)
        with open(descriptor, "wb") as file, closing(await _connect(api)) as channel:
            manifest = await _receive(channel, api.choosers.timeout, file)
        sync_path(draft)
        os.replace(draft, path)
    sync_path(path.parent)
    return manifest


async def backup(call: Call) -> None:
    name = call.argument
    if name in ("", "-"):
        raise UsageError("backup needs the name of a file to write")
    path = Path(os.path.realpath(name))
    try:
        if not _may_replace(path):
            raise UsageError(f"{name} exists and is not a backup; remove it, or name another file")
        if names_a_folder(name):
            raise UsageError(f"{name} names a folder; backup needs the name of a file to write")
        manifest = await _save(call.api, path)
    except ChooserUnreachable as failure:
        problem = f"the chooser did not answer ({failure}), so {name} was not written"
        raise UnavailableError(problem) from None
    except OSError as error:
        raise Error(f"cannot write {name}: {error.strerror}") from None
    size = path.stat().st_size
    if not call.print_json({"file": name, "size": size, **manifest}):
        print(f"saved {manifest['chooser']} in {name}, {format_size(size)}")
