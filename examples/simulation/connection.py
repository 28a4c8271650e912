"""Connections to the chooser, as docs/protocol.md describes them."""

from contextlib import asynccontextmanager

import trio

from schedload._system.link import Link


class Refused(Exception):
    def __init__(self, frame):
        super().__init__(frame["message"])
        self.code = frame["code"]


class Connection(Link):
    async def ask(self, op, **keys):
        await self.send({"op": op, **keys})
        while (frame := await self.receive())["op"] == "waiting":
            pass
        if frame["op"] == "error":
            raise Refused(frame)
        return frame


@asynccontextmanager
async def connect(address, role, **hello):
    async with await trio.open_tcp_stream(*address) as stream:
        connection = Connection(stream)
        connection.welcome = await connection.ask("hello", version=1, role=role, **hello)
        yield connection
