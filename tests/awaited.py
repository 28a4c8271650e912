"""An AsyncClient behind `Client`'s interface, so that one test serves for both."""

import inspect
from collections.abc import Coroutine
from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal

import schedload


class Awaited:
    """Each method is called, and awaited, in a task of the event loop's thread."""

    def __init__(self, portal, inner):
        self._portal, self._inner = portal, inner

    def _wrapped(self, value):
        is_async = type(value).__name__ in ("AsyncHold", "AsyncProcess", "AsyncPipe")
        return Awaited(self._portal, value) if is_async else value

    def __getattr__(self, name):
        value = getattr(self._inner, name)

        async def call(arguments, keywords):
            result = value(*arguments, **keywords)
            return await result if isinstance(result, Coroutine) else result

        if not inspect.ismethod(value):
            return self._wrapped(value)
        return lambda *given, **named: self._wrapped(self._portal.call(call, given, named))

    def __enter__(self):
        self.__getattr__("__aenter__")()
        return self

    def __exit__(self, *exception):
        self.__getattr__("__aexit__")(*exception)

    def __iter__(self):
        async def next_line():
            return await anext(aiter(self._inner), None)

        return iter(lambda: self._portal.call(next_line), None)


@contextmanager
def awaited_clients(cluster, backend):
    made = []

    def new_client(**options):
        made.append(Awaited(portal, schedload.AsyncClient(**options)))
        return made[-1]

    with start_blocking_portal(backend) as portal:
        cluster.new_client = new_client
        try:
            yield
        finally:
            cluster.new_client = schedload.Client
            for client in made:
                client.close()
                client.close = lambda: None  # The cluster closes it again, once the loop has gone.
