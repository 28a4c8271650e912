"""A fixed load on a fake host: a detached process keeps a hold there until a given process ends.

The caller's machine may have no reporter to watch that process, and an owned hold survives a
restart of the chooser with no further code.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from typing import Any

import msgpack
import psutil

from schedload._client.api import ChooserApi
from schedload._client.blocking import block
from schedload._config.settings import Connection
from schedload._model.errors import Error, RefusedError, error_frame, error_from_frame
from schedload._model.text import MAX_TEXT

_POLL_SECONDS = 0.25


def follow(connection: Connection, request: dict[str, Any]) -> None:
    """Return once the load is in force."""
    tls_ca = connection.tls_ca
    handover = {
        "addresses": connection.addresses,
        "tls_ca": os.path.abspath(tls_ca) if tls_ca and tls_ca != "system" else tls_ca,
        "token": connection.token,
        "request": request,
    }
    # The token goes by stdin, since anyone can read a process's arguments.
    started = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=msgpack.packb(handover),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    if not started.stdout:
        raise RefusedError("the process that would follow this fixed load could not start")
    answer = msgpack.unpackb(started.stdout)
    if answer["op"] == "error":
        raise error_from_frame(answer)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _answer(frame: dict[str, Any]) -> None:
    os.write(1, msgpack.packb(frame))
    os.dup2(2, 1)


def _main() -> None:
    handover = msgpack.unpackb(sys.stdin.buffer.read())
    if os.fork():
        return
    os.chdir("/")
    request = handover["request"]
    addresses = [(host, port) for host, port in handover["addresses"]]
    connection = Connection.exactly(addresses, handover["token"], handover["tls_ca"])
    api = ChooserApi(connection)
    try:
        process = psutil.Process(request["fixed_pid"])
        hold = block(api.hold(request | {"comment": process.name()[:MAX_TEXT]}))
    except psutil.Error:
        _answer(error_frame(RefusedError(f"there is no process {request['fixed_pid']} here")))
    except Error as error:
        _answer(error_frame(error))
    else:
        _answer({"op": "ok"})
        while _is_alive(process) and not block(api.is_lost(hold)):
            time.sleep(_POLL_SECONDS)
        block(api.release(hold))


if __name__ == "__main__":
    _main()
