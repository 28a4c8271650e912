"""Asking the kernel which account is at the other end of a TCP connection over loopback."""

from __future__ import annotations

import os
import pwd
import socket
import struct
from typing import Any

# From sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_EVERY_STATE = _ANY_COOKIE = 0xFFFFFFFF
_LISTENING = 10
# A header, then inet_diag_req_v2. Its ports and addresses are in network order.
_REQUEST = struct.Struct("=IHH8xBB2xI2s2s16s16sIII")
# A header's type, then inet_diag_msg's state, uid and inode.
_ANSWER = struct.Struct("=4xH10xxB2x48x12xII")


def uid_of_peer(peer: tuple[Any, ...], own: tuple[Any, ...]) -> int | None:
    """Given a connection's two addresses. None if the peer is elsewhere, or has closed its end."""
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    ports = (end[1].to_bytes(2) for end in (peer, own))
    hosts = (socket.inet_pton(family, end[0].partition("%")[0]) for end in (peer, own))
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    wanted = family, socket.IPPROTO_TCP, _EVERY_STATE, *ports, *hosts, 0, _ANY_COOKIE, _ANY_COOKIE
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_REQUEST.pack(*header, *wanted))
            kind, state, uid, inode = _ANSWER.unpack_from(kernel.recv(1024))
    except (OSError, struct.error):
        return None
    # A socket that its process has closed has no inode, and the kernel may then say uid 0.
    is_open = kind == _SOCK_DIAG_BY_FAMILY and state != _LISTENING and inode
    return int(uid) if is_open else None


def is_own_or_root(uid: int | None) -> bool:
    return uid in (0, os.geteuid())


def account_name(uid: int) -> str:
    """It may wait for a directory server, so a daemon calls it in a thread."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
