"""Where settings come from: a flag beats the environment, which beats the file."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from schedload._model.addresses import (
    DEFAULT_HOST,
    DEFAULT_PORT,
    Address,
    is_loopback,
    parse_choosers,
    parse_port,
)
from schedload._model.errors import UsageError
from schedload._model.text import bare_token
from schedload._model.units import brief

SYSTEM_CONFIG_DIR = "/etc/schedload"


def personal_config(basename: str) -> str:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(home, "schedload", basename)


def config_places(basename: str, flag: str | None) -> list[str]:
    """Where a program looks for its file. It reads the first that exists."""
    chosen = flag or os.environ.get("SCHEDLOAD_CONFIG")
    if chosen:
        return [os.path.join(chosen, basename) if os.path.isdir(chosen) else chosen]
    return [personal_config(basename), os.path.join(SYSTEM_CONFIG_DIR, basename)]


def existing_configs(basename: str, flag: str | None) -> list[str]:
    """The first is read, and hides the others."""
    return list(filter(os.path.exists, config_places(basename, flag)))


def find_config(basename: str, flag: str | None) -> str | None:
    """The file that a program should read, or None. One that was asked for must exist."""
    chosen = flag or os.environ.get("SCHEDLOAD_CONFIG")
    if chosen and not os.path.isdir(chosen):
        return chosen
    return next(iter(existing_configs(basename, flag)), None)


def describe_config(basename: str, flag: str | None) -> str:
    """Which file is read, and which one it hides."""
    if found := existing_configs(basename, flag):
        return "read " + ", which hides ".join(found)
    return f"found no {' or '.join(config_places(basename, flag))}"


def default_state_dir() -> str:
    if from_systemd := os.environ.get("STATE_DIRECTORY"):
        return from_systemd
    if os.geteuid() == 0 and not os.environ.get("XDG_STATE_HOME"):
        return "/var/lib/schedload"
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "schedload")


def read_client_config(flag: str | None) -> dict[str, Any]:
    filename = find_config("client.yaml", flag)
    if filename is None:
        return {}
    from schedload._config import keys, schema

    return schema.load(filename, schema.section(keys.CLIENT_KEYS))


def parse_service(value: object, what: str) -> int:
    """A port, by its number or its name."""
    with suppress(UsageError):
        return parse_port(value, what)
    try:
        return socket.getservbyname(str(value), "tcp")
    except (OSError, ValueError):
        raise UsageError(
            f"{what} must be 1 to 65535 or a name in /etc/services, not {brief(value)}"
        ) from None


def resolve_port(file: dict[str, Any], flag: int | str | None) -> int:
    if flag is not None:
        return parse_service(flag, "port")
    if from_environment := os.environ.get("SLCHOOSED_PORT"):
        return parse_service(from_environment, "SLCHOOSED_PORT")
    return int(file.get("port", DEFAULT_PORT))


def _read_token(filename: str) -> str:
    try:
        with open(filename, encoding="utf-8-sig", errors="replace") as file:
            return bare_token(file.read(4096))
    except OSError as error:
        message = f"cannot read token_file {filename}: {error.strerror}"
        raise UsageError(message, cause="unreadable") from None


class Connection:
    """How to reach the choosers. It has no repr of its own, which keeps the token out of logs."""

    def __init__(
        self,
        addresses: list[Address],
        token: str | None,
        tls_ca: str | None,
        user: str | None = None,
        origin: str = "",
        *,
        is_relay: bool = False,
        visitor_uid: int | None = None,
        is_guest: bool = False,
    ) -> None:
        self.addresses, self.token, self.tls_ca = addresses, token, tls_ca
        # The name to state, if that is not this process's user.
        self.user = user
        # It calls for someone else, so this process's own account must count for nothing.
        self.is_relay = is_relay
        # That person's account, if the kernel knows it. A guest is nobody, whatever the token.
        self.visitor_uid, self.is_guest = visitor_uid, is_guest
        # From a welcome: it lets this process connect again after its login has expired.
        self.resume: bytes | None = None
        # Where all this came from, for the message when a chooser is not reached or refuses us.
        self.origin = origin
        for host, _ in addresses:
            if token and not tls_ca and not is_loopback(host):
                problem = f"a token is not sent to {host} in the clear; set tls_ca"
                raise UsageError(self.with_origin(problem), cause="token_in_clear")

    def only(self, address: Address) -> Connection:
        """The same, for one of the choosers."""
        from copy import copy

        alone = copy(self)
        alone.addresses, alone.origin = [address], ""
        return alone

    def with_origin(self, problem: object) -> str:
        return f"{problem} ({self.origin})" if self.origin else str(problem)


def read_connection(
    file: dict[str, Any],
    about_file: str,
    *,
    dhost: str | Iterable[str] | None = None,
    port: int | str | None = None,
    token: str | None = None,
    tls_ca: str | None = None,
) -> Connection:
    """What is not given comes from the environment, and then from the keys of `file`."""
    notes = [about_file]

    def choose(given: Any, variable: str, key: str) -> Any:
        if not given and (given := os.environ.get(variable)):
            notes.append(f"{variable} is set")
        return given or file.get(key)

    dhost = choose(dhost, "SLCHOOSED_HOST", "dhost") or DEFAULT_HOST
    addresses = parse_choosers(dhost, resolve_port(file, port))
    tls_ca = choose(tls_ca, "SCHEDLOAD_TLS_CA", "tls_ca")
    token = bare_token(choose(token, "SCHEDLOAD_TOKEN", "token") or "") or None
    if not token and (filename := file.get("token_file")):
        token = _read_token(filename)
        notes.append(f"token_file {filename} {'has the token' if token else 'is empty'}")
    return Connection(addresses, token, tls_ca, origin="; ".join(notes))


def site_token(addresses: list[Address]) -> str | None:
    """The token of this machine's own client.yaml, if that is for these choosers."""
    with suppress(UsageError):
        file = read_client_config(SYSTEM_CONFIG_DIR)
        theirs = parse_choosers(file.get("dhost") or DEFAULT_HOST, resolve_port(file, None))
        if set(addresses) <= set(theirs):
            return file.get("token")
    return None
