"""Calling the functions of a program on a host, one at a time. Both ends are here."""

import errno
import marshal
import os
from collections.abc import Callable
from typing import Any

from schedload._jobs.wrapper import frames
from schedload._jobs.wrapper.answering import Answering
from schedload._jobs.wrapper.frames import ErrandFailed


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

    def answer(_kind: int, asked: Any) -> bytes:
        try:
            return marshal.dumps(by_name[asked[0]](*asked[1]), frames.MARSHAL_VERSION)
        except (ErrandFailed, OSError) as error:
            # The host's locale may be ASCII.
            raise ErrandFailed(os.fsdecode(_in_words(error).encode(errors="replace"))) from None

    Answering().serve(answer)


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error.strerror}; make room in your home there, and run this again"
    return str(error)
