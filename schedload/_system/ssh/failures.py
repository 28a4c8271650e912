"""Why a login failed, whose fault that is, and how often to try it."""

from __future__ import annotations

import re
from typing import NamedTuple

from schedload._model.text import printable

_TRIES_WHEN_BUSY, _TRIES_WHEN_UNSURE = 20, 3
# sshd ends a session with this status for /etc/nologin, and when PAM's session check fails.
_SESSION_REFUSED = 254
# As the shells nologin and false do.
_SHELL_REFUSED = 1

# ssh says these on its way, and goes on.
_PROGRESS = re.compile(
    r"debug\d: |OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second: "
    r"|Warning: Permanently added |ControlSocket .* already exists|Control socket connect"
    r"|.*session request failed|mux_client_forward: |muxclient: master forward request failed"
    r"|Killed by signal "
)
_OF_THE_USER = re.compile(
    r"Permission denied \(|Host key verification failed|Too many authentication failures"
    r"|account has expired|Password change required|account is currently not available"
    r"|allows sftp connections only|Unable to negotiate|configuration option"
    r"|Bad owner or permissions|Can't open user config file|command-line|usage: ssh"
    r"|ControlPath too long|unix_listener|administratively prohibited"
)
_NOT_FORWARDED = re.compile(r"forwarding (request )?failed")
_UNREACHED = re.compile(r"ssh: connect to host|ssh: Could not resolve")
# Before sshd has said a word, as at MaxStartups. The end of a proxy looks the same.
_DROPPED = re.compile(r"_exchange_identification|banner exchange: .*(reset|Broken pipe)")
_CLOSED = re.compile(r"Connection (closed|reset) by (\S+ port \d+|[\d.:a-f]+$)")
_SHARING_LOST = re.compile(r"mux_client_|muxclient: |control master")


class Failure(NamedTuple):
    reason: str
    is_hosts_fault: bool
    # How many logins to try in all.
    tries: int


def judge(said: str, status: int | None = None) -> Failure:
    """`said` is ssh's stderr and the login's stdout. `status` is ssh's, if it has ended."""
    lines = [line.strip() for line in said.splitlines()]
    lines = [line for line in lines if line and not _PROGRESS.match(line)]
    ends = [line for line in lines if _DROPPED.search(line) or _CLOSED.match(line)]
    # The end of the connection is the reason only if nothing else is.
    causes = [line for line in lines if line not in ends]
    silence = "it ended in silence" if status is None else f"it ended with status {status}"
    reason = printable("; ".join(causes[-2:] or ends[:1])) or silence
    text = "\n".join(lines)

    if _OF_THE_USER.search(text):
        return Failure(reason, False, 1)
    if _NOT_FORWARDED.search(text):  # A jump host could not reach it.
        return Failure(reason, True, 1)
    if _UNREACHED.search(text):
        # If a connection ended too, it is the user's jump host that could not be reached.
        return Failure(reason, not ends, 1)
    if ends and _DROPPED.search(ends[0]):
        return Failure(reason, True, _TRIES_WHEN_BUSY)
    if ends:
        cause = "sshd hung up during the login, as it does when PAM's account check refuses you"
        return Failure(f"{reason} ({cause})", False, _TRIES_WHEN_UNSURE)
    if status == _SESSION_REFUSED:
        return Failure(f"{reason} (sshd refused the session: see /etc/nologin and PAM)", False, 1)
    if status == _SHELL_REFUSED and not lines:
        return Failure(f"{reason} (your shell there may be one that refuses logins)", False, 1)
    # ssh says nothing when a shared connection ends under it.
    may_pass = not lines or _SHARING_LOST.search(lines[-1])
    return Failure(reason, True, _TRIES_WHEN_UNSURE if may_pass else 1)
