"""The tokens file: who may connect, and as what. It holds hashes, never tokens."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from schedload._model.errors import AuthError, UsageError
from schedload._system.files import replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROLES = ("reporter", "user", "admin")


class Token(NamedTuple):
    name: str
    role: str
    sha256: str
    created: str = ""
    # The only host name that a reporter may report as.
    host: str | None = None
    # Whether whoever has it is believed about their user name.
    shared: bool = False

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


def read_tokens(path: str) -> list[Token]:
    try:
        contents = json.loads(Path(path).read_bytes())
        if contents["version"] != FORMAT_VERSION:
            raise ValueError(f"its format is {contents['version']}, not {FORMAT_VERSION}")
        tokens = [Token(**entry) for entry in contents["tokens"]]
        for token in tokens:
            texts = (token.name, token.sha256, token.host or "")
            if token.role not in ROLES or not all(isinstance(text, str) for text in texts):
                raise ValueError(f"the entry for {token.name} is not valid")
    except OSError as error:
        raise UsageError(f"cannot read tokens_file {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"tokens_file {path} is damaged: {error}") from None
    return tokens


def write_tokens(path: str, tokens: list[Token]) -> None:
    """Replace the file, keeping its owner so that the chooser can still read it."""
    contents = {"version": FORMAT_VERSION, "tokens": [token._asdict() for token in tokens]}
    target = Path(path).resolve()
    old = target.stat() if target.exists() else None
    replace_file(
        target,
        (json.dumps(contents, indent=2) + "\n").encode(),
        mode=old.st_mode & 0o777 if old else 0o600,
        owner=(old.st_uid, old.st_gid) if old else None,
    )


class Tokens:
    """The tokens in force, which follow the file."""

    def __init__(self, tokens: list[Token], path: str | None = None) -> None:
        self._path = path
        self._stamp: object = None
        self._use(tokens)

    def _use(self, tokens: list[Token]) -> None:
        self._by_digest = {token.sha256: token for token in tokens}
        self._personal_names = {token.name for token in tokens if token.is_personal}

    def refresh(self) -> bool:
        """Read the file again if it has changed, and say whether any token was withdrawn."""
        if self._path is None:
            return False
        try:
            status = os.stat(self._path)
            stamp: object = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)
        except OSError as error:
            stamp = error.errno
        if stamp == self._stamp:
            return False
        self._stamp, before = stamp, set(self._by_digest.values())
        try:
            self._use(read_tokens(self._path))
        except UsageError as error:
            log.error("the old tokens stay in force: %s", error)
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
