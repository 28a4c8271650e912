"""The owner's client.yaml, on this machine and on the hosts."""

from __future__ import annotations

from itertools import count
from typing import Any

from schedload._config import keys, schema
from schedload._config.ready_file import FARMS_KEYS, ready_file
from schedload._jobs.wrapper.setup_host import read_file, write_files
from schedload._model.addresses import names_a_file
from schedload._setup.credentials import yaml_file
from schedload._setup.over_ssh.hosts import Machine

_FILE = schema.section(keys.CLIENT_KEYS)


class ClientFile:
    """`certificate` is the farm's, and tells whether the file is for it."""

    def __init__(self, machine: Machine, certificate: str, name: str = "client.yaml") -> None:
        self._machine, self.path = machine, f"{machine.config}/{name}"
        self._data = machine.call(read_file, self.path)
        try:
            self.values = schema.parse(self.path, self._data or b"", _FILE)
        except schema.ConfigError:
            self.values = {}
        self.is_ours = self.values.get("tls_ca") == certificate

    def _own_settings(self) -> dict[str, Any]:
        farms = *FARMS_KEYS, "token", "token_file"
        return {key: value for key, value in self.values.items() if key not in farms}

    def _write(self, values: dict[str, Any]) -> None:
        if values != self.values:
            self._machine.call(write_files, {self.path: ready_file(values, values["token"])})
            self.values, self.is_ours = values, True

    def join(self, farm: dict[str, Any]) -> str | None:
        """Keep the user's own settings. Return where another farm's file is kept, if one was."""
        copy = None
        if self._data and not self.is_ours:
            copies = (f"{self.path}.{number}.bak" for number in count(1))
            copy = next(one for one in copies if self._machine.call(read_file, one) is None)
            self._machine.call(write_files, {copy: self._data})
            if "dhost" in self.values:  # It is a machine of that other farm.
                self.values.pop("via", None)
        elif "web_url" in self.values:
            farm = farm | {"web_url": self.values["web_url"]}
        self._write(farm | self._own_settings())
        return copy

    def change(self, **settings: str | None) -> None:
        """None removes a setting."""
        changed = self.values | settings
        self._write({key: value for key, value in changed.items() if value is not None})

    def leave(self) -> None:
        """Only the user's own settings stay."""
        if self.is_ours:
            own = self._own_settings()
            data = yaml_file("Your own settings.", own) if own else None
            self._machine.call(write_files, {self.path: data})


def own_certificate(machine: Machine) -> str:
    """That of the farm which `slsetup ssh` has set up from this machine, if any."""
    authority: str = ClientFile(machine, "", "admin.yaml").values.get("tls_ca", "")
    return "" if names_a_file(authority) else authority
