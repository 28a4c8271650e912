"""Reading what the scheduler needs to know whether this chooser is the primary."""

from __future__ import annotations

import dataclasses
import socket

from schedload._chooser.config import Settings
from schedload._core.policy import Primary
from schedload._core.role import ChooserList
from schedload._model.addresses import is_loopback, parse_port
from schedload._model.errors import UsageError
from schedload._model.text import parse_text
from schedload._model.units import parse_count
from schedload._wire import Message

_MOST_CHOOSERS = 100
_EVERY_ADDRESS = {"0.0.0.0", "::"}


def read_chooser_list(hello: Message) -> ChooserList | None:
    """From a reporter's hello. None if it does not say."""
    if (given := hello.get("choosers")) is None:
        return None
    if not (
        isinstance(given, list)
        and 0 < len(given) <= _MOST_CHOOSERS
        and all(isinstance(one, list) and len(one) == 2 for one in given)
    ):
        raise UsageError(f"choosers must be 1 to {_MOST_CHOOSERS} pairs of a host and a port")
    addresses = tuple(
        (parse_text(host, "a chooser's host").lower(), parse_port(port, "a chooser's port"))
        for host, port in given
    )
    return ChooserList(addresses, parse_count(hello.get("place"), "place", maximum=len(given) - 1))


def _addresses_of(name: str) -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return set()


def _is_this_machines(address: str) -> bool:
    """Connecting a UDP socket sends nothing. Binding one would pass under `ip_nonlocal_bind`."""
    if is_loopback(address):
        return True
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return bool(probe.getsockname()[0] == address)
    except OSError:
        return False


def is_this_machine(name: str) -> bool:
    return any(map(_is_this_machines, _addresses_of(name)))


def is_here(primary: Primary, listen: list[str], port: int) -> bool:
    """Whether the name leads to the chooser that listens there, and to no other machine."""
    if primary.port not in (None, port):
        return False
    named = _addresses_of(primary.host)
    listened = {one for name in listen or ("127.0.0.1", "::1") for one in _addresses_of(name)}
    if not all(map(_is_this_machines, named)):
        return False
    if named & listened or (named and listened & _EVERY_ADDRESS):
        return True
    # A machine often has no address for its own name, or only a loopback one.
    own = socket.gethostname().lower()
    is_own_name = primary.host in (own, own.partition(".")[0])
    return is_own_name and all(map(is_loopback, named)) and not all(map(is_loopback, listened))


def with_role(settings: Settings) -> Settings:
    """Fill in the policy's `is_replicated`, and `is_here` of its primary. This may ask DNS."""
    if primary := settings.policy.primary:
        primary = primary._replace(is_here=is_here(primary, settings.listen, settings.port))
    is_replicated = settings.etcd is not None
    policy = dataclasses.replace(settings.policy, primary=primary, is_replicated=is_replicated)
    return dataclasses.replace(settings, policy=policy)
