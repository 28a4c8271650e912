"""A fixed load on a fake host: a detached process keeps a hold there until a given process ends.

The caller's machine may have no reporter to watch that process, and an owned hold survives a
restart of the chooser with no further code.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import time
from typing import Any

import psutil

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._config.settings import Connection
from schedload._model.command_lines import program_of_process
from schedload._model.errors import Error, RefusedError
from schedload._model.text import MAX_TEXT

_POLL_SECONDS = 0.25


def follow(connection: Connection, request: dict[str, Any]) -> None:
    """Return once the load is in force."""
    # The token goes by stdin, since anyone can read a process's arguments.
    started = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((connection, request)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    if not started.stdout:
        raise RefusedError("the process that would follow this fixed load could not start")
    if error := pickle.loads(started.stdout):
        raise error


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _answer(error: Error | None) -> None:
    """Tell the caller, who reads until stdout is closed."""
    os.write(1, pickle.dumps(error))
    os.dup2(2, 1)


def _main() -> None:
    connection, request = pickle.load(sys.stdin.buffer)
    if os.fork():
        return
    api = ChooserApi(connection)  # This reads tls_ca, whose path may be relative.
    os.chdir("/")
    try:
        process = psutil.Process(request["fixed_pid"])
        comment = program_of_process(process.name())[:MAX_TEXT]
        hold = block(api.hold(request | {"comment": comment}))
    except psutil.Error:
        _answer(RefusedError(f"there is no process {request['fixed_pid']} here"))
    except Error as error:
        _answer(error)
    else:
        _answer(None)
        while _is_alive(process) and not block(api.is_lost(hold)):
            time.sleep(_POLL_SECONDS)
        block(api.release(hold))


if __name__ == "__main__":
    _main()
