"""The files of a new farm."""

from __future__ import annotations

from typing import Any

import yaml

from schedload._chooser.auth.tokens import Token, mint, tokens_text
from schedload._model.addresses import Address, format_address
from schedload._system.files import PRIVATE, PUBLIC

VOUCH_ONLY = {"vouch_only": True}


def yaml_file(heading: str, values: dict[str, Any]) -> bytes:
    return f"# {heading}\n{yaml.safe_dump(values, sort_keys=False)}".encode()


def _primary(addresses: list[Address]) -> str:
    """The first chooser. It has no port unless it needs one, so that `port` can be changed."""
    ports = {port for _, port in addresses}
    return format_address(addresses[0]) if len(ports) > 1 else addresses[0][0]


def new_farm(
    addresses: list[Address], certificate: bytes, key: bytes, authority: bytes | None, *more: Token
) -> dict[str, tuple[bytes, int]]:
    """By its name, each file's data and mode. With no `authority`, clients trust the system's."""
    minted = {
        "reporter": mint("reporters", "reporter"),
        "voucher": mint("vouchers", "voucher"),
        "client": mint("users", "user", shared=True),
        "admin": mint("admin", "admin"),
    }
    chooser = {
        "listen": ["0.0.0.0", "::"],
        "port": addresses[0][1],
        "primary": _primary(addresses),
        "tls_cert": "chooser.crt",
        "tls_key": "chooser.key",
        "tokens_file": "tokens.json",
    }
    files = {
        "chooser.yaml": (yaml_file("For each chooser.", chooser), PUBLIC),
        "chooser.crt": (certificate, PUBLIC),
        "chooser.key": (key, PRIVATE),
        "tokens.json": (tokens_text([*(token for _, token in minted.values()), *more]), PRIVATE),
    }
    if authority:
        files["ca.crt"] = (authority, PUBLIC)
    for name, heading, mode in (
        ("reporter", "For each host. Keep it from users.", PRIVATE),
        ("voucher", "For login machines. Keep it from users.", PRIVATE),
        ("client", "For everyone who may use the farm.", PUBLIC),
        ("admin", "For administrators: rschedule --config admin.yaml", PRIVATE),
    ):
        values = {
            "dhost": [format_address(address) for address in addresses],
            "tls_ca": "ca.crt" if authority else "system",
            "token": minted[name][0],
        } | (VOUCH_ONLY if name == "voucher" else {})
        files[f"{name}.yaml"] = (yaml_file(heading, values), mode)
    return files
