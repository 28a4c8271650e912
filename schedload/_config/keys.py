"""The configuration keys that every program reads."""

from __future__ import annotations

import re

import yaml

from schedload._config import schema
from schedload._model.addresses import DEFAULT_PORT, names_a_file, parse_choosers, parse_port
from schedload._model.errors import UsageError
from schedload._model.text import bare_token, parse_text
from schedload._model.units import (
    FOREVER,
    brief,
    is_endless,
    parse_duration,
    parse_size,
    parse_switch,
)


def _dhost(text: str, _what: str) -> str:
    parse_choosers(text, DEFAULT_PORT)
    return text


def _variable(text: str, what: str) -> str:
    """Refuse what is not a variable's name. It would otherwise be skipped in silence, as unset."""
    name = text.partition("=")[0]
    if not re.fullmatch(r"[^\s,$]+", name):
        raise UsageError(
            f"each entry of {what} is one NAME, NAME=VALUE or pattern, not {brief(name)};"
            " write several as [A, B]"
        )
    return parse_text(text, what)


def _tls_ca(node: yaml.Node, what: str) -> str:
    is_path = not isinstance(node.value, str) or names_a_file(node.value)
    return str(schema.path(node, what) if is_path else node.value)


def parse_web_url(text: str, what: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", text):
        raise UsageError(f"{what} must be like https://farm.example.com, not {brief(text)}")
    return text.rstrip("/")


CONNECTION_KEYS: dict[str, schema.Reader] = {
    "dhost": schema.list_of(schema.scalar(_dhost)),
    "port": schema.scalar(parse_port),
    "tls_ca": _tls_ca,
    "token": schema.scalar(lambda text, what: bare_token(parse_text(text, what))),
    "token_file": schema.path,
}

CLIENT_KEYS: dict[str, schema.Reader] = {
    **CONNECTION_KEYS,
    "timeout": schema.scalar(parse_duration),
    "ssh": schema.scalar(parse_text),
    "via": schema.scalar(parse_text),
    "env": schema.list_of(schema.scalar(_variable)),
    "env_all": schema.scalar(parse_switch),
    "sync_limit": schema.scalar(
        lambda text, what: FOREVER if is_endless(text) else parse_size(text, what)
    ),
    "web_url": schema.scalar(parse_web_url),
}
