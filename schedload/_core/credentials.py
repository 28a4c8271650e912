"""The credentials that a chooser gives out or learns: reporters' secrets, and people's logins.

Only hashes and public keys are kept. `_chooser/auth` decides what they admit.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from schedload._core.effects import Effects

# A record of the store. `store_format.py` has the shapes.
Record = dict[str, Any]


class Credentials:
    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        # By the key of the host, or the name of the login machine.
        self.reporters: dict[str, Record] = {}
        # The names of the reporters that can vouch on each machine.
        self.on_machine: dict[str, dict[str, None]] = {}
        # By the hash of the secret.
        self.logins: dict[str, Record] = {}

    def restore(self, stored: Mapping[str, dict[str, Record]]) -> None:
        self.reporters, self.on_machine, self.logins = {}, {}, dict(stored["login"])
        for name, record in stored["reporter"].items():
            self._add_reporter(name, record)

    def _add_reporter(self, name: str, record: Record) -> None:
        self.reporters[name] = record
        if voucher := record.get("voucher"):
            self.on_machine.setdefault(voucher["machine"], {})[name] = None

    def set_reporter(self, name: str, record: Record | None) -> None:
        """None forgets it."""
        if record == (old := self.reporters.get(name)):
            return
        if old and (voucher := old.get("voucher")):
            del self.on_machine[voucher["machine"]][name]
            if not self.on_machine[voucher["machine"]]:
                del self.on_machine[voucher["machine"]]
        if record:
            self._add_reporter(name, record)
        else:
            del self.reporters[name]
        self._effects.changes["reporter/" + name] = record

    def set_login(self, digest: str, record: Record | None) -> None:
        """None deletes it."""
        if record:
            self.logins[digest] = record
        else:
            del self.logins[digest]
        self._effects.changes["login/" + digest] = record
        self._effects.durable = True
