"""The picks that need no proof of who asks: those that take nothing from anyone for long."""

from __future__ import annotations

from schedload._chooser.session import Session
from schedload._wire import Message

_LONGEST_HOLD_SECONDS = 60
# A keyword that is added later needs proof, until it is listed here.
_PLAIN_KEYWORDS = {
    *("parts", "progress", "explain", "allow_none", "wait", "waited", "priority", "hold_time"),
    *("comment", "app", "size", "group", "platform", "sticky"),
}


async def is_plain(session: Session, given: Message, now: float) -> bool:
    if not given.keys() <= _PLAIN_KEYWORDS or given.get("hold_time", 0) > _LONGEST_HOLD_SECONDS:
        return False
    part, *others = (await session.read_request(dict(given), now)).parts
    needs = part.query.needs
    takes_resources = needs.cpus or needs.mem or needs.exclusive or not 0 <= needs.load <= 1
    return not (others or part.slots > 1 or takes_resources)
