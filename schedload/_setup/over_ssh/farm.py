"""A farm as its owner's machine deals with it: its record, its credentials and its chooser."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import yaml

from schedload._chooser.auth.certificates import make_certificate
from schedload._chooser.auth.tokens import mint
from schedload._client.api import ChooserApi
from schedload._config.settings import Connection
from schedload._jobs.wrapper.setup_host import free_port, read_file, try_chooser, write_files
from schedload._model.addresses import DEFAULT_PORT, format_address, is_loopback
from schedload._model.errors import RefusedError, UnavailableError, UsageError
from schedload._model.fields import parse_address
from schedload._setup.credentials import new_farm
from schedload._setup.over_ssh.client_file import ClientFile
from schedload._setup.over_ssh.hosts import Host, Machine
from schedload._setup.over_ssh.record import Record, read_record, record_text
from schedload._system.ssh.own_farm import RECORD_NAME, record_path
from schedload._version import __version__
from schedload._web.settings import DEFAULT_ADDRESS
from schedload._wire import PROTOCOL_VERSION, encode

LOOPBACK = "127.0.0.1"
WEB_PORT = DEFAULT_ADDRESS[1]
# The chooser's machine keeps each in a file NAME.token. `client` is the shared one.
_TOKENS = ("reporter", "client", "admin", "owner")


def this_machine() -> Machine:
    return Machine(os.path.dirname(record_path()))


def local_record() -> Record | None:
    path = Path(record_path())
    return read_record(path.read_bytes(), str(path)) if path.exists() else None


def is_for_others(name: str) -> bool:
    """Whether another machine could reach a host by this name or address."""
    with suppress(ValueError):
        if ip_address(name).is_link_local:
            return False
    with suppress(UsageError):
        return not is_loopback(parse_address(name, "an address"))
    return False


def has_credentials(host: Host) -> bool:
    return all(
        host.call(read_file, name) for name in ("ca.crt", *(f"{one}.token" for one in _TOKENS))
    )


def found_farm(host: Host, address: str, port: int | None) -> Record:
    """Put new credentials on the chooser's machine, and return the record of an empty farm."""
    free = host.call(free_port, port or DEFAULT_PORT, [] if port else [WEB_PORT])
    if port and free != port:
        raise RefusedError(f"its port {port} is in use; name another, or leave out --port")
    # A laptop may reach the last through a tunnel.
    names = [*filter(is_for_others, [address, host.name, *host.facts["addresses"]]), LOOPBACK]
    certificate, key = make_certificate(names := list(dict.fromkeys(names)))
    secret, owner = mint(host.facts["user"], "user")
    made = new_farm([("localhost", free)], certificate, key, certificate, owner)
    tokens = {name: yaml.safe_load(made[f"{name}.yaml"][0])["token"] for name in _TOKENS[:-1]}
    files: dict[str, bytes | None] = {
        f"{name}.token": token.encode() for name, token in (tokens | {"owner": secret}).items()
    }
    # slcreds and rweb read the client.yaml.
    for name in ("chooser.crt", "chooser.key", "tokens.json", "ca.crt", "client.yaml"):
        files[name] = made[name][0]
    if host.call(read_file, "chooser.yaml") is None:
        files["chooser.yaml"] = made["chooser.yaml"][0] + b"state_dir: data\n"
    host.call(write_files, files)
    return Record(
        software=__version__, chooser=host.name, names=names, port=free, web_port=None, hosts={}
    )


class Farm:
    """Any thread may use it. Hold `lock` to change `record`."""

    # With the administrator's token, once `connect` has reached the chooser.
    api: ChooserApi | None = None

    def __init__(self, chooser: Host, record: Record) -> None:
        self.chooser, self.record, self.lock = chooser, record, threading.RLock()
        self.certificate = self._read("ca.crt")
        self.tokens = {name: self._read(f"{name}.token").strip() for name in _TOKENS}

    def _read(self, name: str) -> str:
        if not (data := self.chooser.call(read_file, name)):
            raise RefusedError(
                f"{self.chooser.facts['folder']}/{name} is missing; put it back, or remove"
                f" {RECORD_NAME} beside it to have new credentials made"
            )
        return data.decode(errors="replace")

    def save(self) -> None:
        with self.lock:
            self.chooser.call(write_files, {RECORD_NAME: record_text(self.record)})
            write_files({record_path(): record_text(self.record)})

    def name_from(self, machine: Machine) -> str:
        """The chooser's name for that machine. Raises UnavailableError.

        The one in its client.yaml is tried first, since another machine of that home may need it.
        """
        port, in_use = (
            self.record["port"],
            ClientFile(machine, self.certificate).values.get("dhost", ()),
        )
        names = sorted(
            self.record["names"], key=lambda one: format_address((one, port)) not in in_use
        )
        hello = {"op": "hello", "version": PROTOCOL_VERSION, "role": "client"}
        greeting = encode(hello | {"token": self.tokens["client"]})
        name, problems = machine.call(try_chooser, names, port, self.certificate, greeting)
        if not name:
            raise UnavailableError(f"it cannot reach the chooser's port {port} ({problems})")
        return name

    def settings(self, token: str, *names: str) -> dict[str, Any]:
        """The keys of a client.yaml."""
        dhost = [format_address((name, self.record["port"])) for name in names]
        values = {"token": self.tokens[token], "dhost": dhost, "tls_ca": self.certificate}
        if port := self.record["web_port"]:
            values["web_url"] = f"http://{LOOPBACK}:{port}"
        return values

    def connect(self) -> str:
        """Return the chooser's name for this machine. Raises UnavailableError."""
        name = self.name_from(this_machine())
        address = name, self.record["port"]
        self.api = ChooserApi(Connection([address], self.tokens["admin"], self.certificate))
        return name

    def close(self) -> None:
        if self.api:
            self.api.choosers.close()
