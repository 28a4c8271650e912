"""What has happened, other than to hosts' fields, that the queue has not looked at yet."""

from __future__ import annotations

from schedload._core.hosts.state import HostState

# Something that a refusal can wait on, such as ("counter", "vcs") or ("user", "ci").
Topic = tuple[str, str]
# The topic of a refusal by a track record or a booking. Another caller's like request may pass.
CALLER_SPECIFIC = ("rule", "caller_specific")


class Changes:
    def __init__(self) -> None:
        # False while nobody waits. Nothing need be noted then.
        self.is_watched = False
        self.topics: dict[Topic, None] = {}
        # Hosts on which a hold has ended, or that a rule has opened again.
        self.freed: dict[HostState, None] = {}
        # Accounts and users whose holdings, and so whose place in fair order, have changed.
        self.members: dict[tuple[str, str], None] = {}
        # Users and keys that now name another hold, which a waiter with that key would replace.
        self.keys: dict[tuple[str, str], None] = {}
        # Holds that are partly given back. Waiters are served once all their room is there.
        self.unfinished_releases = 0

    def announce(self, topic: Topic) -> None:
        if self.is_watched:
            self.topics[topic] = None

    def free(self, host: HostState) -> None:
        if self.is_watched:
            self.freed[host] = None

    def holdings_changed(self, account: str, user: str) -> None:
        if self.is_watched:
            self.members[account, user] = None

    def key_changed(self, user: str, key: str) -> None:
        if self.is_watched:
            self.keys[user, key] = None
