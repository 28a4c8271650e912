"""What `slcreds` asks the running choosers: who has logged in, and what a user has left."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Callable, Coroutine
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._client.history import gather
from schedload._config import settings
from schedload._model.errors import AuthError, Error, UsageError
from schedload._model.text import counted

T = TypeVar("T")

_TIMEOUT_SECONDS = 3


def ask_farm(
    flags: argparse.Namespace,
    warn: Callable[[str], None],
    ask: Callable[[ChooserApi], Coroutine[Any, Any, T]],
) -> T:
    """Use a file beside chooser.yaml whose token still works. Any token may look."""
    folder = Path(str(settings.find_config("chooser.yaml", flags.config))).parent
    problem: Error = UsageError(f"there is no client.yaml in {folder}")
    for path in filter(Path.exists, (folder / "client.yaml", folder / "admin.yaml")):
        try:
            values = settings.read_client_config(str(path))
            connection = settings.read_connection(
                values, f"read {path}", dhost=flags.dhost, token=values.get("token")
            )
            connection.is_relay = connection.is_guest = True
            api = ChooserApi(connection, _TIMEOUT_SECONDS)
            api.warn = warn
            with closing(api.choosers):
                return block(ask(api))
        except (AuthError, UsageError) as error:
            problem = error
    raise problem


async def logins(api: ChooserApi) -> list[dict[str, Any]]:
    answers = await gather(api, "logins", "logins", {})
    by_name = {row["name"]: row for answer in answers for row in answer["rows"]}
    return sorted(by_name.values(), key=lambda row: (row["user"], row["created"]))


async def left_by(api: ChooserApi, user: str) -> list[str]:
    """A line for each kind of thing that the user still has, with the commands that end them."""

    async def rows(op: str) -> list[dict[str, Any]]:
        return [row for row in (await api.ask(op))["rows"] if row["user"] == user]

    jobs, holds, booked = await rows("ps"), await rows("holds"), await rows("reservations")
    ids = dict.fromkeys(row["batch"] or row["id"] for row in jobs)
    keys = [row["key"] for row in holds if not row["jobs"]]
    booked = [row for row in booked if row["kind"] == "reservation"]
    kinds = (
        (len(jobs), "job", [["cancel", *ids]]),
        (len(keys), "hold", [["hold_release", key, "--user", user] for key in keys]),
        (len(booked), "reservation", [["release", "--id", row["id"]] for row in booked]),
    )
    return [
        f"{counted(count, noun)}: " + "; ".join(f"rschedule {shlex.join(one)}" for one in commands)
        for count, noun, commands in kinds
        if count
    ]
