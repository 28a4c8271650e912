"""The tokens file: who may connect, and as what. It holds hashes, never tokens."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import Any, NamedTuple

from schedload._model.errors import AuthError, UsageError
from schedload._model.keywords import Choice
from schedload._model.stored import Complain, OrNone, checker, read_json_file
from schedload._system.files import replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROLES = ("reporter", "user", "admin")
_ENTRY = {
    "name": str,
    "role": Choice(ROLES),
    "sha256": str,
    "created": str,
    "host": OrNone(str),
    "shared": bool,
}


class Token(NamedTuple):
    name: str
    role: str
    sha256: str
    created: str = ""
    # The only host name that a reporter may report as.
    host: str | None = None
    # Whether its holder may state any user name.
    shared: bool = False
    # The JSON of an entry that is damaged. It admits nobody, and is written back as it was.
    damaged_entry: str | None = None

    @property
    def is_personal(self) -> bool:
        return self.role != "reporter" and not self.shared


def _digest(secret: str) -> str:
    # A token is 256 random bits, so a fast hash with no salt is enough.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def mint(
    name: str, role: str, *, host: str | None = None, shared: bool = False
) -> tuple[str, Token]:
    secret = "slt_" + secrets.token_urlsafe(32)
    return secret, Token(name, role, _digest(secret), time.strftime("%Y-%m-%d"), host, shared)


def _entry(token: Token) -> Any:
    if token.damaged_entry:
        return json.loads(token.damaged_entry)
    return {
        "name": token.name,
        "role": token.role,
        "sha256": token.sha256,
        "created": token.created,
        "host": token.host,
        "shared": token.shared,
    }


def _read_entry(entry: Any, number: int, path: str, complain: Complain) -> Token:
    """Any fault makes a token unusable. An unknown key might be meant to restrict it."""
    faults: list[str] = []
    try:
        checker(_ENTRY)(entry, faults)
    except UsageError as error:
        faults.append(str(error))
    if faults:
        name = entry.get("name") if isinstance(entry, dict) else None
        name = name if isinstance(name, str) else f"entry-{number}"
        complain(f"the token {name} in {path} is not accepted: {'; '.join(faults)}")
        return Token(name=name, role="damaged", sha256="", damaged_entry=json.dumps(entry))
    return Token(
        name=entry["name"],
        role=entry["role"],
        sha256=entry["sha256"],
        created=entry["created"],
        host=entry["host"],
        shared=entry["shared"],
    )


def read_tokens(path: str, complain: Complain = log.warning) -> list[Token]:
    shape = {"tokens": [object]}
    try:
        contents = read_json_file(Path(path).read_bytes(), FORMAT_VERSION, shape, path, complain)
    except OSError as error:
        raise UsageError(f"cannot read tokens_file {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"tokens_file {path} is damaged: {error}") from None
    entries = enumerate(contents["tokens"], 1)
    return [_read_entry(entry, number, path, complain) for number, entry in entries]


def write_tokens(path: str, tokens: list[Token]) -> None:
    """Replace the file, keeping its owner so that the chooser can still read it."""
    contents = {"version": FORMAT_VERSION, "tokens": [_entry(token) for token in tokens]}
    target = Path(path).resolve()
    old = target.stat() if target.exists() else None
    replace_file(
        target,
        (json.dumps(contents, indent=2) + "\n").encode(),
        mode=old.st_mode & 0o777 if old else 0o600,
        owner=(old.st_uid, old.st_gid) if old else None,
    )


def _stamp_of(path: str) -> object:
    """A value that changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size


class Tokens:
    """The tokens in force, which follow the file."""

    def __init__(self, source: str | list[Token], complain: Complain = log.warning) -> None:
        """`source` is the file's path, or tokens that never change."""
        self._path = source if isinstance(source, str) else None
        self._complain = complain
        self._stamp = self._path and _stamp_of(self._path)
        self._use(read_tokens(source, complain) if isinstance(source, str) else source)

    def _use(self, tokens: list[Token]) -> None:
        self._by_digest = {token.sha256: token for token in tokens if not token.damaged_entry}
        # The name of a damaged entry counts too, so that no shared token can be used for it.
        self._personal_names = {token.name for token in tokens if token.is_personal}

    def refresh(self) -> bool:
        """Read the file again if it has changed, and say whether any token was withdrawn."""
        if self._path is None or (stamp := _stamp_of(self._path)) == self._stamp:
            return False
        self._stamp, before = stamp, set(self._by_digest.values())
        try:
            self._use(read_tokens(self._path, self._complain))
        except UsageError as error:
            self._complain(f"the old tokens stay in force: {error}")
        now = set(self._by_digest.values())
        for verb, changed in (("revoked", before - now), ("added", now - before)):
            for token in changed:
                log.info("token %s (%s) was %s", token.name, token.role, verb)
        return not before <= now

    def is_valid(self, token: Token | None) -> bool:
        return token is not None and self._by_digest.get(token.sha256) == token

    def check(self, secret: object) -> Token:
        if not isinstance(secret, str) or not secret:
            raise AuthError(
                "this chooser needs a token; set `token` in the configuration file",
                cause="token_missing",
            )
        token = self._by_digest.get(_digest(secret))
        if token is None:
            raise AuthError(
                "the token is unknown or revoked; ask an administrator for another",
                cause="token_unknown",
            )
        return token

    def user_of(self, token: Token, stated: str) -> str:
        if not token.shared:
            return token.name
        if stated in self._personal_names:
            raise AuthError(
                f"{stated} has a personal token, so the shared one is not accepted; get your own"
                " client.yaml from an administrator and save it in ~/.config/schedload/,"
                " or put the token in SCHEDLOAD_TOKEN",
                cause="token_personal",
                user=stated,
            )
        return stated
