"""Running programs as Unix accounts that every Linux has. Only root can."""

import os
import pwd
from contextlib import contextmanager

import pytest

OWNER, OTHER = "daemon", "bin"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another account")


def as_account(name):
    """The words that run a command as this account, or none for our own.

    It keeps the right to read any file, since Python may be installed in root's home.
    """
    if name is None:
        return []
    account, rights = pwd.getpwnam(name), "+dac_read_search"
    ids = [f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
    return ["setpriv", *ids, f"--inh-caps={rights}", f"--ambient-caps={rights}"]


@contextmanager
def acting_as(name):
    """A socket that is made or connected in the block is this account's. Import nothing there."""
    own = os.geteuid()
    os.seteuid(pwd.getpwnam(name).pw_uid if name else own)
    try:
        yield
    finally:
        os.seteuid(own)
