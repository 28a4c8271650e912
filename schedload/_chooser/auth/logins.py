"""Logins: tokens that the chooser keeps in its store, and that expire.

A `login` is what `rschedule login HOST` saves. A `link` is exchanged, once, for a `browser`. Each
comes from a token of tokens.json, and ends when that, or a login between the two, is revoked.
"""

from __future__ import annotations

import hmac

from schedload._chooser.auth.tokens import Token, Tokens
from schedload._core.credentials import Record
from schedload._core.state import FarmState
from schedload._model.errors import AuthError, RefusedError
from schedload._model.tokens import digest_of, kind_of, login_name
from schedload._model.units import DAY, HOUR

# A process that connected before its login expired may reconnect, until it is away for this long.
_RESUME_SECONDS = 7 * DAY
_NOTE_USE_SECONDS = HOUR
_MOST_PER_USER = 200

_AGAIN = {
    "login": "run `rschedule login HOST` again",
    "link": "`rschedule login --web` prints another",
    "browser": "`rschedule login --web` prints a link that signs you in again",
}


def _refusal(kind: str, why: str, cause: str) -> AuthError:
    what = "this link" if kind == "link" else "your login"
    return AuthError(f"{what} {why}; {_AGAIN[kind]}", cause=cause)


def unknown(kind: str) -> AuthError:
    used = "has been used, or " if kind == "link" else ""
    return _refusal(kind, f"{used}is altered, long expired or from another farm", "login_unknown")


def expired(login: Record) -> AuthError:
    return _refusal(login["kind"], "has expired", "login_expired")


def find(farm: FarmState, secret: object) -> tuple[str, Record | None]:
    """The secret's hash and its login; no login if it is not meant to be one."""
    if not isinstance(secret, str) or not (kind := kind_of(secret)):
        return "", None
    if login := farm.credentials.logins.get(digest := digest_of(secret)):
        return digest, login
    raise unknown(kind)


def token_behind(tokens: Tokens, digest: str, login: Record) -> Token:
    """The token that a login came from, with the names of the logins since."""
    first, *between = login["parents"]
    token = tokens.find(first)
    token = token and token._replace(logins=tuple(map(login_name, [*between, digest])))
    if not (token and tokens.is_valid(token)):
        raise _refusal(login["kind"], "has been revoked", "login_revoked")
    return tokens.used_by(token, login["user"])


def is_revoked(tokens: Tokens, digest: str, login: Record) -> bool:
    try:
        token_behind(tokens, digest, login)
    except AuthError:
        return True
    return False


def usable_until(login: Record) -> float:
    if "resume" not in login:
        return float(login["expires"])
    return float(max(login["expires"], login.get("used", 0)) + _RESUME_SECONDS)


def check_unexpired(farm: FarmState, login: Record, resume: object, now: float) -> None:
    """Only a welcome has `resume`, so a saved login is not enough once it has expired."""
    is_resumed = isinstance(resume, bytes) and hmac.compare_digest(resume, login.get("resume", b""))
    # One that is dated later than now was made by a wrong clock, and would last too long.
    begins, ends = login["created"] - HOUR, usable_until(login) if is_resumed else login["expires"]
    if not begins <= farm.wall(now) < ends:
        raise expired(login)


def note_use(farm: FarmState, digest: str, login: Record, now: float) -> None:
    if farm.wall(now) > max(login["expires"], login.get("used", 0)) + _NOTE_USE_SECONDS:
        farm.credentials.set_login(digest, login | {"used": farm.wall(now)})


def add(farm: FarmState, tokens: Tokens, digest: str, login: Record, aged: float) -> Record:
    """Keep a new login, and drop those that ended before `aged`. A repeat gets the first."""
    credentials, user = farm.credentials, login["user"]
    if (known := credentials.logins.get(digest)) is not None:
        if known["user"] != user:
            raise RefusedError("that login is another user's")
        return known
    for its_digest, one in list(credentials.logins.items()):
        if usable_until(one) <= aged:
            credentials.set_login(its_digest, None)
    own = (pair for pair in credentials.logins.items() if pair[1]["user"] == user)
    if sum(not is_revoked(tokens, *pair) for pair in own) >= _MOST_PER_USER:
        raise RefusedError(
            f"{user} has {_MOST_PER_USER} logins, which is the limit; an administrator can"
            f" end them with `slcreds revoke {user}`",
            cause="login_limit",
        )
    credentials.set_login(digest, login)
    return login
