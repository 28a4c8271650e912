"""The commands that change a host. They print nothing."""

from __future__ import annotations

import time

from schedload._cli.call import Call
from schedload._client import changes
from schedload._client.blocking import block


def _set(call: Call, op: str, fields: dict[str, object]) -> None:
    block(changes.change_hosts(call.api, op, call.values.get("host"), fields=fields))


def allow_class(call: Call) -> None:
    _set(call, "set_stored", {call.argument: 1})


def deny_class(call: Call) -> None:
    _set(call, "set_stored", {call.argument: 0})


def set_stored(call: Call) -> None:
    _set(call, "set_stored", call.argument)


def set_const(call: Call) -> None:
    _set(call, "set_const", call.argument)


def fixed_load(call: Call) -> None:
    get = call.values.get
    block(changes.fixed_load(call.api, call.argument, load=get("hold_load", 1), host=get("host")))


def cmnd_comment(call: Call) -> None:
    values = call.values
    block(
        changes.cmnd_comment(
            call.api, call.argument, comment=values["comment"], host=values.get("host")
        )
    )


def sleep(call: Call) -> None:
    time.sleep(call.argument)
