"""`--local`: a chooser and this machine's reporter, in a thread of the command itself."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import trio

from schedload._chooser.auth.tokens import Tokens, mint
from schedload._chooser.config import Settings
from schedload._chooser.server import Server
from schedload._chooser.service import Service
from schedload._chooser.storage.sqlite import NoStore
from schedload._client.api import ChooserApi
from schedload._client.failover import user_name
from schedload._config.settings import Connection
from schedload._model.errors import UnavailableError, first_in
from schedload_agent._embedded import report_this_machine

_START_SECONDS = 20

# An interface to the farm, and a function that stops the farm.
Started = tuple[ChooserApi, Callable[[], None]]


async def _serve(started: Future[Started], folder: str) -> None:
    # This machine's other users can reach the port, so require a token.
    secret, token = mint(user_name(), "admin")
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    address = listener.socket.getsockname()
    loop = trio.lowlevel.current_trio_token()
    async with trio.open_nursery() as nursery:
        service = Service(Settings(state_dir=folder), nursery)
        service.tokens = Tokens([token])
        service.take_charge(NoStore(), {})
        nursery.start_soon(service.keep_time)
        nursery.start_soon(service.history.keep_writing)
        nursery.start_soon(Server(service).accept_forever, listener)
        nursery.start_soon(report_this_machine, address, secret, folder)
        with trio.fail_after(_START_SECONDS):
            while not service.reporters:
                await trio.sleep(0.005)
        api = ChooserApi(Connection([address], secret, None))
        started.set_result((api, lambda: loop.run_sync_soon(nursery.cancel_scope.cancel)))


def _run(started: Future[Started]) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="schedload-") as folder:
            trio.run(_serve, started, folder)
    except Exception as error:
        if started.done():
            raise
        message = f"--local could not start: {first_in(error)!s:.200}"
        started.set_exception(UnavailableError(message))


@contextmanager
def local_farm() -> Iterator[ChooserApi]:
    started: Future[Started] = Future()
    thread = threading.Thread(target=_run, args=(started,), name="schedload local", daemon=True)
    thread.start()
    api, cancel = started.result()
    try:
        yield api
    finally:
        cancel()
        thread.join()
