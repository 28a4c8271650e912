"""Taking out of an answer what its reader may not see of other users' commands.

`Session` passes every row and answer through `shown`. So a listing is safe if it puts a command
under the key `command`, beside its `user`, in the row itself or below one of the keys in `NESTED`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import msgpack

from schedload._core.request import is_own_name
from schedload._model.command_lines import (
    may_have_env,
    program_of_job,
    program_of_process,
    without_env_values,
)
from schedload._wire import Message

# It is given a user, and says whether the reader may see the arguments of that user's commands.
Sees = Callable[[str], bool]
# No reader is this user, so whoever sees its commands sees everyone's.
_NOBODY: Any = None

# The keys under which a row holds other rows: one, a list of them, or a packed list.
NESTED = frozenset(("holds", "processes", "running", "reservation", "apps"))

_JSON_TEXT = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_JSON_COMMAND = re.compile(rf'"command"\s*:\s*({_JSON_TEXT})')
_JSON_USER = re.compile(rf"\s*:\s*({_JSON_TEXT})\s*,\s*")
# Earlier releases could name a job's app after a variable's value, or after a whole command.
_PART_OF_A_COMMAND = re.compile(r"[A-Z_][A-Z0-9_]*=|.* -+\w")


def sees_all(sees: Sees) -> bool:
    return sees(_NOBODY)


def _command(text: str, user: str, sees: Sees, *, is_process: bool = False) -> str:
    if sees(user):
        return without_env_values(text)
    return program_of_process(text) if is_process else program_of_job(text)


def shown_app(name: str) -> str:
    """An app's name for any reader. A name such as `make (ann's)` keeps its ending."""
    program, bracket, whose = name.rpartition(" (") if is_own_name(name) else (name, "", "")
    if _PART_OF_A_COMMAND.match(program) or (whose and "=" in program):
        return program_of_process(program) + bracket + whose
    return name


def shown(row: Any, sees: Sees) -> Any:
    """The row as this reader may see it. The row itself is not changed."""
    if type(row) is not dict:
        return row
    # A command that is the row's comment was written for others to read.
    if (text := row.get("command")) and text != row.get("comment"):
        user, is_process = row.get("user", _NOBODY), row.get("pid") is not None
        row = {**row, "command": _command(text, user, sees, is_process=is_process)}
    if (app := row.get("app")) and is_own_name(app) and not sees_all(sees):
        row = {**row, "app": shown_app(app)}
    elif row.get("kind") == "app" and not sees_all(sees):
        row = {**row, "name": shown_app(row["name"])}
    return row if NESTED.isdisjoint(row) else _with_nested_shown(row, sees)


def _with_nested_shown(row: Message, sees: Sees) -> Message:
    for key in NESTED:
        if not (inner := row.get(key)):
            continue
        if type(inner) is list:
            inner = [shown(one, sees) for one in inner]
        elif isinstance(inner, bytes):
            inner = (inner if type(inner) is PackedRows else PackedRows(inner)).shown(sees)
        else:
            inner = shown(inner, sees)
        row = {**row, key: inner}
    return row


class PackedRows(bytes):
    """A host's processes in msgpack. Most readers own none, and share one filtered copy."""

    def shown(self, sees: Sees) -> bytes:
        if not sees_all(sees):
            users, for_others = self._users_and_copy
            if not any(map(sees, users)):
                return for_others
        elif not self._may_have_env:
            return self
        return bytes(msgpack.packb([shown(row, sees) for row in msgpack.unpackb(self)]))

    @cached_property
    def _may_have_env(self) -> bool:
        return may_have_env(self.decode("latin-1"))

    @cached_property
    def _users_and_copy(self) -> tuple[tuple[str, ...], bytes]:
        rows = msgpack.unpackb(self)
        for row in rows:
            row["command"] = program_of_process(row["command"])
        return tuple({row["user"] for row in rows}), msgpack.packb(rows)


def shown_page(page: str, sees: Sees) -> str:
    """The same for a page of the history, which is JSON. Decoding it all would take too long."""
    if sees_all(sees) and not may_have_env(page):
        return page

    @cache
    def user_in(text: str) -> Any:
        """A command that does not come straight after its user counts as nobody's."""
        found = _JSON_USER.fullmatch(text)
        return json.loads(found[1]) if found else _NOBODY

    def command(before: str, text: str) -> str:
        user = user_in(before.rpartition('"user"')[2])
        plain = json.loads(text) if "\\" in text else text[1:-1]
        seen = _command(plain, user, sees)
        return f'"command":{text if seen is plain else json.dumps(seen)}'

    pieces = _JSON_COMMAND.split(page)
    pieces[1::2] = map(command, pieces[::2], pieces[1::2])
    return "".join(pieces)
