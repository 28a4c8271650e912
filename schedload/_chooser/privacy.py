"""Taking out of an answer what its reader may not see of other users' commands.

`Session` passes every row and answer through `shown`. So a listing is safe if it puts a command
under the key `command`, beside its `user`, in the row itself or below one of the keys in `NESTED`.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import msgpack

from schedload._core.request import is_own_name
from schedload._model.command_lines import program_of_job, program_of_process, without_env_values
from schedload._wire import Message

# It is given a user, and says whether the reader may see the arguments of that user's commands.
Sees = Callable[[str], bool]

# The keys under which a row holds other rows: one, a list of them, or a packed list.
NESTED = frozenset(("holds", "processes", "running", "reservation", "apps"))

_JSON_TEXT = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_JSON_COMMAND = re.compile(rf'"command"\s*:\s*({_JSON_TEXT})')
_JSON_USER = re.compile(rf"\s*:\s*({_JSON_TEXT})\s*,\s*")
# Earlier releases could name a job's app after a variable's value, or after a whole command.
_PART_OF_A_COMMAND = re.compile(r"[A-Z_][A-Z0-9_]*=|.* -+\w")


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
        is_process = row.get("pid") is not None
        row = {**row, "command": _command(text, row.get("user"), sees, is_process=is_process)}
    if (app := row.get("app")) and is_own_name(app) and not sees(""):
        row = {**row, "app": shown_app(app)}
    elif row.get("kind") == "app" and not sees(""):
        row = {**row, "name": shown_app(row["name"])}
    return row if NESTED.isdisjoint(row) else _with_nested_shown(row, sees)


def _with_nested_shown(row: Message, sees: Sees) -> Message:
    row = dict(row)
    for key in NESTED.intersection(row):
        if type(inner := row[key]) is list:
            row[key] = [shown(one, sees) for one in inner]
        elif inner and type(inner) is bytes:
            row[key] = msgpack.packb([shown(one, sees) for one in msgpack.unpackb(inner)])
        else:
            row[key] = shown(inner, sees)
    return row


def shown_page(page: str, sees: Sees) -> str:
    """The same for a page of the history, which is JSON. Decoding it all would take too long."""

    @cache
    def user_in(text: str) -> str:
        """A command that does not come straight after its user counts as nobody's."""
        found = _JSON_USER.fullmatch(text)
        return json.loads(found[1]) if found else ""

    def command(before: str, text: str) -> str:
        user = user_in(before.rpartition('"user"')[2])
        plain = json.loads(text) if "\\" in text else text[1:-1]
        seen = _command(plain, user, sees)
        return f'"command":{text if seen is plain else json.dumps(seen)}'

    pieces = _JSON_COMMAND.split(page)
    pieces[1::2] = map(command, pieces[::2], pieces[1::2])
    return "".join(pieces)
