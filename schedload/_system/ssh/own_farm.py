"""What logins need to know of a farm that this user has set up with `slsetup ssh`."""

from __future__ import annotations

import os
from contextlib import suppress

RECORD_NAME = "farm.json"


def record_path() -> str:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(config, "schedload", RECORD_NAME)


def destination_of(route: str) -> str:
    """The alias or USER@HOST by which this host was set up, or else `route` itself."""
    # `slsetup ssh` names any damage.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        with open(record_path(), "rb") as file:
            import json

            hosts = json.load(file)["hosts"]
        for name, host in hosts.items():
            if route in (name, host["address"]):
                return str(host["ssh"])
    return route


def is_set_up_here(hostname: str) -> bool:
    return os.path.islink(os.path.expanduser(f"~/.local/share/schedload/hosts/{hostname}/release"))
