"""A configuration file with a token, which names no other file and so works on any machine."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from schedload._model.addresses import names_a_file
from schedload._model.errors import UsageError

HEADING = b"# This has a token. Keep it from others.\n"
# These belong to one farm. The other keys of a client.yaml are its user's own settings.
FARMS_KEYS = ("dhost", "port", "tls_ca", "web_url")
# An invitation is a client.yaml with the shared token, whose `dhost` has the names of one chooser.
INVITATION_KEYS = ("dhost", "tls_ca", "token")

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----\n.*?-----END CERTIFICATE-----", re.DOTALL)


class _Dumper(yaml.SafeDumper):
    """Writes text of several lines as a block."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else None
    ),
)


def _certificates(path: str) -> str:
    """Only these are copied, since the file may hold a key too."""
    try:
        found = _CERTIFICATE.findall(Path(path).read_text(errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot read tls_ca {path}: {error.strerror}") from None
    if not found:
        raise UsageError(f"tls_ca {path} has no certificate")
    return "\n".join([*found, ""])


def ready_file(values: dict[str, Any], token: str) -> bytes:
    """`values` are the keys of a client.yaml, as they were read."""
    values = {key: value for key, value in values.items() if key not in ("token", "token_file")}
    if authority := values.pop("tls_ca", None):
        values["tls_ca"] = _certificates(authority) if names_a_file(authority) else authority
    return HEADING + yaml.dump({"token": token} | values, Dumper=_Dumper, sort_keys=False).encode()
