"""Making a token's secret, and what can be told from one."""

from __future__ import annotations

import hashlib
import secrets

# The kinds of token that expire. Each has a prefix, so that an unknown one gets the right advice.
LOGIN_KINDS = ("login", "link", "browser")


def new_secret(login_kind: str | None = None) -> str:
    return f"slt_{f'{login_kind}_' if login_kind else ''}{secrets.token_urlsafe(32)}"


def kind_of(secret: str) -> str | None:
    return next((kind for kind in LOGIN_KINDS if secret.startswith(f"slt_{kind}_")), None)


def digest_of(secret: str) -> str:
    # A secret is 256 random bits, so a fast hash with no salt is enough.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def login_name(digest: str) -> str:
    """What `slcreds` calls a login."""
    return "login-" + digest[:10]
