"""rweb's settings, from its flags and web.yaml."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from schedload._config import keys, schema
from schedload._config.settings import Connection, describe_config, find_config, read_connection
from schedload._model.addresses import is_loopback, parse_port
from schedload._model.errors import UsageError
from schedload._model.fields import parse_address
from schedload._model.units import brief, parse_switch

DEFAULT_ADDRESS = ("127.0.0.1", 1753)


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    tls_cert: str | None = None
    tls_key: str | None = None
    behind_proxy: bool = False
    server_names: tuple[str, ...] = ()
    public: bool = False

    @property
    def is_https(self) -> bool:
        """As the browser sees it."""
        return bool(self.tls_cert) or self.behind_proxy


def check_extra() -> None:
    if not (find_spec("starlette") and find_spec("hypercorn")):
        raise UsageError(
            "rweb needs the extra `web`: in schedload's source, run `pip install '.[web]'`"
        )


def parse_http(text: str, what: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if "/" in text or not (port.isdigit() and (host or not colon)):
        raise UsageError(f"{what} must be HOST:PORT, as in 127.0.0.1:1753, not {brief(text)}")
    host = parse_address(host.strip("[]") or DEFAULT_ADDRESS[0], f"the host of {what}")
    return host, parse_port(port, f"the port of {what}")


def parse_server_name(text: str, what: str) -> str:
    if "/" in text or text.count(":") == 1:
        raise UsageError(f"{what} is a host's name with no scheme or port, not {brief(text)}")
    return parse_address(text.strip("[]"), what).lower()


_KEYS: dict[str, schema.Reader] = {
    "http": schema.scalar(parse_http),
    "tls_cert": schema.path,
    "tls_key": schema.path,
    "behind_proxy": schema.scalar(parse_switch),
    "server_names": schema.list_of(schema.scalar(parse_server_name)),
    "public": schema.scalar(parse_switch),
}
# --config or SCHEDLOAD_CONFIG may name one file for both, so the client's keys are allowed too.
FILE = schema.section({**keys.CLIENT_KEYS, **_KEYS})


def read_settings(filename: str | None, **flags: Any) -> Settings:
    """A flag that is not None beats the file. Any fault is a UsageError."""
    file = schema.load(filename, FILE) if filename else {}
    given = {name: value for name, value in file.items() if name in _KEYS}
    given |= {name: value for name, value in flags.items() if value is not None}
    names = tuple(given.pop("server_names", ()))
    host, port = given.pop("http", DEFAULT_ADDRESS)
    chosen = Settings(host, port, server_names=names, **given)
    if bool(chosen.tls_cert) != bool(chosen.tls_key):
        raise UsageError("tls_cert and tls_key go together")
    if not (chosen.is_https or is_loopback(chosen.host)):
        raise UsageError(
            f"listening on {chosen.host} would send tokens in the clear; give --tls-cert and"
            " --tls-key, or --behind-proxy if a proxy in front provides TLS"
        )
    if chosen.behind_proxy and not names:
        raise UsageError("behind a proxy, give the name that browsers use with --server-name")
    return chosen


def own_connection(
    flag: str | None, dhost: list[str] | None, port: str | None, *, public: bool
) -> Connection:
    """How to reach the choosers: as client.yaml says, and over that web.yaml."""
    values: dict[str, Any] = {}
    for basename in ("client.yaml", "web.yaml"):
        filename = find_config(basename, flag)
        file = schema.load(filename, FILE) if filename else {}
        if "token_file" in file:
            values.pop("token", None)
        values |= file
    if not public:  # It needs no token, and client.yaml may name a file that only users have.
        values |= {"token": None, "token_file": None}
    return read_connection(values, describe_config("client.yaml", flag), dhost=dhost, port=port)
