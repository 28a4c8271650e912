"""The tokens file: who may connect, and as what. It holds hashes, never tokens."""

from __future__ import annotations

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from schedload._model.errors import AuthError, UsageError
from schedload._model.keywords import Choice
from schedload._model.stored import Complain, IfPresent, OrNone, checker, read_json_file
from schedload._model.tokens import digest_of, new_secret
from schedload._system.files import replace_file

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ROLES = ("reporter", "voucher", "user", "admin")
_ENTRY = {
    "name": str,
    "role": Choice(ROLES),
    "sha256": str,
    "created": str,
    "host": OrNone(str),
    "shared": bool,
}
# By a token's role: the roles that its hello may have, and what to say to any other.
_HELLO_ROLES = {
    "reporter": (("reporter", "voucher"), "a reporter's token may only report"),
    "voucher": (("voucher",), "this token may only vouch; its reporter needs vouch_only: true"),
    "user": (("client",), "a user's token may not report; use a reporter's"),
    "admin": (("client", "reporter", "voucher"), ""),
}


class Token(NamedTuple):
    name: str
    role: str
    sha256: str
    created: str = ""
    # The only host name that a reporter may report as.
    host: str | None = None
    # Whether it is for everyone, so that it does not say who its holder is.
    shared: bool = False
    # The JSON of an entry that is damaged. It admits nobody, and is written back as it was.
    damaged_entry: str | None = None
    # The date. A revoked token admits nobody, and is kept so that its name stays closed.
    revoked: str | None = None
    # In a connection's copy only: whom a shared token is used for, and by which logins.
    user: str | None = None
    logins: tuple[str, ...] = ()

    @property
    def is_personal(self) -> bool:
        return self.role not in ("reporter", "voucher") and not self.shared

    def as_revoked(self) -> Token:
        """What is kept of a damaged entry is its name."""
        role = "user" if self.damaged_entry else self.role
        return self._replace(role=role, damaged_entry=None, revoked=today())


def today() -> str:
    return time.strftime("%Y-%m-%d")


def mint(
    name: str, role: str, *, host: str | None = None, shared: bool = False
) -> tuple[str, Token]:
    secret = new_secret()
    return secret, Token(name, role, digest_of(secret), today(), host, shared)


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
    } | ({"revoked": token.revoked} if token.revoked else {})


def _read_entry(entry: Any, number: int, path: str, complain: Complain) -> Token:
    """Any fault makes a token unusable. An unknown key might be meant to restrict it."""
    faults: list[str] = []
    try:
        checker(_ENTRY | {"revoked": IfPresent(str)})(entry, faults)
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
        revoked=entry.get("revoked"),
    )


def read_tokens(path: str, complain: Complain = log.warning) -> list[Token]:
    shape = {"tokens": [object], "revoked": IfPresent([object])}
    try:
        contents = read_json_file(Path(path).read_bytes(), FORMAT_VERSION, shape, path, complain)
    except OSError as error:
        raise UsageError(f"cannot read tokens_file {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"tokens_file {path} is damaged: {error}") from None
    entries = enumerate([*contents["tokens"], *contents.get("revoked", ())], 1)
    tokens = [_read_entry(entry, number, path, complain) for number, entry in entries]
    live = len(contents["tokens"])
    return tokens[:live] + [one._replace(revoked=one.revoked or today()) for one in tokens[live:]]


def tokens_text(tokens: list[Token]) -> bytes:
    contents = {
        "version": FORMAT_VERSION,
        "tokens": [_entry(token) for token in tokens if not token.revoked],
    }
    if revoked := [_entry(token) for token in tokens if token.revoked]:
        contents["revoked"] = revoked
    return (json.dumps(contents, indent=2) + "\n").encode()


def write_tokens(path: str, tokens: list[Token]) -> None:
    """Replace the file, keeping its owner so that the chooser can still read it."""
    target = Path(path).resolve()
    old = target.stat() if target.exists() else None
    replace_file(
        target,
        tokens_text(tokens),
        mode=old.st_mode & 0o777 if old else 0o600,
        owner=(old.st_uid, old.st_gid) if old else None,
    )


@contextmanager
def editing(path: str) -> Iterator[list[Token]]:
    """Change the list in place. It is written if the block does not raise."""
    folder = os.open(Path(path).resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # Without it, one of two simultaneous edits is lost.
        tokens = read_tokens(path) if os.path.exists(path) else []
        yield tokens
        write_tokens(path, tokens)
    finally:
        os.close(folder)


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
        live = [token for token in tokens if not token.revoked]
        self._by_digest = {token.sha256: token for token in live if not token.damaged_entry}
        # A damaged or revoked entry counts too, so that no shared token can be used for its name.
        self._personal_names = {token.name for token in tokens if token.is_personal}
        self._revoked_names = self._personal_names - {token.name for token in live}

    def refresh(self) -> bool:
        """Read the file again if it has changed, and say whether it had."""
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
        return True

    def find(self, digest: str | None) -> Token | None:
        return self._by_digest.get(digest or "")

    def is_valid(self, token: Token | None) -> bool:
        """Whether a connection that was admitted with it may stay."""
        if token is None or self.find(token.sha256) != token._replace(user=None, logins=()):
            return False
        return self._revoked_names.isdisjoint((token.user, *token.logins))

    def check(self, secret: object, role: str) -> Token:
        """The token of a hello that has this role."""
        if not isinstance(secret, str) or not secret:
            raise AuthError(
                "this chooser needs a token; set `token` in the configuration file",
                cause="token_missing",
            )
        if (token := self.find(digest_of(secret))) is None:
            raise AuthError(
                "the token is unknown or revoked; ask an administrator for another",
                cause="token_unknown",
            )
        roles, problem = _HELLO_ROLES[token.role]
        if role not in roles:
            raise AuthError(problem, cause="token_role", role=token.role)
        return token

    def used_by(self, token: Token, user: str) -> Token:
        """A connection's copy. No shared token stands for a name that has or had its own."""
        if not token.shared:
            return token
        if user in self._revoked_names:
            raise AuthError(
                f"the personal token of {user} was revoked, and no other stands for that name;"
                " ask an administrator for a new one",
                cause="token_personal",
                user=user,
            )
        if user in self._personal_names:
            raise AuthError(
                f"{user} has a personal token, so the shared one is not accepted; get your own"
                " client.yaml from an administrator and save it in ~/.config/schedload/,"
                " or put the token in SCHEDLOAD_TOKEN",
                cause="token_personal",
                user=user,
            )
        return token._replace(user=user)
