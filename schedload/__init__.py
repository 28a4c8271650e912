"""Pick the best machine for a job.

These names are the whole public interface; every module of the package but `dask` is private.
"""

import importlib as _importlib
from typing import TYPE_CHECKING

from schedload._model.errors import (
    AuthError,
    Error,
    ExpressionError,
    NoHostError,
    NoMatchError,
    RefusedError,
    UnavailableError,
    UsageError,
)
from schedload._version import __version__

if TYPE_CHECKING:
    from schedload._client.host import Host
    from schedload._client.requests import ResourceReq
    from schedload._library.async_client import AsyncClient, AsyncHold
    from schedload._library.client import Client, best, best_or_none
    from schedload._library.hold import Hold
else:
    # Each is imported at its first use. The commands need few, and an event loop is slow to load.
    _MODULES = {
        **dict.fromkeys(("AsyncClient", "AsyncHold"), "_library.async_client"),
        **dict.fromkeys(("Client", "best", "best_or_none"), "_library.client"),
        "Hold": "_library.hold",
        "Host": "_client.host",
        "ResourceReq": "_client.requests",
    }

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(f"schedload.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__():
        return sorted({*globals(), *__all__})


del TYPE_CHECKING

__all__ = [
    "AsyncClient",
    "AsyncHold",
    "AuthError",
    "Client",
    "Error",
    "ExpressionError",
    "Hold",
    "Host",
    "NoHostError",
    "NoMatchError",
    "RefusedError",
    "ResourceReq",
    "UnavailableError",
    "UsageError",
    "__version__",
    "best",
    "best_or_none",
]
