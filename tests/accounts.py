"""Running programs as Unix accounts that every Linux has. Only root can."""

import os
import pwd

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
