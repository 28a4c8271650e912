"""What a client, a reporter and a chooser must agree on for the reporter to vouch for a user.

The chooser gives the client a random challenge and the reporter's socket. The reporter asks the
kernel who has connected, and signs that name with the challenge. The result is a ticket.
"""

from __future__ import annotations

import os

import msgpack


def this_machine() -> str | None:
    """The same for all processes that can reach each other's abstract sockets. Linux only."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            # The reporter's unit sets this, since its sandbox hides a container's own boot id.
            boot = os.environ.get("SCHEDLOAD_BOOT_ID") or file.read().decode().strip()
        return f"{boot.replace('-', '')}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return None


def signed_text(user: str, challenge: bytes, certificate: bytes) -> bytes:
    """`certificate` is the chooser's, as the client saw it.

    So another farm's chooser cannot pass on our challenge to its clients, and use their tickets.
    """
    text: bytes = msgpack.packb(["schedload ticket", user, challenge, certificate])
    return text
