"""Calling the functions of a program on a host, one at a time. Both ends are here."""

import errno
import marshal
import select
from collections.abc import Callable
from typing import Any

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.frames import Channel, ErrandFailed


def call(connection: Any, seconds: float, name: str, *arguments: Any) -> Any:
    """Over an open `Connection`. Raises ErrandFailed, or ConnectionBroken after that silence."""
    connection.channel.send(frames.GO, marshal.dumps((name, arguments), frames.MARSHAL_VERSION))
    answer = None
    while not answer:
        connection.exchange(seconds)
        answer = connection.channel.take()
    kind, body, _ = answer
    if kind != frames.DONE:
        raise ErrandFailed(body.decode(errors="replace"))
    return marshal.loads(body)


def serve(*functions: "Callable[..., Any]") -> None:
    """Answer calls until the caller hangs up."""
    by_name = {function.__name__: function for function in functions}
    caller = Channel(0, 1)
    caller.outgoing += frames.GREETING
    while caller.is_open:
        select.select([0], [1] if caller.outgoing else [], [])
        caller.write()
        caller.read()
        for _, body, _ in iter(caller.take, None):
            name, arguments = marshal.loads(body)
            try:
                result = by_name[name](*arguments)
                caller.send(frames.DONE, marshal.dumps(result, frames.MARSHAL_VERSION))
            except (ErrandFailed, OSError) as error:
                caller.send(frames.UNFIT, _in_words(error).encode(errors="replace"))


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.strerror}; make room in your home there, and run this again"
    return str(error)
