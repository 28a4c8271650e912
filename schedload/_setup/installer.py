"""The steps that bring the files below a root up to date. Planning them changes nothing."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

from schedload._chooser.auth.tokens import Token, editing, read_tokens
from schedload._config.settings import SYSTEM_CONFIG_DIR
from schedload._model.errors import RefusedError, UsageError
from schedload._model.stored import IfPresent, MapOf, read_json_file
from schedload._setup import token_merge
from schedload._setup.roles import UNIT_DIR, File
from schedload._system.files import PRIVATE, PUBLIC, ids_of, replace_file, unused_bak_path
from schedload._system.program import complain

# The hashes of what slsetup last wrote. They tell an edited file from one that is only old.
RECORD = Path(SYSTEM_CONFIG_DIR, ".slsetup.json")
RECORD_VERSION = 1
# Under this key, the record has the marks of the farm's tokens.
_TOKENS = "tokens"


class Step(NamedTuple):
    text: str
    action: Callable[[], object] | None = None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read_record(path: Path) -> dict[str, str]:
    """A file whose hash is damaged counts as edited, so it is not replaced."""
    shape, warn = {"sha256": MapOf(IfPresent(str))}, partial(complain, "slsetup")
    try:
        contents = read_json_file(path.read_bytes(), RECORD_VERSION, shape, str(path), warn)
    except FileNotFoundError:
        return {}
    except UsageError as error:
        raise UsageError(f"{path} is damaged: {error}; remove it, and run this again") from None
    return dict(contents["sha256"])


def _make_parents(path: Path) -> None:
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)  # Whatever the umask, every user must reach client.yaml.


class Installer:
    """With a `root`, owners are left alone, since its users are not this machine's."""

    def __init__(self, root: str | None, *, replaces_edits: bool) -> None:
        self._root = Path(root or "/").resolve()
        self._sets_owners = root is None
        self._replaces_edits = replaces_edits
        self._record = _read_record(self.below_root(RECORD))
        self._new_record = dict(self._record)
        self._written: list[Path] = []
        self.steps: list[Step] = []
        self.needs_restart = False

    def below_root(self, path: Path) -> Path:
        target = self._root / path.relative_to("/")
        if not target.resolve().is_relative_to(self._root):
            raise RefusedError(f"{target} leads out of {self._root}, by a symbolic link")
        return target

    def _plan(self, target: Path, text: str, action: Callable[[], object]) -> None:
        self._written.append(target)
        self.steps.append(Step(text, action))

    def _owner(self, file: File) -> tuple[int, int] | None:
        return ids_of(file.owner) if self._sets_owners and file.owner else None

    def _rights(self, file: File) -> str:
        owner = f", owner {file.owner}" if self._sets_owners and file.owner else ""
        return f"mode {file.mode:o}{owner}"

    def _has_its_rights(self, file: File, status: os.stat_result) -> bool:
        mode = stat.S_IMODE(status.st_mode)
        if file.mode != PRIVATE:
            # A site may keep the shared token to one group.
            return mode in (file.mode, file.mode & ~0o007)
        is_owned = not self._sets_owners or status.st_uid == (self._owner(file) or (None,))[0]
        return mode == PRIVATE and is_owned

    def _set_rights(self, file: File, target: Path) -> None:
        target.chmod(file.mode)
        if owner := self._owner(file):
            os.chown(target, *owner)

    def _write(self, file: File, target: Path) -> None:
        _make_parents(target)
        replace_file(target, file.data, mode=file.mode, owner=self._owner(file))

    def _replace(self, file: File, target: Path, copy: Path) -> None:
        old = target.stat()
        replace_file(copy, target.read_bytes(), mode=PRIVATE)
        replace_file(target, file.data, mode=old.st_mode & 0o777, owner=(old.st_uid, old.st_gid))

    def add(self, file: File) -> None:
        target, wanted = self.below_root(file.path), _digest(file.data)
        if not target.exists():
            text = f"install {target}, {self._rights(file)}"
            self._plan(target, text, partial(self._write, file, target))
        elif not self._update(file, target, wanted):
            return
        self._new_record[str(file.path)] = wanted
        if file.tokens is not None:
            self._new_record[_TOKENS] = " ".join(map(token_merge.mark_of, file.tokens))
        self.needs_restart |= file.restarts

    def _update(self, file: File, target: Path, wanted: str) -> bool:
        """Plan for a file that is there already, and say whether it is to follow the farm's."""
        if not target.is_file():
            is_masked = target.resolve() == Path(os.devnull)
            hint = "; `systemctl unmask` undoes a mask" if is_masked else ""
            raise RefusedError(f"{target} is not a file{hint}")
        # The file that a link leads to belongs to the site, so its rights are left alone.
        if not target.is_symlink() and not self._has_its_rights(file, target.stat()):
            text = f"give {target} {self._rights(file)}"
            self._plan(target, text, partial(self._set_rights, file, target))
        found, recorded = _digest(target.read_bytes()), self._record.get(str(file.path))
        if file.tokens is not None:
            self._merge_tokens(file.tokens, target, recorded, is_edited=found != recorded)
            return True
        if found == wanted:
            self._new_record[str(file.path)] = wanted
            return False
        was = "" if found == recorded else ", which was changed here"
        if was and not self._replaces_edits:
            lost = "" if wanted == recorded else ", so the new one is NOT installed"
            self.steps.append(Step(f"keep {target}{was}{lost}; --replace overwrites it"))
            return False
        copy = unused_bak_path(target)
        text = f"replace {target}{was}, keeping a copy as {copy}"
        self._plan(target, text, partial(self._replace, file, target, copy))
        return True

    def _merge_tokens(
        self, farm: list[Token], target: Path, recorded: str | None, *, is_edited: bool
    ) -> None:
        try:
            installed = read_tokens(str(target))
        except UsageError as error:
            advice = "the farm's does not replace it, since that might bring revoked tokens back"
            raise UsageError(f"{error}; {advice}") from None
        if _TOKENS in self._record:
            known = {*self._record[_TOKENS].split()}
        else:
            known = token_merge.marks_by_digest(recorded, installed, farm)
        prefers_farm = self._replaces_edits or not is_edited
        merge = partial(token_merge.merge, farm=farm, known=known, prefers_farm=prefers_farm)

        def write() -> None:
            with editing(str(target)) as tokens:  # slcreds may have changed them meanwhile.
                tokens[:] = merge(tokens)

        merged = merge(installed)
        if changes := token_merge.changes(installed, merged):
            self._plan(target, f"in {target}, {changes}", write)
        if differences := token_merge.differences(farm, merged):
            self.steps.append(Step(f"keep {target}, which was changed here: {differences}"))

    def note_release(self, daemon: str, shared: list[File]) -> None:
        """Restart the daemon if schedload has been installed anew since the last time.

        Likewise if one of the `shared` files is new, which another role's run may have installed.
        """
        release = (distribution("schedload").read_text("RECORD") or "").encode()
        digest = _digest(b"".join([release, *(file.data for file in shared)]))
        self.needs_restart |= digest != self._record.get(daemon)
        self._new_record[daemon] = digest

    def enable(self, unit: Path) -> None:
        """Do what `systemctl enable` does. That command may be missing where an image is built."""
        link = self.below_root(UNIT_DIR / "multi-user.target.wants") / unit.name

        def make_link() -> None:
            _make_parents(link)
            link.symlink_to(unit)

        if not link.is_symlink():
            self._plan(link, f"enable {unit.name}", make_link)

    def finish(self) -> None:
        if self._new_record != self._record:
            contents = {"version": RECORD_VERSION, "sha256": self._new_record}
            file = File(RECORD, (json.dumps(contents, indent=2) + "\n").encode(), PUBLIC)
            target = self.below_root(RECORD)
            text = f"note in {target} what was installed"
            self._plan(target, text, partial(self._write, file, target))

    def check_rights(self) -> None:
        for target in self._written:
            folder = next(filter(Path.exists, target.parents))
            if not folder.is_dir():
                raise RefusedError(f"cannot write {target}: {folder} is not a directory")
            if not os.access(folder, os.W_OK | os.X_OK):
                why = "is read-only" if os.geteuid() == 0 else "is not yours; run this as root"
                raise RefusedError(f"cannot write {target}: {folder} {why}")
