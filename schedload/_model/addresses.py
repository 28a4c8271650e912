"""Lists of choosers, as people write them."""

from __future__ import annotations

from collections.abc import Iterable

from schedload._model.errors import UsageError
from schedload._model.fields import parse_address
from schedload._model.units import brief, parse_count

Address = tuple[str, int]

DEFAULT_HOST = "localhost"
DEFAULT_PORT = 1752


def parse_port(value: object, what: str) -> int:
    return parse_count(value, what, minimum=1, maximum=65535)


def _is_ipv6(text: str) -> bool:
    if text.count(":") < 2:
        return False
    import ipaddress

    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _parse_item(item: str, default_port: int) -> list[Address]:
    if _is_ipv6(item):
        return [(item, default_port)]
    if item.startswith("["):
        host, bracket, rest = item[1:].partition("]")
        if not bracket or not _is_ipv6(host) or rest[:1] not in ("", ":"):
            raise UsageError(f"dhost {brief(item)} is not of the form [::1] or [::1]:1752")
        return [(host, parse_port(rest[1:], "a port in dhost") if rest[1:] else default_port)]
    addresses: list[Address] = []
    port_may_follow = False
    for word in item.split(":"):
        if word.isdigit() and port_may_follow:
            addresses[-1] = (addresses[-1][0], parse_port(word, "a port in dhost"))
        elif word.isdigit():
            raise UsageError(f"dhost {brief(item)} has a port where a host name should be")
        elif word:
            addresses.append((parse_address(word, "a host in dhost"), default_port))
        port_may_follow = bool(word) and not word.isdigit()
    return addresses


def parse_choosers(dhost: str | Iterable[str], default_port: int) -> list[Address]:
    """Read `a`, `a:b`, `a,b`, `a:1800,b:1801`, `::1` or `[::1]:1800`, or a list of such."""
    text = dhost if isinstance(dhost, str) else ",".join(dhost)
    items = text.replace(",", " ").split()
    addresses = [one for item in items for one in _parse_item(item, default_port)]
    if not addresses:
        raise UsageError("dhost names no chooser")
    return list(dict.fromkeys(addresses))


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def names_a_file(tls_ca: str) -> bool:
    """Otherwise it is `system`, or the certificates themselves."""
    return tls_ca != "system" and not tls_ca.startswith("-----BEGIN ")
