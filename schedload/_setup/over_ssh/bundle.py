"""This installation of schedload and its dependencies, packed for the hosts."""

from __future__ import annotations

import hashlib
import io
import sysconfig
import threading
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from schedload._version import __version__

Files = dict[str, bytes]

# Hosts with the same value can load this machine's compiled modules.
ABI = str(sysconfig.get_config_var("SOABI"))
# It loads each of those, and so finds a system library that is too old.
CHECK = "import msgpack, psutil, pynvml, sqlite3, ssl, yaml, cryptography.x509"
_PACKAGES = ("schedload", "schedload_agent")
# A shell runs its second line, which to Python is a string. A path in `#!` could have no spaces.
_COMMAND = """#!/bin/sh
'''exec' "${{0%/*}}/python" -I "$0" "$@"
'''
import sys

from {module} import {function}

sys.exit({function}())
"""


def _needs(package: Distribution, extras: Iterable[str]) -> list[Requirement]:
    every = map(Requirement, package.requires or ())
    wanted = [{"extra": extra} for extra in ("", *extras)]
    return [one for one in every if not one.marker or any(map(one.marker.evaluate, wanted))]


def _closure(needs: list[Requirement]) -> list[Distribution]:
    """Raises PackageNotFoundError."""
    seen, found, pending = set(), {}, list(needs)
    while pending:
        need = pending.pop()
        if (key := (canonicalize_name(need.name), *sorted(need.extras))) not in seen:
            seen.add(key)
            found[key[0]] = package = distribution(need.name)
            pending += _needs(package, need.extras)
    return list(found.values())


def _installed_files(packages: list[Distribution]) -> Files:
    """Nothing, if one has no list of its files, as a system's own packages may not."""
    files = {}
    for package in packages:
        if not (package.read_text("RECORD") and package.files):
            return {}
        for path in package.files:
            if path.parts[0] != ".." and path.suffix != ".pyc":
                with suppress(FileNotFoundError):
                    files[path.as_posix()] = path.read_binary()
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.is_file() and path.suffix != ".pyc":
            yield path
        elif path.is_dir():
            yield from _walk(path)


def _own_files(own: Distribution) -> Files:
    """From the packages' folders, since an editable installation lists none of them."""
    files: Files = {}
    for name in _PACKAGES:
        spec = find_spec(name)
        assert spec and spec.origin
        top = Path(spec.origin).parent
        files |= {f"{name}/{one.relative_to(top)}": one.read_bytes() for one in _walk(top)}
    lines = ["Metadata-Version: 2.1", "Name: schedload", f"Version: {__version__}"]
    lines += (f"Requires-Dist: {one}" for one in own.requires or ())
    about = f"schedload-{__version__}.dist-info"
    files[f"{about}/METADATA"] = "\n".join([*lines, ""]).encode()
    files[f"{about}/entry_points.txt"] = (own.read_text("entry_points.txt") or "").encode()
    return files


def _zipped(files: Files) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


class Bundle:
    """It has the extra `web` if that is installed here. Any thread may use it."""

    def __init__(self) -> None:
        own = distribution("schedload")
        needs = _needs(own, ["web"] if find_spec("starlette") and find_spec("hypercorn") else [])
        self.requirements = [f"{one.name}{one.specifier}" for one in needs]
        commands = {
            one.name: _COMMAND.format(module=one.module, function=one.attr).encode()
            for one in own.entry_points
        }
        self.commands = sorted(commands)
        self._parts = {"commands": commands, "schedload": _own_files(own), "dependencies": {}}
        with suppress(PackageNotFoundError):
            self._parts["dependencies"] = _installed_files(_closure(needs))
        self.has_dependencies = bool(self._parts["dependencies"])
        digest = hashlib.sha256()
        for files in self._parts.values():
            for name, data in sorted(files.items()):
                digest.update(f"{name}\0{len(data)}\0".encode() + data)
        self.release = f"{__version__}-{digest.hexdigest()[:12]}"
        self._archives: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def _files_of(self, part: str) -> Files:
        with suppress(PackageNotFoundError):
            return self._parts.get(part) or _installed_files([distribution(part)])
        return {}

    def archives(self, *, with_dependencies: bool) -> dict[str, bytes]:
        """Zip files. Without the dependencies they have our pip, if we have one, to get those."""
        parts = "commands", "schedload", "dependencies" if with_dependencies else "pip"
        with self._lock:
            for part in set(parts) - self._archives.keys():
                self._archives[part] = _zipped(self._files_of(part))
            return {part: self._archives[part] for part in parts}
