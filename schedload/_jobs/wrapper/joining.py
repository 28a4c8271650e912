"""For `rschedule login --owner`: passing requests to the reporter that another user runs here."""

import pwd
from contextlib import suppress
from functools import partial

from schedload._jobs.wrapper import calls
from schedload._jobs.wrapper.frames import CHUNK, ErrandFailed
from schedload._jobs.wrapper.reporter_link import connect

# The name of a reporter's abstract socket for vouching starts with this.
VOUCHER_PREFIX = "schedload-vouch-"
_ANSWER_SECONDS = 10


def _uid_of(owner: str) -> int:
    try:
        return pwd.getpwnam(owner).pw_uid
    except KeyError:
        raise ErrandFailed(f"there is no user {owner}") from None


def find_reporters(owner: str) -> "list[str]":
    """The names of their sockets."""
    uid, mark, names = _uid_of(owner), b"@" + VOUCHER_PREFIX.encode(), []
    with open("/proc/net/unix", "rb") as sockets:
        last_words = {line.split()[-1] for line in sockets if line.strip()}
    for name in sorted(word[1:] for word in last_words if word.startswith(mark)):
        reporter = connect(b"\0" + name, uid)
        if reporter:
            reporter.close()
            names.append(name.decode(errors="replace"))
    if not names:
        raise ErrandFailed(f"{owner} runs no reporter; ask them for one of their farm's hosts")
    return names


def ask_reporter(owner: str, name: str, request: bytes) -> bytes:
    """Its answer, or nothing."""
    reporter = connect(b"\0" + name.encode(), _uid_of(owner))
    if reporter:
        with reporter, suppress(OSError):
            reporter.settimeout(_ANSWER_SECONDS)
            reporter.sendall(request)
            return b"".join(iter(partial(reporter.recv, CHUNK), b""))
    return b""


def main() -> None:
    calls.serve(find_reporters, ask_reporter)
