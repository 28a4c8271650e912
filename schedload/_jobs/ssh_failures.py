"""Whose fault a failed login is, by what ssh said."""

from __future__ import annotations

# The host's; that of the user's own key or settings; or nobody's, and soon over.
HOST, USER, BUSY = "host", "user", "busy"

_OF_THE_USER = (
    "Permission denied (",
    "Host key verification failed",
    "Too many authentication failures",
    "account has expired",
    "Password change required",
    "Unable to negotiate",
    "configuration option",
    "Bad owner or permissions",
    "Can't open user config file",
    "command-line",
    "usage: ssh",
    "ControlPath too long",
    "unix_listener",
    "administratively prohibited",
)
# What a client is left to say when sshd drops it at MaxStartups, and also when its proxy ends.
_DROPPED = ("_exchange_identification", "Connection closed by", "Connection reset by")
_SHARING = ("mux_client_", "control master")
_UNREACHED = ("ssh: connect to host", "ssh: Could not resolve")


def _has(text: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in text for phrase in phrases)


def blame(said: str) -> str:
    if _has(said, _OF_THE_USER):
        return USER
    if "forwarding failed" in said or "forwarding request failed" in said:
        return HOST  # A jump host could not reach it.
    if _has(said, _UNREACHED):
        # With both, it is the user's jump host that could not be reached.
        return USER if _has(said, _DROPPED) else HOST
    return BUSY if _has(said, _DROPPED + _SHARING) else HOST


def reason(said: str) -> str:
    """The last lines, without those that only follow from a proxy's failure."""
    lines = said.strip().splitlines()
    return "; ".join(([line for line in lines if not _has(line, _DROPPED)] or lines)[-2:])
