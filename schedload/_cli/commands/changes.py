"""The commands that change a host. They print nothing."""

from __future__ import annotations

from schedload._cli.call import Call
from schedload._client import steps
from schedload._client.changes import Changes


async def set_stored(call: Call) -> None:
    await Changes(call.api).apply("set_stored", call.values.get("host"), fields=call.argument)


async def set_const(call: Call) -> None:
    await Changes(call.api).apply("set_const", call.values.get("host"), fields=call.argument)


async def fixed_load(call: Call) -> None:
    load = call.values.get("hold_load", 1)
    await Changes(call.api).fixed_load(call.argument, load=load, **call.given("host"))


async def cmnd_comment(call: Call) -> None:
    await Changes(call.api).cmnd_comment(call.argument, **call.given("comment", "host"))


async def sleep(call: Call) -> None:
    await steps.sleep(call.argument)
